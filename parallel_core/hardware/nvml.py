"""What NVIDIA's driver says of whole GPUs, through its own NVML library and without CUDA."""

import ctypes
import sys
from dataclasses import dataclass
from functools import cache

_TEXT_BYTES = 96  # NVML's header gives this size for a name and for a UUID.


@dataclass(frozen=True)
class Gpu:
    """One GPU. The fields have the names of torch's device properties."""

    name: str
    total_memory: int
    major: int
    minor: int
    uuid: str  # This has the form that CUDA_VISIBLE_DEVICES takes.


@cache
def gpus() -> tuple[Gpu, ...]:
    """List all GPUs that answer, in PCI order, whatever CUDA_VISIBLE_DEVICES says."""
    count, found = ctypes.c_uint(), []
    _call("nvmlDeviceGetCount_v2", ctypes.byref(count))
    for index in range(count.value):
        handle, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
        name, uuid = (ctypes.create_string_buffer(_TEXT_BYTES) for _ in range(2))
        if (
            _call("nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(handle))
            and _call("nvmlDeviceGetName", handle, name, _TEXT_BYTES)
            and _call("nvmlDeviceGetUUID", handle, uuid, _TEXT_BYTES)
            and _call(
                "nvmlDeviceGetCudaComputeCapability", handle, *map(ctypes.byref, (major, minor))
            )
            and (memory := _memory(handle))
        ):
            found.append(
                Gpu(name.value.decode(), memory[0], major.value, minor.value, uuid.value.decode())
            )
    return tuple(found)


def free_bytes(uuid: str) -> int | None:
    """The bytes that no process holds on a GPU, or None if NVML cannot say."""
    handle = ctypes.c_void_p()
    is_known = _call("nvmlDeviceGetHandleByUUID", uuid.encode(), ctypes.byref(handle))
    memory = _memory(handle) if is_known else None
    return memory[1] if memory else None


def pcie_link(uuid: str) -> tuple[int, int] | None:
    """The best generation of PCIe that a GPU has in its slot, and the lanes that it uses."""
    handle, generation, lanes = ctypes.c_void_p(), ctypes.c_uint(), ctypes.c_uint()
    # An idle card drops to the first generation, so its present one says nothing.
    is_known = (
        _call("nvmlDeviceGetHandleByUUID", uuid.encode(), ctypes.byref(handle))
        and _call("nvmlDeviceGetMaxPcieLinkGeneration", handle, ctypes.byref(generation))
        and _call("nvmlDeviceGetCurrPcieLinkWidth", handle, ctypes.byref(lanes))
    )
    return (generation.value, lanes.value) if is_known else None


def driver_cuda_version() -> int:
    """The newest CUDA that the driver runs, as 12090 for 12.9, or 0 if NVML cannot say."""
    version = ctypes.c_int()
    _call("nvmlSystemGetCudaDriverVersion_v2", ctypes.byref(version))
    return version.value


def _memory(handle: ctypes.c_void_p) -> list[int] | None:
    """The total, free and used bytes."""
    figures = (ctypes.c_ulonglong * 3)()
    return list(figures) if _call("nvmlDeviceGetMemoryInfo", handle, figures) else None


def _call(function: str, *arguments: object) -> bool:
    library = _library()
    return library is not None and getattr(library, function)(*arguments) == 0


@cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:  # There is no NVIDIA driver.
        return None
    return library if library.nvmlInit_v2() == 0 else None
