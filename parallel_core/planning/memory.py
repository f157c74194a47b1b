"""How much device memory a rank needs beside its weights."""

from dataclasses import dataclass

from ..plan import Plan, layout_of, token_ratios


@dataclass(frozen=True)
class MemoryNeed:
    """The bytes that a run takes beside the weights, on the rank that has the most tokens.

    Blocks are offloaded until `min_bytes` are free. The host's other models are unloaded until
    `preferred_bytes` are. Both include `fixed_bytes`, which do not shrink with a rank's tokens.
    """

    min_bytes: float = 0
    preferred_bytes: float = 0
    fixed_bytes: float = 0

    def for_rank(self, plan: Plan, rank: int) -> "MemoryNeed":
        """Scale the need down to the tokens of `rank`."""
        ratios = token_ratios(plan)
        fraction = ratios[layout_of(plan).position(rank).tokens] / max(ratios)

        def scaled(size: float) -> float:
            return size - max(size - self.fixed_bytes, 0) * (1 - fraction)

        return MemoryNeed(scaled(self.min_bytes), scaled(self.preferred_bytes), self.fixed_bytes)
