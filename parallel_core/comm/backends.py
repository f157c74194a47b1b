"""Makes process groups, on torch's backends and on ours."""

import importlib
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from .graph_breaks import GraphBreaks
from .staging import Staging
from .transport import LOOPBACK, SHM_BACKEND, require_distributed

NCCL_WITH_GLOO = "cpu:gloo,cuda:nccl"


def init_default_group(backend: str, **options: Any) -> None:
    """Call `init_process_group` with `options`, after registering our own backend."""
    _shm_backend()  # Subgroups may use shared memory, whatever `backend` is.
    dist.init_process_group(backend, **options)


def aux_process_group(
    backend: str, store: "dist.Store", rank: int, size: int, timeout: timedelta
) -> "dist.ProcessGroup":
    """Make a process group that torch does not know of. Its owner calls `shutdown` on it."""
    if backend == SHM_BACKEND:
        return _shm_backend().SharedMemoryGroup(store, rank, size, timeout)
    # The class is looked up by name, as a build of torch has only those of its own backends.
    kind = getattr(dist, {"nccl": "ProcessGroupNCCL", "gloo": "ProcessGroupGloo"}[backend])
    return kind(store, rank, size, timeout)


def cpu_backend() -> str:
    """A backend that takes CPU tensors, for subgroups of the default group."""
    return SHM_BACKEND if dist.get_backend() == SHM_BACKEND else "gloo"


def gpu_backend() -> str:
    """The backend that carries the default group's CUDA tensors."""
    return "nccl" if "cuda:nccl" in dist.get_backend_config() else dist.get_backend()


def torch_backend() -> str:
    """The best of torch's own backends, for a group that takes CPU and CUDA tensors alike."""
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    return NCCL_WITH_GLOO if has_nccl else "gloo"


def call_before_shutdown(action: Callable[[], None]) -> None:
    """From now on, run `action` before `destroy_process_group` ends any of torch's groups."""
    # torch has no hook for this. The function that ends a group became a method in torch 2.7.
    if hasattr(dist.ProcessGroup, "shutdown"):
        _prepend(action, dist.ProcessGroup, "shutdown")
    elif hasattr(dist.distributed_c10d, "_shutdown_backend"):
        _prepend(action, dist.distributed_c10d, "_shutdown_backend")


def _prepend(action: Callable[[], None], owner: object, name: str) -> None:
    shutdown = getattr(owner, name)

    def both(process_group: object) -> None:
        action()
        shutdown(process_group)

    setattr(owner, name, both)


def has_gloo() -> bool:
    """Whether gloo works. torch 2.8 to 2.10 for Windows list it, but cannot make its device."""
    try:
        gloo: Any = dist.ProcessGroupGloo
        gloo.create_device(hostname=LOOPBACK)
    except RuntimeError:
        return False
    return True


def breaks_for(backend: str, device: torch.device) -> GraphBreaks | None:
    """Return None if there are no CUDA graphs, or if they can hold the collectives, as NCCL's."""
    if device.type != "cuda" or backend == "nccl":
        return None
    return GraphBreaks() if backend == SHM_BACKEND else Staging()


def _shm_backend() -> ModuleType:
    """The module is imported late, as its class derives from one that some builds of torch lack."""
    require_distributed()
    return importlib.import_module(".shm_backend", __package__)
