"""What is split how many ways, and the one rule by which anything is split."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

PATCH_MODES = ("displaced", "sync", "distrifusion")
CACHE_METHODS = ("teacache", "taylorseer", "first_block", "none")
MAX_THRESHOLD, MAX_INTERVAL, MAX_ORDER = 10, 100, 4


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Degrees of parallelism, which multiply to the number of ranks, and a feature cache.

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
        cache: How a transformer's steps are skipped: `teacache`, `taylorseer`, `first_block` or
            `none`. Approximate.
        cache_threshold: The change below which `teacache` and `first_block` skip. -1 is the
            method's own for the model, and 0 never skips.
        cache_interval: `taylorseer` computes one step in so many.
        cache_order: The degree of the polynomial that `taylorseer` predicts by.
        cache_per_block: Has `taylorseer` predict each attention and MLP, and not the whole stack.
    """

    tp: int = 1
    patch: int = 1
    ulysses: int = 1
    ring: int = 1
    cfg: int = 1
    patch_mode: str = "displaced"
    warmup_steps: int = 4
    cache: str = "none"
    cache_threshold: float = -1
    cache_interval: int = 3
    cache_order: int = 1
    cache_per_block: bool = False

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
        self._check_cache()

    def _check_cache(self) -> None:
        if self.cache not in CACHE_METHODS:
            raise ValueError(
                f"The cache is {self.cache!r}. Use one of: {', '.join(CACHE_METHODS)}."
            )
        threshold = self.cache_threshold
        is_number = isinstance(threshold, int | float) and not isinstance(threshold, bool)
        if not is_number or not (threshold == -1 or 0 <= threshold <= MAX_THRESHOLD):
            raise ValueError(
                f"The cache's threshold is {threshold!r}. Use -1 for the method's own, or a number "
                f"from 0 to {MAX_THRESHOLD}; most are below 0.5."
            )
        for name, least, most in (("interval", 1, MAX_INTERVAL), ("order", 0, MAX_ORDER)):
            check_whole(f"The cache's {name}", getattr(self, f"cache_{name}"), least, most)
        if type(self.cache_per_block) is not bool:
            raise ValueError(f"per_block is {self.cache_per_block!r}. Use true or false.")

    @property
    def world_size(self) -> int:
        """The number of ranks that this plan takes."""
        return self.tp * token_shares(self) * self.cfg


def check_whole(name: str, value: int, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{name} is {value!r}. Use a whole number from {least} to {most}.")
    return value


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
    words += [plan.cache] * (plan.cache != "none")
    return " with ".join(words) or "no split"
