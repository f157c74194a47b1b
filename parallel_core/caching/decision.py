"""Decides whether to skip a call. All ranks decide alike, and as one device would."""

import logging
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..comm.group import Group
from ..layers.branch_state import Branches, Signature, StepInfo
from ..plan import Plan
from .frames import FrameHistories
from .predictor import FeatureCache
from .signals import Curve

# The first-block cache is ParaAttention's. It compares with the last computed call directly.
FIRST_BLOCK = Curve("the first block's residual", (1, 0), threshold=0.08)
MOST_SKIPS_IN_A_ROW = 4  # A signal can stand still while the output moves on.
_TAYLOR_FIRST_STEPS = 3
SHORT_RUN = 8

# A probe runs the model as far as the signal. It returns `[2, B]`: this rank's sums of the signal's
# absolute change, and of its earlier absolute value.
Probe = Callable[[FeatureCache], Tensor]
# `Agree` takes one replica's vote to skip, and returns whether all the groups voted so.
Agree = Callable[[bool], bool]

log = logging.getLogger("distri")


class Decider:
    """Decides which calls are skipped, and owns each branch's `FeatureCache`.

    Each rank's split model has one, which lasts from run to run.
    """

    def __init__(self, plan: Plan, cpu_group: Group, frames: FrameHistories | None = None) -> None:
        """`cpu_group` holds the ranks of this replica, and takes CPU tensors.

        `frames` serves the calls that are context windows which move.
        """
        self._plan, self._cpu_group, self._frames = plan, cpu_group, frames
        self._branches = Branches(partial(FeatureCache, order=order_of(plan)))

    def decide(
        self, step_info: StepInfo, signature: Signature, curve: Curve, probe: Probe, agree: Agree
    ) -> tuple[FeatureCache | None, bool]:
        """Return the branch's cache, if this call may have one, and whether the call is skipped."""
        by_frame = self._frames and self._frames.cache_for(step_info, signature)
        cache = by_frame or self._cache_of_branch(step_info, signature)
        if cache is None:
            return None, agree(False)
        if self._plan.cache == "taylorseer":
            may_skip = step_info.step >= _TAYLOR_FIRST_STEPS
            may_skip &= cache.skipped < self._plan.cache_interval - 1
        else:
            may_skip = (
                self._changed_little(cache, curve, probe) and step_info.step >= curve.first_steps
            )
            may_skip &= cache.skipped < MOST_SKIPS_IN_A_ROW
        is_last = step_info.steps is not None and step_info.step >= step_info.steps - 1
        # Every call votes, whatever it knows by itself, or the other replica would hang.
        skip = agree(may_skip and bool(cache.computed) and not is_last)
        position = step_info.step + step_info.between
        if skip:
            if self._frames and by_frame:
                self._frames.predict(position)
            cache.will_skip(position)
        else:
            cache.will_compute(position)
        return cache, skip

    def _cache_of_branch(self, step_info: StepInfo, signature: Signature) -> FeatureCache | None:
        cache, known = self._branches.find(step_info, signature)
        if cache and not known:
            cache.restart()
        return cache

    def _changed_little(self, cache: FeatureCache, curve: Curve, probe: Probe) -> bool:
        """Probe the signal, and tell whether every sample's change is below the threshold.

        Each sample has its own drift, so it does not matter how a batch is divided among ranks.
        """
        # Sums travel and not means, since ranks hold unequal numbers of tokens. The ranks of tensor
        # parallel each add the same sums, which cancels in the ratio.
        change, size = self._cpu_group.all_reduce(probe(cache).to("cpu", torch.float64))
        changes = [curve(ratio) for ratio in (change / size).tolist()]
        # A fit goes negative outside its data, and one such value would skip the rest of the run.
        changes = [value if value >= 0 else math.inf for value in changes]
        if self._plan.cache == "teacache" and cache.drift:
            changes = [value + drift for value, drift in zip(changes, cache.drift, strict=True)]
        cache.drift = changes
        return max(changes) < threshold_of(self._plan, curve)


class Tally:
    """Counts the calls that one run skips on a rank, for the line that is logged at its end."""

    def __init__(self) -> None:
        self.skipped: list[int] = []  # This holds the step of each skipped call.
        self._method, self._calls, self._steps = "", 0, 0

    def add(self, method: str, step: int, skipped: bool) -> None:
        self._method, self._calls, self._steps = method, self._calls + 1, max(self._steps, step + 1)
        if skipped:
            self.skipped.append(step)

    def summary(self) -> str | None:
        if not self._calls:
            return None
        steps = f"{len(set(self.skipped))} of {self._steps} steps"
        return f"{self._method} skipped {steps} ({len(self.skipped)} of {self._calls} calls)"


def order_of(plan: Plan) -> int:
    """Return the degree of the polynomial by which the plan's cache predicts."""
    return plan.cache_order if plan.cache == "taylorseer" else 0


def threshold_of(plan: Plan, curve: Curve) -> float:
    return curve.threshold if plan.cache_threshold == -1 else plan.cache_threshold


def warn_if_short(plan: Plan, steps: int) -> None:
    if plan.cache != "none" and steps <= SHORT_RUN:
        log.warning(
            "Distri: this run has only %d steps, which differ too much for %s. Caching will harm "
            "the picture; use it from about 20 steps on.",
            steps,
            plan.cache,
        )


def unused_by_cache(plan: Plan) -> list[str]:
    """Return a warning if the cache has settings that its method ignores.

    They are no error, because a node keeps its widgets' values when its method changes.
    """
    used = {"none": (), "taylorseer": ("interval", "order", "per_block")}
    unused = [
        name
        for name in ("threshold", "interval", "order", "per_block")
        if name not in used.get(plan.cache, ("threshold",))
        and getattr(plan, f"cache_{name}") != getattr(Plan, f"cache_{name}")
    ]
    if not unused:
        return []
    return [
        f"The cache method {plan.cache} has no use for {', '.join(unused)}. Choose a method that "
        "has, or go back to the default"
    ]
