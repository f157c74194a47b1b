"""How much memory is left."""

import ctypes
import errno
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from .devices import RemoteDevice
from .gpus import free_on_card, gpu_named

MORE_MEMORY = (
    "Enlarge the page file (on Linux, the swap space or the limit on memory), or close other "
    "programs."
)
# What Python, safetensors and torch say when the system will commit no more memory.
_RAM_REFUSALS = (
    *("WinError 1455", "os error 1455", "error code: <1455>", "Cannot allocate memory"),
    *("can't allocate memory", "DefaultCPUAllocator: not enough memory"),
)
_CGROUP = Path("/sys/fs/cgroup")
_M_MMAP_THRESHOLD = -3  # from malloc.h


def available_ram() -> float:
    return min(psutil.virtual_memory().available, _left_in_container())


def _left_in_container() -> float:
    """psutil sees the whole machine. The cache of files does not count, as it gives way."""
    try:
        limit = int((_CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return limit - int(used["anon"]) - int(used["shmem"])
    except (OSError, ValueError, KeyError):  # no container, or no limit
        return math.inf


def return_freed_ram() -> None:
    """glibc keeps it, and in CPU workers is told to."""
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


@contextmanager
def returning_large_blocks() -> Iterator[None]:
    """Where the peak counts for more than the time. Blocks that glibc keeps fragment its heap."""
    kept_below = os.environ.get("MALLOC_MMAP_THRESHOLD_", "")
    tune = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if not (tune and kept_below.isdigit()):
        yield
        return
    tune(_M_MMAP_THRESHOLD, 1 << 20)
    try:
        yield
    finally:
        tune(_M_MMAP_THRESHOLD, int(kept_below))


def free_bytes(device: torch.device) -> float:
    """What this process could still allocate, with what torch has cached."""
    if device.type != "cuda":
        return available_ram()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free_on_card(device) + cached


def total_bytes(device: str) -> float:
    """It starts no CUDA context on that card."""
    if isinstance(device, RemoteDevice):
        return device.total
    if device == "cpu":
        return available_ram()
    return gpu_named(device).total_memory


def gigabytes(nbytes: float) -> str:
    return f"{nbytes / 1e9:.3g} GB"


def means_out_of_memory(message: str) -> bool:
    """torch's allocator for the CPU, and CUDA outside torch's allocator, raise a plain error."""
    return "out of memory" in message or "DefaultCPUAllocator" in message


def is_refusal_of_ram(error: BaseException) -> bool:
    """Windows refuses once RAM and the page file are promised, even if most of it is unused."""
    by_type = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
    return by_type or any(sign in str(error) for sign in _RAM_REFUSALS)


def is_out_of_memory(error: Exception) -> bool:
    by_type = isinstance(error, torch.cuda.OutOfMemoryError | MemoryError)
    return by_type or means_out_of_memory(str(error))
