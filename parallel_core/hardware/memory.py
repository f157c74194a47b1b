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
_M_MMAP_THRESHOLD = -3  # This is the value in malloc.h.


def available_ram() -> float:
    return min(psutil.virtual_memory().available, _left_in_container())


def _left_in_container() -> float:
    """The RAM left under a cgroup's limit, which psutil misses. Cached files count as free."""
    try:
        limit = int((_CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return limit - int(used["anon"]) - int(used["shmem"])
    except (OSError, ValueError, KeyError):  # There is no container, or no limit.
        return math.inf


def return_freed_ram() -> None:
    """Give freed RAM back to the system. glibc would keep it, most of all in CPU workers."""
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


@contextmanager
def returning_large_blocks() -> Iterator[None]:
    """Have glibc return large blocks at once, which is slower but lowers the peak of RAM."""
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


def take_peak_reserved(device: torch.device) -> int | None:
    """The most that torch has held on a card since the last such call. A CPU has no such count."""
    if device.type != "cuda":
        return None
    peak = torch.cuda.max_memory_reserved(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def total_bytes(device: str) -> float:
    """The size of a device's memory. Asking starts no CUDA context on it."""
    if isinstance(device, RemoteDevice):
        return device.total
    if device == "cpu":
        return available_ram()
    return gpu_named(device).total_memory


def gigabytes(nbytes: float) -> str:
    return f"{nbytes / 1e9:.3g} GB"


def means_out_of_memory(message: str) -> bool:
    """Go by the text, as torch's CPU allocator and CUDA's own libraries raise a plain error."""
    return "out of memory" in message or "DefaultCPUAllocator" in message


def is_refusal_of_ram(error: BaseException) -> bool:
    """Whether the system gave no more RAM. Windows refuses at its commit limit, used or not."""
    by_type = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
    return by_type or any(sign in str(error) for sign in _RAM_REFUSALS)


def is_out_of_memory(error: Exception) -> bool:
    by_type = isinstance(error, torch.cuda.OutOfMemoryError | MemoryError)
    return by_type or means_out_of_memory(str(error))
