"""Chooses the steps of a run that a comparison repeats, and those among them that it times."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ...parallel_core.plan import Plan, compression_of

_TIMED_STEPS, _FEWEST_TIMED_STEPS = 3, 2
_LOOK_AHEAD = 10  # Past the warm-up, so many steps are searched for those that no cache skips.


@dataclass(frozen=True)
class Schedule:
    """What each side runs. Steps count from 0, and each repeat begins at the run's first.

    Attributes:
        steps: The number of steps in a repeat.
        timed: The steps that are timed. No cache has skipped any of them in the run.
        warm_ups: The number of repeats that are not timed. A long run warms up in its first steps.
        repeats: The number of those that are.
    """

    steps: int
    timed: Sequence[int]
    warm_ups: int = 0
    repeats: int = 1

    @property
    def all_steps(self) -> int:
        return (self.warm_ups + self.repeats) * self.steps


def schedule_for(
    plan: Plan, total_steps: int, shortened: Collection[int], cached: Collection[int]
) -> Schedule:
    """Any cache has `shortened` those steps of the run, and ours the `cached` ones among them."""
    # A kind of call runs eagerly once and is then captured. The compiler takes one call before.
    slow_calls = 2 + plan.compile
    first_timed = _first_typical_step(plan) + slow_calls
    ahead = range(min(total_steps, first_timed + _LOOK_AHEAD))
    computed = [step for step in ahead if step not in shortened] or [0]

    timed = [step for step in computed if step >= first_timed][:_TIMED_STEPS]
    warm_ups = 0
    if len(timed) < _FEWEST_TIMED_STEPS:
        # A run's first step also sends the prompts, so it is timed only if there is no other.
        timed = (computed[1:] or computed)[-_TIMED_STEPS:]
        warm_ups = math.ceil(slow_calls / len(computed))
    # The results must include a step that the cache has skipped, or they would hide its error.
    steps = max(timed[-1], next((step for step in ahead if step in cached), 0)) + 1
    repeats = math.ceil(_FEWEST_TIMED_STEPS / len(timed))
    return Schedule(steps, timed, warm_ups, repeats)


def first_stale_step(plan: Plan) -> int | None:
    return plan.warmup_steps + 1 if plan.patch > 1 and plan.patch_mode != "sync" else None


def _first_typical_step(plan: Plan) -> int:
    """Stale keys, the residual codec and a cache each begin with calls of another kind."""
    keeps_state = plan.cache != "none" or compression_of(plan) == "residual"
    return first_stale_step(plan) or int(keeps_state)
