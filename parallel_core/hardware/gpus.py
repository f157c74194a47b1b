"""This machine's GPUs, by the numbers that users give them, and what Windows changes about them.

There, copies to a GPU can fail in a process that has queried more than one. So ComfyUI shows CUDA
only the first, NVML finds the others for us, and each worker is shown only its own.
"""

import sys

import torch

from ..overrides import Overrides
from . import nvml
from .nvml import Gpu

ON_WINDOWS = sys.platform == "win32"

_includes_hidden = False


def include_hidden() -> None:
    """From now on, number the GPUs that CUDA cannot see in this process after those it can."""
    global _includes_hidden
    _includes_hidden = True


def local_gpus() -> list[Gpu]:
    """List the GPUs, in the order of their numbers."""
    seen = [_seen_by_cuda(index) for index in range(torch.cuda.device_count())]
    if not (_includes_hidden and seen):
        return seen
    uuids = {gpu.uuid for gpu in seen}
    if not uuids <= {gpu.uuid for gpu in nvml.gpus()}:
        return seen  # torch runs on another maker's GPUs.
    return [*seen, *(gpu for gpu in nvml.gpus() if gpu.uuid not in uuids)]


def gpu_named(device: str) -> Gpu:
    return local_gpus()[torch.device(device).index]


def describing_hidden() -> Overrides:
    """Within this context, ComfyUI can choose dtypes for a GPU that CUDA cannot see."""
    overrides, stock = Overrides(), torch.cuda.get_device_properties
    seen = torch.cuda.device_count()
    hidden: dict[object, Gpu] = {
        torch.device("cuda", i): gpu for i, gpu in enumerate(local_gpus()) if i >= seen
    }

    def properties(device: torch.device | int | str | None = None) -> object:
        return hidden.get(device) or stock(device)

    if hidden:
        overrides.set(torch.cuda, "get_device_properties", properties)
    return overrides


def worker_view(device: str) -> tuple[str, dict[str, str]]:
    """The name that a worker knows its `device` by, and the variables that make it so."""
    if ON_WINDOWS and torch.version.cuda and device.startswith("cuda"):
        return "cuda:0", {"CUDA_VISIBLE_DEVICES": gpu_named(device).uuid}
    return device, {}


def free_on_card(device: torch.device) -> int:
    """The bytes that no process holds. On Windows CUDA gives only this process's budget."""
    by_cuda, by_nvml = torch.cuda.mem_get_info(device)[0], _free_by_nvml(device)
    return by_cuda if by_nvml is None else min(by_cuda, by_nvml)


def counts_other_processes(device: torch.device) -> bool:
    """Whether `free_on_card` sees other processes. On Windows that takes NVIDIA's NVML."""
    return not ON_WINDOWS or _free_by_nvml(device) is not None


def _free_by_nvml(device: torch.device) -> int | None:
    return nvml.free_bytes(_seen_by_cuda(device).uuid) if ON_WINDOWS else None


def _seen_by_cuda(device: torch.device | int) -> Gpu:
    gpu = torch.cuda.get_device_properties(device)
    return Gpu(gpu.name, gpu.total_memory, gpu.major, gpu.minor, f"GPU-{gpu.uuid}")
