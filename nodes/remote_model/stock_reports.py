"""Tells the log, the nodes' line and the status of a run that Auto has left to ComfyUI."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from torch import Tensor

from ...parallel_core.runtime.host.status import Status
from ...parallel_core.runtime.host.status_keys import STOCK_COMFYUI
from .auto_limits import Level, Limit
from .call_builder import step_info_of
from .comfy_types import Options
from .host import HostServices
from .settings import Settings
from .stock_calls import watching_calls

log = logging.getLogger("distri")


@dataclass(frozen=True)
class StockNotice:
    """What the user must know of such a run.

    Attributes:
        message: That of the failure that has forced it.
        model: The model's name in the panel.
        node_ids: The nodes on which the page shows the plan.
        without_effect: The titles of the nodes that act only on the workers.
    """

    message: str
    model: str
    node_ids: tuple[str | None, ...] = ()
    without_effect: tuple[str, ...] = ()

    def announce(self, host: HostServices, device: object) -> None:
        """Warn in the log, and show the line on the nodes."""
        host.session.status.give_up_plan()
        log.warning("Distri: %s", self._warning)
        host.show_plan(self.node_ids, f"{STOCK_COMFYUI} on {device}. {self._limit.cause}")

    def begin_run(self, status: Status, device: object) -> None:
        status.begin_in_comfyui(self.model, self._limit.reason, str(device))

    @property
    def _limit(self) -> Limit:
        return Limit(Level.COMFYUI, self.message)

    @property
    def _warning(self) -> str:
        unused = (f"{title} has no effect." for title in dict.fromkeys(self.without_effect))
        return " ".join([self._limit.warning, *unused])


def nodes_for_workers(settings: Settings, model_options: Options) -> tuple[str, ...]:
    """Name the nodes beside Auto whose settings only the workers follow."""
    is_set = {
        "Set Devices": bool(settings.devices or settings.shares),
        "Set Offload": settings.resident_percent is not None,
        "Set Feature Cache": settings.plan.cache != "none",
        "TorchCompileModel": "torch_compile_kwargs" in model_options,
    }
    return tuple(title for title in is_set if is_set[title])


@contextmanager
def timing_step(status: Status, sigma: Tensor, model_options: Options) -> Iterator[None]:
    """Add the evaluation of a step's prompts to the status, if ComfyUI itself runs the model."""
    started, was_in_comfyui = time.perf_counter(), status.runs_in_comfyui
    with watching_calls(model_options) if was_in_comfyui else nullcontext() as watch:
        yield
    if (run := status.open_run) and status.runs_in_comfyui:
        # This reads sigma, and so waits for the GPU. Only then is the time taken.
        options = model_options.get("transformer_options", {}) | {"sigmas": sigma}
        step_info = step_info_of(options, run_id=0)
        run.progress.note_sending(step_info)
        if watch is None or watch.has_reached_model:
            run.progress.note_call()
        run.note_step_in_comfyui(step_info.step, time.perf_counter() - started)
