"""Which rank does what: the one place that knows the order of a plan's axes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Axis = Literal["cfg", "tokens", "tp"]


class RankPosition(NamedTuple):
    """A rank's index along each axis: its part of the batch, of the tokens and of the weights."""

    cfg: int
    tokens: int
    tp: int


@dataclass(frozen=True)
class RankLayout:
    """The ranks as a grid `[cfg, tokens, tp]`, in which those that talk the most are neighbours.

    The ranks with one `cfg` index are a CFG group. They compute one denoiser call together.
    """

    cfg: int = 1
    tokens: int = 1  # Patch and sequence parallel both divide this axis.
    tp: int = 1

    @property
    def world_size(self) -> int:
        return self.cfg * self.cfg_group_size

    @property
    def cfg_group_size(self) -> int:
        return self.tokens * self.tp

    def position(self, rank: int) -> RankPosition:
        cfg_rank, within_group = divmod(rank, self.cfg_group_size)
        return RankPosition(cfg_rank, *divmod(within_group, self.tp))

    def shard_index(self, rank: int) -> int:
        """A number that two ranks have in common just if they hold the same weights."""
        return self.position(rank).tp

    def cfg_group(self, cfg_rank: int) -> range:
        """The ranks that compute that part of the batch."""
        return range(cfg_rank * self.cfg_group_size, (cfg_rank + 1) * self.cfg_group_size)

    def tp_group(self, cfg_rank: int, token_rank: int) -> range:
        """The ranks that hold the same tokens, each with its own shard of the weights."""
        return self.cfg_group(cfg_rank)[token_rank * self.tp : (token_rank + 1) * self.tp]

    def groups(self, *axes: Axis) -> list[list[int]]:
        """Divide the ranks into the groups whose members differ only along `axes`."""
        found: dict[RankPosition, list[int]] = {}
        for rank in range(self.world_size):
            first_member = self.position(rank)._replace(**dict.fromkeys(axes, 0))
            found.setdefault(first_member, []).append(rank)
        return list(found.values())
