"""ComfyUI as the workers' host, and the one session that all our models share."""

from collections.abc import Callable, Sequence
from typing import Any

import comfy.model_management as memory
import comfy.utils

from ..parallel_core.runtime.session import Session
from ..parallel_core.weights.comfy_setup import describe_host


class _Comfy:
    def describe(self) -> dict[str, Any]:
        return describe_host()

    def check_cancel(self) -> None:
        # Stock models check in every layer, and the host runs none.
        memory.throw_exception_if_processing_interrupted()

    def progress(self, total: int) -> Callable[[], None]:
        bar = comfy.utils.ProgressBar(total)
        bar.update_absolute(0)
        return lambda: bar.update(1)

    def make_room(self, devices: Sequence[str], nbytes: int) -> None:
        device = memory.get_torch_device()
        if workers := devices.count(str(device)):
            # Unloading one of ours would undo the patches of the run in progress.
            keep = [loaded for loaded in memory.current_loaded_models if _is_remote(loaded.model)]
            memory.free_memory(workers * nbytes + memory.minimum_inference_memory(), device, keep)
            memory.soft_empty_cache()  # what torch merely caches here, a worker cannot have

    def reserved_bytes(self) -> float:
        return memory.extra_reserved_memory()  # which --reserve-vram sets


def _is_remote(patcher: Any) -> bool:
    return hasattr(patcher, "remote")


SESSION = Session(_Comfy())
