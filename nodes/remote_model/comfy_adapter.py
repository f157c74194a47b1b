"""What the session and a run need from ComfyUI: its memory manager, its cancel and its page."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import comfy.model_management as memory
import comfy.utils
import torch

from ...parallel_core.comfyui.setup import describe_host
from ...parallel_core.hardware.devices import machine_of
from ...parallel_core.hardware.gpus import counts_other_processes


class ComfyAdapter:
    def __init__(self) -> None:
        self._companions: list[Any] = []
        self._working: dict[str, float] = {}

    def share_with(self, patchers: Sequence[Any] = (), working_bytes: float = 0) -> None:
        """Name the models that the host itself runs during a run, such as ControlNets."""
        self._companions = list(patchers)
        self._working = {str(patcher.load_device): working_bytes for patcher in patchers}

    def describe(self) -> dict[str, Any]:
        return describe_host()

    def check_cancel(self) -> None:
        # Stock models check in every layer, and the host runs none.
        memory.throw_exception_if_processing_interrupted()

    def is_cancelled(self) -> bool:
        return memory.processing_interrupted()

    def progress(self, total: int) -> Callable[[], None]:
        bar = comfy.utils.ProgressBar(total)
        bar.update_absolute(0)
        return lambda: bar.update(1)

    def make_room(self, devices: Sequence[str], nbytes: int) -> None:
        models = memory.current_loaded_models
        # On any other card the question alone would start a CUDA context.
        used = {str(memory.get_torch_device()), *(str(loaded.device) for loaded in models)}
        for device in used.intersection(devices):
            # Unloading one of ours would undo the patches of the run in progress.
            keep = [loaded for loaded in models if self._stays(loaded.model)]
            wanted = devices.count(device) * nbytes + self._for_companions(device)
            memory.free_memory(
                wanted + memory.minimum_inference_memory(), torch.device(device), keep
            )
            memory.soft_empty_cache()  # what torch merely caches here, a worker cannot have

    def spare_bytes(self, device: str) -> float:
        if not _is_ours(device):
            return 0
        here = [m for m in memory.current_loaded_models if str(m.device) == device and m.model]
        weights = sum(m.model.loaded_size() for m in here if not self._stays(m.model))
        return weights + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)

    def reserved_bytes(self, device: str) -> float:
        reserved = memory.extra_reserved_memory() + self._for_companions(device)  # --reserve-vram
        if _is_ours(device) and not counts_other_processes(torch.device(device)):
            reserved += torch.cuda.memory_reserved(device)  # which the worker takes for free
        return reserved

    def _for_companions(self, device: str) -> float:
        """Under dynamic VRAM their weights come to the card only at the first step."""
        here = (patcher for patcher in self._companions if str(patcher.load_device) == device)
        to_come = sum(max(patcher.model_size() - patcher.loaded_size(), 0) for patcher in here)
        return to_come + self._working.get(device, 0)

    def _stays(self, patcher: Any) -> bool:
        return hasattr(patcher, "remote") or any(patcher is other for other in self._companions)


def _is_ours(device: str) -> bool:
    """Whether it is a card that CUDA can see in this process."""
    is_card = not machine_of(device) and device.startswith("cuda")
    return is_card and torch.device(device).index < torch.cuda.device_count()


def server() -> Any:
    """None where ComfyUI is used as a library."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def show_line(nodes: Sequence[str | None], text: str) -> None:
    """Have the page show `text` on the nodes with those ids."""
    if (page := server()) and any(nodes):
        page.send_sync(
            "distri.plan", {"nodes": list(filter(None, nodes)), "text": text}, page.client_id
        )
