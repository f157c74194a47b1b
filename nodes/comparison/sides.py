"""Runs the two sides of a comparison: stock ComfyUI on its one card, and then the run's plan.

In that order the workers end with the model in place, as the next run would have found them.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher

from ...parallel_core.comfyui.formats import format_of, is_quantised
from ...parallel_core.env import memory_limit
from ...parallel_core.hardware.memory import (
    available_ram,
    gigabytes,
    is_out_of_memory,
    return_freed_ram,
)
from ...parallel_core.plan import Plan
from ..remote_model.host import HostServices
from ..remote_model.patcher import RemotePatcher
from ..remote_model.recording import Recording
from .keys import StockIs
from .obstacles import RUN_AGAIN, CannotCompare
from .peak_memory import watching
from .schedule import schedule_for
from .timing import Repeat, Timing

# It gets the name of the stage, and how much of the comparison is done, from 0 to 1.
OnProgress = Callable[[str, float], None]
# Streaming leaves these on the card, and ComfyUI frees them after a node. An older one has none.
_free_cast_buffers = getattr(comfy.model_management, "reset_cast_buffers", lambda: None)


@dataclass(frozen=True)
class Stock:
    """The stock side. `remark` is a sentence on a model that is not resident."""

    timing: Timing
    state: StockIs
    remark: str | None = None


class Sides:
    """Lives in the host for one comparison, on the thread that executes prompts."""

    def __init__(self, host: HostServices, recording: Recording, on_progress: OnProgress) -> None:
        self._session, self._recording, self._on_progress = host.session, recording, on_progress
        self._patcher: RemotePatcher = recording.guider.model_patcher
        # A guider may have a second model, for the negative prompt.
        models = [m for m in vars(recording.guider).values() if isinstance(m, ModelPatcher)]
        remotes = [model.remote for model in models if isinstance(model, RemotePatcher)]
        self._remotes, self._has_stock_model = [*dict.fromkeys(remotes)], len(remotes) < len(models)
        run, total_steps = recording.run, len(recording.sigmas) - 1
        self.device: torch.device = self._patcher.load_device
        self.devices = run.plan.devices
        self.plan = self._plan_of_run()
        self.schedule = schedule_for(self.plan, total_steps, run.shortened_steps, run.cached_steps)
        self._steps_done = 0
        self._was_stopped_before = self._session.was_stopped

    def time_stock(self) -> Stock:
        self._report("Loading the model on one card")
        for remote in self._remotes:
            self._session.release(remote.model_id)
        try:
            if remark := self._lack_of_room():
                return Stock(Timing(), "too large", remark)
            comfy.model_management.soft_empty_cache()
            timing = self._time("one card", in_comfyui=True)
            if self._patcher.model.model_lowvram:
                kept = self._patcher.loaded_size() / self._patcher.model_size()
                remark = (
                    f"The model does not fit one card. Stock ComfyUI kept {kept:.0%} of it there, "
                    "and streamed the rest at every step."
                )
            return Stock(timing, "streamed" if remark else "resident", remark)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return Stock(Timing(), "too large", "Stock ComfyUI ran out of memory on one card.")
        finally:
            for remote in self._remotes:
                remote.fallback.leave_comfyui_if_idle()
            _free_cast_buffers()
            self._steps_done = self.schedule.all_steps

    def time_plan(self) -> Timing:
        self._report("Loading the model in the workers")
        comfy.model_management.soft_empty_cache()  # What stock has left would count as the plan's.
        return_freed_ram()
        if self._session.was_stopped and not self._was_stopped_before:
            raise CannotCompare("The workers were stopped before the plan had been timed.")
        timing = self._time("the plan", in_comfyui=False)
        before, now = self._recording.run, self._session.status.run
        if not now or (now.plan.name, now.plan.split) != (before.plan.name, before.plan.split):
            raise CannotCompare(f"The workers can no longer take the last run's plan. {RUN_AGAIN}")
        return timing

    def _time(self, side: str, in_comfyui: bool) -> Timing:
        schedule, timing = self.schedule, Timing()
        ranks = 0 if in_comfyui else len(self.devices)
        memory = partial(watching, timing.peaks, self._session, self.device, ranks)

        def on_step(is_timing: bool) -> None:
            self._steps_done += 1
            self._report(f"{'Timing' if is_timing else 'Warming up'} {side}")

        for index in range(schedule.warm_ups + schedule.repeats):
            is_warm_up = index < schedule.warm_ups
            loop = partial(self._stock_loop, is_first=index == 0) if in_comfyui else nullcontext
            with ExitStack() as stack:
                for remote in self._remotes:
                    stack.enter_context(remote.fallback.repeating(in_comfyui))
                    stack.enter_context(remote.planner.repeating())
                Repeat(self._recording, schedule, timing, is_warm_up, loop, memory, on_step).run()
            assert self._session.status.run
            timing.runs.append(self._session.status.run)
        if not timing.seconds:
            raise CannotCompare("The last run's sampler reports no steps. Compare with another.")
        return timing

    @contextmanager
    def _stock_loop(self, is_first: bool) -> Iterator[None]:
        """Keep out of one card's figures what its steps do not cost in stock ComfyUI.

        The fallback joins a stock loader's layers with ours at each call, which takes over 10 ms
        on SDXL. So they stay joined for the loop, unless the guider runs a stock MODEL too.
        """
        if is_first:  # Torch still reserves what merging the LoRAs has taken.
            comfy.model_management.soft_empty_cache()
        with ExitStack() as stack:
            for remote in () if self._has_stock_model else self._remotes:
                stack.enter_context(remote.fallback.calling_in_comfyui())
            yield

    def _report(self, stage: str) -> None:
        self._on_progress(stage, self._steps_done / (2 * self.schedule.all_steps))

    def _plan_of_run(self) -> Plan:
        settings, choice = self._patcher.settings, self._patcher.remote.planner.last_choice
        plan = choice.plan if settings.auto and choice else settings.plan
        return replace(plan, compile=self._patcher.remote.clone.job.plan.compile)

    def _lack_of_room(self) -> str | None:
        """Stock ComfyUI knows neither limit, and a lack of RAM could end its whole process."""
        total = converted = 0
        for remote in self._remotes:
            for name, shown in remote.fallback.weights.layers[""].named_parameters():
                weight = shown.detach()  # This has the file's dtype.
                dtype = remote.dtypes.get(name, weight.dtype)
                nbytes = format_of(weight).placed_bytes(weight, dtype)
                total += nbytes
                converted += nbytes if dtype != weight.dtype and not is_quantised(weight) else 0
        if total > memory_limit():
            return (
                f"The model's {gigabytes(total)} do not fit the {gigabytes(memory_limit())} that "
                "DISTRI_MEMORY_GB allows one card."
            )
        if converted > (free := available_ram()):
            return (
                f"Stock ComfyUI would convert {gigabytes(converted)} of weights in RAM, and only "
                f"{gigabytes(free)} are free."
            )
        return None
