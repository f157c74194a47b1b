"""What the session and a run need from ComfyUI: its memory manager, its cancel and its page."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import comfy.model_management as memory
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher

from ...parallel_core.comfyui.setup import HostDescription, describe_host
from ...parallel_core.hardware.devices import machine_of
from ...parallel_core.hardware.gpus import counts_other_processes
from .running_prompt import running_prompt_id, server


@dataclass(frozen=True)
class HostModels:
    """The models that ComfyUI itself runs during a run, such as a transformer's ControlNets."""

    patchers: Sequence[ModelPatcher] = ()
    activation_bytes: float = 0  # What they need on each device that holds one of them.

    def __contains__(self, patcher: ModelPatcher) -> bool:
        return any(patcher is own for own in self.patchers)

    def bytes_still_needed(self, device: str) -> float:
        """Their activations on `device`, and those of their weights that are not there yet.

        Under dynamic VRAM, ComfyUI moves weights to the device only at the first step.
        """
        here = [patcher for patcher in self.patchers if str(patcher.load_device) == device]
        if not here:
            return 0
        weights = sum(max(patcher.model_size() - patcher.loaded_size(), 0) for patcher in here)
        return weights + self.activation_bytes


class ComfyAdapter:
    """Implements the session's `Host` protocol with ComfyUI's own functions.

    There is one in the host, for as long as the process lives. Its only state is a pointer to the
    `HostModels` of the run in progress, which that run sets and takes back.
    """

    def __init__(self) -> None:
        self._host_models = HostModels()

    def keep_memory_for(self, host_models: HostModels) -> None:
        """From now on, never unload these models for a worker, and leave memory free for them."""
        self._host_models = host_models

    def show_plan(self, node_ids: Sequence[str | None], text: str, run_id: int | None) -> None:
        """Other workflows have nodes with the same ids, so the page needs the prompt's too."""
        nodes = [node_id for node_id in node_ids if node_id]
        if (page := server()) and nodes:
            ids = {"prompt_id": running_prompt_id(), "run_id": run_id}
            page.send_sync("distri.plan", {"nodes": nodes, "text": text, **ids}, page.client_id)

    def describe(self) -> HostDescription:
        return describe_host()

    def check_cancel(self) -> None:
        # A stock model checks for a cancel in every layer, but the host runs no layer.
        memory.throw_exception_if_processing_interrupted()

    def is_cancelled(self) -> bool:
        return memory.processing_interrupted()

    def progress(self, total: int) -> Callable[[], None]:
        bar = comfy.utils.ProgressBar(total)
        bar.update_absolute(0)
        return lambda: bar.update(1)

    def free_memory(self, devices: Sequence[str], nbytes: int) -> None:
        models = memory.current_loaded_models
        # To ask about any other device would create a CUDA context on it.
        in_use = {str(memory.get_torch_device()), *(str(loaded.device) for loaded in models)}
        for device in in_use.intersection(devices):
            keep = [loaded for loaded in models if self._must_stay(loaded.model)]
            wanted = devices.count(device) * nbytes + self._host_models.bytes_still_needed(device)
            memory.free_memory(
                wanted + memory.minimum_inference_memory(), torch.device(device), keep
            )
            memory.soft_empty_cache()  # A worker cannot use what torch caches in this process.

    def reclaimable_bytes(self, device: str) -> float:
        if not _is_visible_gpu(device):
            return 0
        here = [m for m in memory.current_loaded_models if str(m.device) == device and m.model]
        weights = sum(m.model.loaded_size() for m in here if not self._must_stay(m.model))
        return weights + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)

    def reserved_bytes(self, device: str) -> float:
        by_flag = memory.extra_reserved_memory()  # This is ComfyUI's --reserve-vram.
        reserved = by_flag + self._host_models.bytes_still_needed(device)
        if _is_visible_gpu(device) and not counts_other_processes(torch.device(device)):
            # The worker's driver reports this process's memory as free.
            reserved += torch.cuda.memory_reserved(device)
        return reserved

    def _must_stay(self, patcher: ModelPatcher) -> bool:
        """Unloading a Distri model would undo the object patches of the run in progress."""
        if hasattr(patcher, "remote"):
            return not patcher.remote.fallback.is_idle_in_comfyui
        return patcher in self._host_models


def _is_visible_gpu(device: str) -> bool:
    """Whether CUDA can see `device` in this process."""
    is_local_gpu = not machine_of(device) and device.startswith("cuda")
    return is_local_gpu and torch.device(device).index < torch.cuda.device_count()
