"""Which rank does what: the one place that knows the order of a plan's axes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Axis = Literal["batch", "cfg", "tokens", "tp"]


class RankPosition(NamedTuple):
    """A rank's index along each axis: its part of the pictures, prompts, tokens and weights."""

    batch: int
    cfg: int
    tokens: int
    tp: int


@dataclass(frozen=True, kw_only=True)
class RankLayout:
    """The ranks as a grid `[batch, cfg, tokens, tp]`. Those that talk the most are neighbours.

    The ranks with the same `batch` and `cfg` indices are a replica. They hold the whole model
    between them, and compute their samples of a call together.
    """

    batch: int = 1
    cfg: int = 1
    tokens: int = 1  # Patch and sequence parallel both divide this axis.
    tp: int = 1

    @property
    def world_size(self) -> int:
        return self.replicas * self.replica_size

    @property
    def replicas(self) -> int:
        return self.batch * self.cfg

    @property
    def replica_size(self) -> int:
        return self.tokens * self.tp

    def position(self, rank: int) -> RankPosition:
        replica, within_replica = divmod(rank, self.replica_size)
        return RankPosition(*divmod(replica, self.cfg), *divmod(within_replica, self.tp))

    def shard_index(self, rank: int) -> int:
        """A number that two ranks have in common just if they hold the same weights."""
        return self.position(rank).tp

    def replica_at(self, batch_rank: int, cfg_rank: int) -> int:
        """The index of the replica that has that part of the pictures and of the prompts."""
        return batch_rank * self.cfg + cfg_rank

    def replica_ranks(self, replica: int) -> range:
        return range(replica * self.replica_size, (replica + 1) * self.replica_size)

    def tp_group(self, replica: int, token_rank: int) -> range:
        """The ranks that hold the same tokens, each with its own shard of the weights."""
        return self.replica_ranks(replica)[token_rank * self.tp : (token_rank + 1) * self.tp]

    def groups(self, *axes: Axis) -> list[list[int]]:
        """Divide the ranks into the groups whose members differ only along `axes`."""
        found: dict[RankPosition, list[int]] = {}
        for rank in range(self.world_size):
            first_member = self.position(rank)._replace(**dict.fromkeys(axes, 0))
            found.setdefault(first_member, []).append(rank)
        return list(found.values())
