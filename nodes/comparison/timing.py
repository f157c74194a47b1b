"""Repeats the first steps of a recording, and times them. The caller decides where they run."""

import copy
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field

import comfy.model_management
import torch
from comfy.model_patcher import create_model_options_clone
from comfy.patcher_extension import WrapperExecutor, WrappersMP, add_wrapper_with_key
from torch import Tensor

from ...parallel_core.runtime.host.run_record import RunRecord
from ..remote_model.comfy_types import Options
from ..remote_model.recording import WRAPPER, Recording
from .peak_memory import Peaks
from .saved_state import restoring_random_states, restoring_variables
from .schedule import Schedule


@dataclass
class Timing:
    """What one side has given.

    Attributes:
        seconds: Each timed step, with its time.
        runs: The record of each repeat.
        latent: The denoised latent of the last step. The noisy one is mostly equal noise.
    """

    seconds: list[tuple[int, float]] = field(default_factory=list)
    runs: list[RunRecord] = field(default_factory=list)
    latent: Tensor | None = None
    peaks: Peaks = field(default_factory=Peaks)

    def seconds_of(self, steps: Collection[int]) -> list[float]:
        return [seconds for step, seconds in self.seconds if step in steps]


class _Enough(Exception):
    """Ends the sampler's loop. A shorter list of sigmas would change what the steps compute."""


@dataclass
class Repeat:
    """One invocation of the sampler, which adds to `timing` unless it is a warm-up.

    Attributes:
        around_loop: This is entered for the sampler's loop, when the models have been loaded.
        watching_memory: This is entered for the timed steps.
        on_step: It is called after each step, and told whether the timed steps have begun.
    """

    recording: Recording
    schedule: Schedule
    timing: Timing
    is_warm_up: bool
    around_loop: Callable[[], AbstractContextManager[None]]
    watching_memory: Callable[[], AbstractContextManager[None]]
    on_step: Callable[[bool], None]

    def run(self) -> None:
        recording, guider = self.recording, copy.copy(self.recording.guider)
        patcher = guider.model_patcher
        guider.model_options = options = create_model_options_clone(recording.owner.model_options)
        additions = [options, patcher.wrappers, patcher.callbacks, patcher.object_patches]
        with (
            restoring_random_states(patcher.load_device),
            restoring_variables([*additions, recording.sampler, guider]),
        ):
            self._add_wrappers(options)
            guider.sample(recording.noise, recording.latent, recording.sampler, recording.sigmas)

    def _add_wrappers(self, options: Options) -> None:
        """The first takes the place of the wrapper that records, outside other nodes' own."""
        options["transformer_options"]["wrappers"][WrappersMP.OUTER_SAMPLE][WRAPPER] = []
        add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, WRAPPER, self._as_recorded, options, True)
        add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, WRAPPER, self._sample, options, True)

    def _as_recorded(self, executor: WrapperExecutor, *_: object, **__: object) -> Tensor:
        """Give on the recorded arguments, as ComfyUI's preparing them twice would change a mask."""
        given = self.recording
        noise, latent, sigmas = given.noise.clone(), given.latent.clone(), given.sigmas.clone()
        device, callback, hides_bar = given.guider.model_patcher.load_device, None, True
        mask = None if given.mask is None else given.mask.to(device)
        args = (noise, latent, given.sampler, sigmas, mask, callback, hides_bar, given.seed)
        return executor(*args, **given.keywords)

    def _sample(self, executor: WrapperExecutor, *args: object, **kwargs: object) -> object:
        """Run the sampler's loop with our callback, and end it so that ComfyUI cleans up."""
        guider, sigmas, extra_args, _, noise, *rest = args
        timed = () if self.is_warm_up else self.schedule.timed
        step, began = 0, 0.0

        def begin_step() -> None:
            nonlocal began
            if timed and step == timed[0]:
                memory.enter_context(self.watching_memory())
            began = self._now()

        def end_step(_: int, denoised: Tensor, *__: object) -> None:
            nonlocal step
            if step in timed:
                self.timing.seconds.append((step, self._now() - began))
            step += 1
            self.timing.latent = denoised.to("cpu", torch.float32, copy=True)
            self.on_step(bool(timed) and step >= timed[0])
            comfy.model_management.throw_exception_if_processing_interrupted()
            if step == self.schedule.steps:
                raise _Enough
            begin_step()

        with self.around_loop(), ExitStack() as memory:
            begin_step()
            try:
                return executor(guider, sigmas, extra_args, end_step, noise, *rest, **kwargs)
            except _Enough:
                return noise

    def _now(self) -> float:
        """A worker waits for its card before it answers, so only ComfyUI's own is left."""
        if (device := self.recording.guider.model_patcher.load_device).type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()
