"""Where a call stands in a sampling run. No schedule is in sight, so the calls must tell."""

import logging
import math
from collections.abc import Collection

import torch

from .. import nested
from ..caching.decision import Tally, warn_if_short
from ..comm.group import as_bytes
from ..layers.branch_state import StepInfo
from ..nested import Inputs
from ..plan import Plan

TIMESTEPS = ("timestep", "timesteps")

log = logging.getLogger("distri")


class Runs:
    def __init__(self, plan: Plan, reports: bool) -> None:
        self._plan, self._reports = plan, reports
        self._place = StepInfo(run=0, step=-1, time=math.inf, branch=None)
        self._tally: Tally | None = None  # of the run, until it has been logged

    def locate(self, inputs: Inputs, residuals: Collection[str]) -> StepInfo:
        """Timesteps fall within a run, and a branch keeps its conditioning."""
        timestep = next(name for name in TIMESTEPS if name in inputs)
        time, earlier = float(torch.as_tensor(inputs[timestep]).max()), self._place
        varying = {next(iter(inputs)), timestep, *residuals}
        conditioning = {name: value for name, value in inputs.items() if name not in varying}
        # Summed on the device: fetching a prompt would cost more than a skipped step does.
        branch = tuple(int(as_bytes(tensor).sum()) for tensor in nested.tensors(conditioning))
        if time > earlier.time:
            self._place = StepInfo(earlier.run + 1, 0, time, branch)
        elif time == earlier.time:
            self._place = earlier._replace(branch=branch)
        else:  # take it for the last step if two more like it would pass zero
            step = earlier.step + 1
            last = step > 0 and time < 2 * (earlier.time - time)
            self._place = StepInfo(
                earlier.run, step, time, branch, steps=step + 1 if last else None
            )
        return self._place

    def count(self, cache: str, skipped: bool) -> None:
        if self._place.step == 0:
            self._tally = Tally()
        if self._tally is not None:
            self._tally.add(cache, self._place.step, skipped)
            if self._place.steps:
                self._report()

    def end(self) -> None:
        """The next call begins a run, whatever its timestep."""
        self._report()
        self._place = StepInfo(self._place.run + 1, -1, math.inf, None)

    def _report(self) -> None:
        if self._tally is not None and self._reports:
            log.info("Distri: %s", self._tally.summary())
            warn_if_short(self._plan, self._place.step + 1)
        self._tally = None
