"""Whether to skip a call. All ranks decide alike, and as one device would."""

import logging
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..comm.group import Group
from ..layers.branch_state import Branches, Signature, StepInfo
from ..plan import Plan
from .predictor import FeatureCache
from .signals import Curve

# The first-block cache is ParaAttention's. It compares with the last computed call directly.
FIRST_BLOCK = Curve("the first block's residual", (1, 0), 0.08)
MOST_SKIPS_IN_A_ROW = 4  # a signal can stand still while the output moves on
_TAYLOR_FIRST_STEPS = 3
_SHORT_RUN = 8

Probe = Callable[[FeatureCache], Tensor]  # [2, B]: this rank's sums of |change| and of |earlier|
Agree = Callable[[bool], bool]  # with the other half of the batch, if there is one

log = logging.getLogger("distri")


class Decider:
    def __init__(self, plan: Plan, team: Group) -> None:
        """`team` holds the ranks that share this half of the batch, and takes CPU tensors."""
        self._plan, self._team = plan, team
        order = plan.cache_order if plan.cache == "taylorseer" else 0
        self._branches = Branches(partial(FeatureCache, order=order))

    def decide(
        self, step_info: StepInfo, signature: Signature, curve: Curve, probe: Probe, agree: Agree
    ) -> tuple[FeatureCache | None, bool]:
        """The branch's memory, if this call may have one, and whether the call is skipped."""
        memory, known = self._branches.find(step_info, signature)
        if memory is None:
            return None, agree(False)
        if not known:
            memory.restart()
        if self._plan.cache == "taylorseer":
            calm = step_info.step >= _TAYLOR_FIRST_STEPS
            calm &= memory.skipped < self._plan.cache_interval - 1
        else:
            calm = self._is_calm(memory, curve, probe) and step_info.step >= curve.first_steps
            calm &= memory.skipped < MOST_SKIPS_IN_A_ROW
        last = step_info.steps is not None and step_info.step >= step_info.steps - 1
        # Every call votes, whatever it knows by itself, or the other half would wait for ever.
        skip = agree(calm and bool(memory.computed) and not last)
        (memory.will_skip if skip else memory.will_compute)(step_info.step + step_info.between)
        return memory, skip

    def _is_calm(self, memory: FeatureCache, curve: Curve, probe: Probe) -> bool:
        """Each sample has its own account, so it does not matter how a batch is shared out."""
        # Sums, since shares are uneven. TP ranks add the same again, which cancels in the ratio.
        change, size = self._team.all_reduce(probe(memory).to("cpu", torch.float64))
        steps = [curve(ratio) for ratio in (change / size).tolist()]
        # A fit goes negative outside its data, and one such value would skip the rest of the run.
        steps = [step if step >= 0 else math.inf for step in steps]
        if self._plan.cache == "teacache" and memory.drift:
            steps = [step + drift for step, drift in zip(steps, memory.drift, strict=True)]
        memory.drift = steps
        return max(steps) < threshold_of(self._plan, curve)


class Tally:
    """A run's skips, for the log."""

    def __init__(self) -> None:
        self.skipped: list[int] = []  # the step of each skipped call
        self._method, self._calls, self._steps = "", 0, 0

    def add(self, method: str, step: int, skipped: bool) -> None:
        self._method, self._calls, self._steps = method, self._calls + 1, max(self._steps, step + 1)
        self.skipped += [step] * skipped

    def summary(self) -> str | None:
        if not self._calls:
            return None
        steps = f"{len(set(self.skipped))} of {self._steps} steps"
        return f"{self._method} skipped {steps} ({len(self.skipped)} of {self._calls} calls)"


def threshold_of(plan: Plan, curve: Curve) -> float:
    return curve.threshold if plan.cache_threshold == -1 else plan.cache_threshold


def warn_if_short(plan: Plan, steps: int) -> None:
    if plan.cache != "none" and steps <= _SHORT_RUN:
        log.warning(
            "Distri: this run has only %d steps, which differ too much for %s. Caching will harm "
            "the picture; use it from about 20 steps on.",
            steps,
            plan.cache,
        )


def warn_of_unused(plan: Plan) -> None:
    """A node keeps its widgets' values when its method changes, so these are no error."""
    used = {"none": (), "taylorseer": ("interval", "order", "per_block")}
    unused = [
        name
        for name in ("threshold", "interval", "order", "per_block")
        if name not in used.get(plan.cache, ("threshold",))
        and getattr(plan, f"cache_{name}") != getattr(Plan, f"cache_{name}")
    ]
    if unused:
        log.warning("Distri: the cache method %s has no use for %s", plan.cache, ", ".join(unused))
