"""What is split how many ways, and the one rule by which anything is split."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

PATCH_MODES = ("displaced", "sync", "distrifusion")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Degrees of parallelism, which multiply to the number of ranks.

    Attributes:
        tp: Shares that the weights are cut into. Exact.
        patch: Horizontal bands that the image is cut into.
        cfg: 2 gives each half of the ranks one half of the batch. Exact.
        patch_mode: `sync` is exact. `displaced` takes the other bands' keys and values from the
            previous step. `distrifusion` does so with halos and norm statistics too.
        warmup_steps: Exact steps after the first one, before anything stale is used.
        ulysses: Ranks that share a transformer's tokens, and trade them for heads in attention.
            Exact. Where there are fewer heads than that, ring takes the excess.
        ring: Ranks that share its tokens, and pass keys and values around. Exact.
    """

    tp: int = 1
    patch: int = 1
    ulysses: int = 1
    ring: int = 1
    cfg: int = 1
    patch_mode: str = "displaced"
    warmup_steps: int = 4

    def __post_init__(self) -> None:
        for name in ("tp", "patch", "ulysses", "ring", "cfg", "warmup_steps"):
            value, least = getattr(self, name), 0 if name == "warmup_steps" else 1
            if type(value) is not int or value < least:
                raise ValueError(f"{name} is {value!r}. Use a whole number of {least} or more.")
        if self.cfg > 2:
            raise ValueError(f"cfg is {self.cfg}, but a batch is split in halves. Use 1 or 2.")
        if self.patch_mode not in PATCH_MODES:
            raise ValueError(
                f"patch_mode is {self.patch_mode!r}. Use one of: {', '.join(PATCH_MODES)}."
            )
        if self.patch > 1 and self.ulysses * self.ring > 1:
            raise ValueError("Patch and sequence parallel both split tokens. Use one of the two.")

    @property
    def world_size(self) -> int:
        """The number of ranks that this plan takes."""
        return self.tp * token_shares(self) * self.cfg


def token_shares(plan: Plan) -> int:
    """The ranks that the image is divided among."""
    return plan.patch * plan.ulysses * plan.ring


def split(units: int, parts: int) -> list[range]:
    """Consecutive shares of `units`, as even as can be. The first ones take what is left over."""
    each, extra = divmod(units, parts)
    edges = accumulate((each + (part < extra) for part in range(parts)), initial=0)
    return [range(start, stop) for start, stop in pairwise(edges)]


def describe(plan: Plan) -> str:
    """The plan in a few words, for messages."""
    words = ["CFG parallel"] * (plan.cfg > 1)
    if plan.tp > 1:
        words.append(f"tensor parallel {plan.tp}")
    if plan.patch > 1:
        words.append(f"patch parallel {plan.patch} ({plan.patch_mode})")
    for name, degree in (("Ulysses", plan.ulysses), ("ring", plan.ring)):
        words += [f"{name} {degree}"] * (degree > 1)
    return " with ".join(words) or "no split"
