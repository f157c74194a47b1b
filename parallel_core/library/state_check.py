"""Refuses a script's call if its stale keys, cached features or bases would not fit a rank."""

import math
from collections import defaultdict
from collections.abc import Hashable

from .. import nested
from ..comm.group import Group
from ..engine.engine import Engine
from ..hardware.memory import free_bytes
from ..layers.branch_state import Signature, StepInfo
from ..nested import Inputs
from ..plan import layout_of
from ..planning.memory import RankMemory, check_state_fits, footprint_of


class StateCheck:
    """Remembers the sizes whose state fits. Each rank has one, as long as the model's plan.

    A check takes a vote of all ranks, so that they refuse alike.
    """

    def __init__(self, world: Group) -> None:
        self._world = world
        # Each entry is a signature, and a number of branches whose state has been found to fit.
        self._fitting: set[tuple[Signature, int]] = set()
        # These are the branches that the first step of that run has shown so far.
        self._run, self._branches = -1, defaultdict[Signature, set[Hashable]](set)

    def check_call(self, engine: Engine, inputs: Inputs) -> None:
        """Check a call's first branch. This comes before its batch is cut."""
        if engine.model_plan.keeps_state:
            self._check_one_more(engine, inputs, branches=1)

    def check_branch(self, engine: Engine, inputs: Inputs, step_info: StepInfo) -> None:
        """A pipeline that calls once for each prompt needs bases for each, in its first step."""
        # The ranks of different replicas make different calls, and so could not vote.
        is_one_replica = layout_of(engine.plan).replicas == 1
        if not (engine.model_plan.keeps_bases and step_info.step == 0 and is_one_replica):
            return
        if step_info.run != self._run:
            self._run, self._branches = step_info.run, defaultdict(set)
        branches = self._branches[engine.signature(inputs)]
        branches.add(step_info.branch)
        self._check_one_more(engine, inputs, len(branches))

    def _check_one_more(self, engine: Engine, inputs: Inputs, branches: int) -> None:
        """Check the last of so many branches. The earlier ones have taken their memory already."""
        model_plan, plan, key = engine.model_plan, engine.plan, (engine.signature(inputs), branches)
        if key in self._fitting:
            return
        latent = nested.tensors(inputs)[0]
        shape = (math.ceil(len(latent) / plan.cfg), *latent.shape[1:])
        footprint = footprint_of(model_plan, shape, latent.itemsize)
        free = self._world.all_reduce_min(free_bytes(latent.device))
        check_state_fits(model_plan, RankMemory(footprint, plan).state(), free)
        self._fitting.add(key)
