"""What is split over how many ranks, and the one rule by which anything is split."""

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from .layout import Axis, RankLayout

# These fields multiply to the world size.
DEGREES = ("cfg", "tp", "patch", "ulysses", "ring", "batch")
PATCH_MODES = ("displaced", "sync", "distrifusion")
CACHE_METHODS = ("teacache", "taylorseer", "first_block", "none")
COMPRESSIONS = ("none", "8bit", "4bit", "residual")
MAX_THRESHOLD, MAX_INTERVAL, MAX_ORDER = 10, 100, 4
MAX_MICRO_BATCHES = 16

Parts = int | Sequence[float]  # This is a number of equal parts, or else their ratios.


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Degrees of parallelism, which multiply to the number of ranks, and a feature cache.

    Attributes:
        tp: Shards that the weights are cut into. Exact.
        patch: Horizontal bands that the image is cut into.
        cfg: 2 gives each half of the ranks one half of the batch. Exact.
        patch_mode: `sync` is exact. `displaced` takes the other bands' keys and values from the
            previous step. `distrifusion` does so with halos and norm statistics too.
        warmup_steps: Exact steps after the first one, before anything stale is used.
        ulysses: Ranks that share a transformer's tokens, and exchange them for heads in attention.
            Exact. Where there are fewer heads than that, ring takes the excess.
        ring: Ranks that share its tokens, and pass keys and values around. Exact.
        cache: How a transformer's steps are skipped: `teacache`, `taylorseer`, `first_block` or
            `none`. Approximate.
        cache_threshold: The change below which `teacache` and `first_block` skip. -1 is the
            method's own for the model, and 0 never skips.
        cache_interval: `taylorseer` computes one step in so many.
        cache_order: The degree of the polynomial that `taylorseer` predicts by.
        cache_per_block: Has `taylorseer` predict each attention and MLP, and not the whole stack.
        shares: For unequal devices, a positive number for each rank. Pictures, tokens, bands and
            heads are shared out in that proportion. The halves of CFG parallel stay equal.
        eight_bit: The same as `compression="8bit"`.
        compile: Runs each block through `torch.compile`. Exact, but for rounding.
        micro_batches: Parts that each rank cuts its tokens into, under sequence or tensor parallel.
            One part computes while another's transfer is under way. For slow links. Exact.
        compression: How what attention needs of other ranks travels, under patch or sequence
            parallel: `none`, `8bit`, `4bit`, or `residual`, which is the change since the last step
            in 2 bits. For slow links. Approximate.
        batch: Parts that the pictures of a batch are shared out in, each with all its prompts.
            Exact, and the parts need nothing of each other.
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
    shares: Sequence[float] = ()
    eight_bit: bool = False
    compile: bool = False
    micro_batches: int = 1
    compression: str = "none"
    batch: int = 1

    def __post_init__(self) -> None:
        for name in (*DEGREES, "warmup_steps"):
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
        check_whole("micro_batches", self.micro_batches, 1, MAX_MICRO_BATCHES)
        self._check_cache()
        for name in ("cache_per_block", "compile"):
            if type(value := getattr(self, name)) is not bool:
                raise ValueError(f"{name.removeprefix('cache_')} is {value!r}. Use true or false.")
        check_compression(self.compression, self.eight_bit)
        object.__setattr__(self, "shares", check_shares(self.shares))
        if self.shares and len(self.shares) != self.world_size:
            given = "is 1 share" if len(self.shares) == 1 else f"are {len(self.shares)} shares"
            raise ValueError(
                f"There {given}, and the plan ({describe(replace(self, shares=()))}) takes "
                f"{self.world_size} workers. Give one share for each: {self.world_size} in all."
            )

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

    @property
    def world_size(self) -> int:
        """The number of ranks that this plan takes."""
        return layout_of(self).world_size


def check_whole(name: str, value: int, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{name} is {value!r}. Use a whole number from {least} to {most}.")
    return value


def check_compression(compression: str, eight_bit: bool = False) -> str:
    """Return the name of the codec that the two options ask for together."""
    if compression not in COMPRESSIONS:
        guess = difflib.get_close_matches(str(compression).lower(), COMPRESSIONS, 1, cutoff=0.4)
        # A guess must not change the number of bits that was asked for.
        is_alike = guess and set(filter(str.isdigit, str(compression))) <= set(guess[0])
        hint = f" (did you mean {guess[0]!r}?)" if is_alike else ""
        raise ValueError(
            f"compression is {compression!r}{hint}. Use one of: {', '.join(COMPRESSIONS)}."
        )
    if type(eight_bit) is not bool:
        raise ValueError(f"eight_bit is {eight_bit!r}. Use true or false.")
    if eight_bit and compression not in ("none", "8bit"):
        raise ValueError(
            f"eight_bit is on, which means compression 8bit, and compression is {compression!r}. "
            f"Turn eight_bit off to use {compression}."
        )
    return "8bit" if eight_bit else compression


def check_shares(shares: Sequence[float]) -> tuple[float, ...]:
    if not isinstance(shares, list | tuple):
        raise ValueError(f"shares is {shares!r}. Use a number for each rank, such as (2, 1).")
    for share in shares:
        if type(share) not in (int, float) or not 0 < share < math.inf:
            raise ValueError(
                f"A share is {share!r}. Use numbers above zero, such as 2 and 1 for a card that "
                "is twice as fast as the other. To give a card no work, leave it out."
            )
    return tuple(shares)


def is_exact(plan: Plan) -> bool:
    is_stale = plan.patch > 1 and plan.patch_mode != "sync"
    return plan.cache == "none" and not is_stale and compression_of(plan) == "none"


def compression_of(plan: Plan) -> str:
    """The codec in effect. Only patch and sequence parallel send anything through one."""
    asked = "8bit" if plan.eight_bit else plan.compression
    return asked if token_degree(plan) > 1 else "none"


def with_compression(plan: Plan, compression: str) -> Plan:
    """Return the plan with this codec, whichever of the two fields has named its present one."""
    return replace(plan, compression=compression, eight_bit=False)


def micro_batches_of(plan: Plan) -> int:
    """The number in effect. Only sequence and tensor parallel have transfers for them to hide."""
    return plan.micro_batches if plan.ulysses * plan.ring * plan.tp > 1 else 1


def layout_of(plan: Plan) -> RankLayout:
    return RankLayout(batch=plan.batch, cfg=plan.cfg, tokens=token_degree(plan), tp=plan.tp)


def splits_image(plan: Plan) -> bool:
    """Whether ranks work on the same samples together, which takes a policy and a link."""
    return layout_of(plan).replica_size > 1


def replica_plan(plan: Plan) -> Plan:
    """Return the plan of one replica.

    All replicas run the same plan, so each rank takes the smallest share that it or one of its
    counterparts in the other replicas has.
    """
    if not plan.shares:
        return replace(plan, batch=1, cfg=1)
    counterparts = layout_of(plan).groups("batch", "cfg")
    shares = [min(plan.shares[rank] for rank in ranks) for ranks in counterparts]
    return replace(plan, batch=1, cfg=1, shares=shares)


def batch_ratios(plan: Plan) -> tuple[float, ...]:
    """The proportions in which batch parallel divides the pictures.

    A part goes at the speed of its slowest rank, measured by the work that `replica_plan` gives it.
    """
    if not plan.shares:
        return (1,) * plan.batch
    work = replica_plan(plan).shares
    return tuple(
        min(plan.shares[rank] / work[rank % len(work)] for rank in ranks)
        for ranks in layout_of(plan).groups("cfg", "tokens", "tp")
    )


def shares_in_effect(plan: Plan) -> tuple[float, ...]:
    """The proportions of the work of the ranks, without the repetition that CFG parallel adds."""
    work = replica_plan(plan).shares
    return tuple(ratio * share for ratio in batch_ratios(plan) for share in work)


def split_pictures(plan: Plan, pictures: int) -> list[range]:
    """The pictures at each index of the layout's `batch` axis. With too few, the last have none."""
    return split(pictures, batch_ratios(plan))


def token_ratios(plan: Plan) -> tuple[float, ...]:
    """The proportions in which tokens or bands are divided."""
    return _sums_of_shares(plan, over="tp")


def tp_ratios(plan: Plan) -> tuple[float, ...]:
    """The proportions in which heads and channels are divided."""
    return _sums_of_shares(plan, over="tokens") if plan.shares else (1,) * plan.tp


def _sums_of_shares(plan: Plan, over: Axis) -> tuple[float, ...]:
    own = replica_plan(plan)
    shares = own.shares or [1] * own.world_size
    return tuple(sum(shares[rank] for rank in ranks) for ranks in layout_of(own).groups(over))


def token_degree(plan: Plan) -> int:
    """How many ranks the image is divided among."""
    return plan.patch * plan.ulysses * plan.ring


def ratios_of(parts: Parts) -> Sequence[float]:
    return [1] * parts if isinstance(parts, int) else parts


def split(units: int, parts: Parts) -> list[range]:
    """Divide `units` into consecutive ranges, such that the slowest part ends as early as can be.

    Each part gets at least one unit, if there are enough. Ties go to the earlier part.
    """
    ratios = ratios_of(parts)
    spare, total, indices = units - len(ratios), sum(ratios), range(len(ratios))
    if spare <= 0:
        sizes = [int(part < units) for part in indices]
    else:
        sizes = [max(int(spare * ratio / total), 1) for ratio in ratios]
    for _ in range(units - sum(sizes)):
        sizes[min(indices, key=lambda part: (sizes[part] + 1) / ratios[part])] += 1
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def describe(plan: Plan) -> str:
    """The plan in a few words, for messages."""
    words = []
    if plan.batch > 1:
        words.append(f"batch parallel {plan.batch}")
    if plan.cfg > 1:
        words.append("CFG parallel")
    if plan.tp > 1:
        words.append(f"tensor parallel {plan.tp}")
    if plan.patch > 1:
        words.append(f"patch parallel {plan.patch} ({plan.patch_mode})")
    if plan.ulysses > 1:
        words.append(f"Ulysses {plan.ulysses}")
    if plan.ring > 1:
        words.append(f"ring {plan.ring}")
    if micro_batches_of(plan) > 1:
        words.append(f"{plan.micro_batches} micro-batches")
    if plan.cache != "none":
        words.append(plan.cache)
    if compression_of(plan) != "none":
        words.append(f"{compression_of(plan)} compression (approximate)")
    if plan.compile:
        words.append("compiled blocks")
    text = " with ".join(words) or "no split"
    if len(set(shares := shares_in_effect(plan))) > 1:
        text += " in shares of " + ":".join(f"{100 * s / sum(shares):.0f}" for s in shares)
    return text
