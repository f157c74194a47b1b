"""Infers a call's run and step from its timestep, since the model never sees the schedule."""

import math
from collections.abc import Collection

import torch

from .. import nested
from ..comm.downloads import download
from ..comm.group import as_bytes
from ..layers.branch_state import StepInfo
from ..nested import Inputs

TIMESTEPS = ("timestep", "timesteps")


class Runs:
    """Numbers a script's runs and steps. Each rank has one for as long as the model's plan."""

    def __init__(self) -> None:
        self.last = StepInfo(run=0, step=-1, time=math.inf, branch=None)

    def locate(self, inputs: Inputs, residuals: Collection[str]) -> StepInfo:
        """Place a call by two rules: timesteps fall within a run, and a branch keeps its prompt."""
        timestep = next(name for name in TIMESTEPS if name in inputs)
        # LTX-AV has a pair, the video's timesteps and the audio's.
        times = [torch.as_tensor(part).max() for part in nested.leaves(inputs[timestep])]
        varying = {next(iter(inputs)), timestep, *residuals}
        conditioning = {name: value for name, value in inputs.items() if name not in varying}
        # The bytes are summed on the device, as fetching a prompt costs more than a skipped step.
        sums = [as_bytes(tensor).sum() for tensor in nested.tensors(conditioning)]
        values, earlier = download([*times, *sums]), self.last
        time, branch = max(map(float, values[: len(times)])), tuple(map(int, values[len(times) :]))
        if time > earlier.time:
            self.last = StepInfo(earlier.run + 1, 0, time, branch)
        elif time == earlier.time:
            self.last = earlier._replace(branch=branch)
        else:
            # A step is taken for the last one if two more of its size would pass zero.
            step = earlier.step + 1
            is_last = step > 0 and time < 2 * (earlier.time - time)
            self.last = StepInfo(
                earlier.run, step, time, branch, steps=step + 1 if is_last else None
            )
        return self.last

    def end(self) -> None:
        """Make the next call begin a run, whatever its timestep."""
        self.last = StepInfo(self.last.run + 1, -1, math.inf, None)
