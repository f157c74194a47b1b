"""Warns when CFG parallel has nothing for half of its cards to do, as at CFG 1."""

import logging
from collections.abc import Mapping

from ...parallel_core import nested
from ...parallel_core.plan import layout_of
from ...parallel_core.planning.model_plans import ModelPlans
from ...parallel_core.runtime.job import Call
from .other_splits import splits_in_place_of_cfg

log = logging.getLogger("distri")


class IdleHalf:
    """Watches the calls of one run under one plan, in the host.

    CFG may vary over the steps. So it warns at once if the first step leaves a half idle, and else
    when half of all steps have. A step goes by its first round of calls, since guidance such as PAG
    adds one for a single prompt.
    """

    def __init__(self, model_plans: ModelPlans, pictures: int, is_auto: bool) -> None:
        self._model_plans, self._pictures, self._is_auto = model_plans, pictures, is_auto
        self._is_idle: dict[int, bool] = {}  # The keys are steps.
        self._has_warned = False

    def note(self, calls: Mapping[int, Call]) -> None:
        """Take note of a round of calls before it is sent. The keys are replicas."""
        call = next(iter(calls.values()))
        plan, info = call.job.plan, call.step_info
        if plan.cfg == 1 or self._has_warned or info.step in self._is_idle:
            return
        layout = layout_of(plan)
        ranks = [rank for replica in calls for rank in layout.replica_ranks(replica)]
        self._is_idle[info.step] = is_idle = len({layout.position(r).cfg for r in ranks}) == 1
        idle_steps = sum(self._is_idle.values())
        if is_idle and (idle_steps == len(self._is_idle) or 2 * idle_steps >= (info.steps or 0)):
            self._has_warned = True
            log.warning("Distri: %s", self._warning(call, idle=len(ranks)))

    def _warning(self, call: Call, idle: int) -> str:
        plan, shape = call.job.plan, nested.tensors(call.inputs)[0].shape
        names = splits_in_place_of_cfg(self._model_plans, plan, shape, self._pictures)
        if self._is_auto:
            remedy = f"Use {' or '.join(names)} in Auto's place." if names else ""
        else:
            remedy = f"Use {' or '.join([*names, 'Distri Auto Parallel'])} instead."
        return (
            f"CFG parallel leaves {idle} of the {plan.world_size} cards idle in each step that has "
            f"no two prompts to run side by side, as at CFG 1. {remedy}"
        ).rstrip()
