"""Batch parallel in a script: each replica takes some samples of a call. Exact.

A script's model does not tell its pictures from its prompts, so any sample may go to any replica.
Every rank runs the script's scheduler on the whole result, which an all-gather gives it.
"""

import logging
from collections.abc import Callable
from functools import partial

from .. import nested
from ..caching.decision import Agree
from ..comm.mesh import Mesh
from ..nested import Inputs
from ..plan import Plan, layout_of, split_pictures

# It runs one call in this rank's replica, and lets a feature cache vote through the `Agree`.
RunCall = Callable[[Agree, Inputs], object]

log = logging.getLogger("distri")


class BatchParallel:
    """Cuts calls along the `batch` axis. Each rank has one, for as long as the model's plan."""

    def __init__(self, plan: Plan, mesh: Mesh, run_call: RunCall) -> None:
        self._plan, self._group, self._run_call = plan, mesh.batch, run_call
        # Under CFG parallel the second half of a batch is the smaller one, so its first rank warns.
        self._warns = mesh.world.rank == layout_of(plan).replica_ranks(plan.cfg - 1)[0]

    def run(self, agree: Agree, inputs: Inputs) -> object:
        """Return the whole result. `agree` takes a vote on to the other half of CFG parallel."""
        group, batch = self._group, len(nested.tensors(inputs)[0])
        if group.size == 1:
            return self._run_call(agree, inputs)
        parts = split_pictures(self._plan, batch)
        if not all(parts):
            self._warn_of_idle_ranks(batch)
        # A replica without samples repeats the first. So it learns the form of the result, and
        # takes part in each vote without changing it.
        own = nested.take_samples(inputs, batch, parts[group.rank] or range(1))
        result = self._run_call(partial(self._agree, agree), own)
        sizes = [len(part) for part in parts]
        return nested.map_tensors(lambda t: group.gather(t[: sizes[group.rank]], 0, sizes), result)

    def _agree(self, further: Agree, vote: bool) -> bool:
        return further(self._group.all_true(vote))

    def _warn_of_idle_ranks(self, batch: int) -> None:
        if self._warns:
            log.warning(
                "Distri: batch parallel %d gets a batch of %d, so some cards idle. Make more "
                "pictures at once, or split the image with Plan(ulysses=) or Plan(patch=).",
                self._plan.batch,
                batch,
            )
        self._warns = False
