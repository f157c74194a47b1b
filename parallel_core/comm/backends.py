"""Makes process groups, on torch's backends and on ours."""

import importlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .graph_breaks import GraphBreaks
from .staging import Staging
from .transport import LOOPBACK, SHM_BACKEND, require_distributed


def init_default_group(backend: str, **options: Any) -> None:
    """`options` are those of `init_process_group`."""
    _shm_backend()  # its subgroups may be on shared memory, whatever it is on itself
    dist.init_process_group(backend, **options)


def aux_process_group(backend: str, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """A process group that torch does not know of. Its owner calls `shutdown` on it."""
    if backend == SHM_BACKEND:
        return _shm_backend().SharedMemoryGroup(store, rank, size, timeout)
    # The class is looked up by name, as a build of torch has only those of its own backends.
    kind = getattr(dist, {"nccl": "ProcessGroupNCCL", "gloo": "ProcessGroupGloo"}[backend])
    return kind(store, rank, size, timeout)


def cpu_backend() -> str:
    """One that takes CPU tensors, for subgroups of the default group."""
    return SHM_BACKEND if dist.get_backend() == SHM_BACKEND else "gloo"


def has_gloo() -> bool:
    """torch 2.8 to 2.10 for Windows say that they have it, and then cannot make its device."""
    try:
        gloo: Any = dist.ProcessGroupGloo
        gloo.create_device(hostname=LOOPBACK)
    except RuntimeError:
        return False
    return True


def breaks_for(backend: str, device: torch.device) -> GraphBreaks | None:
    """None where there are no CUDA graphs, or where they hold the collectives, as NCCL's."""
    if device.type != "cuda" or backend == "nccl":
        return None
    return GraphBreaks() if backend == SHM_BACKEND else Staging()


def _shm_backend() -> Any:
    """It is imported late, as its class derives from one that some builds of torch lack."""
    require_distributed()
    return importlib.import_module(".shm_backend", __package__)
