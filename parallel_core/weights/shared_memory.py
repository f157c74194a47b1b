"""Bytes that the host makes and several workers map, so that they are in RAM only once.

Not `multiprocessing.shared_memory`: on Linux that lives in /dev/shm, which containers keep tiny,
and it outlives a process that is killed.
"""

import mmap
import os
import shutil
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import torch

from ..memory import available_ram, gigabytes

_HEADROOM = 2e9  # bytes of RAM that stay free


def fits_in_ram(nbytes: int) -> bool:
    """Ask once for all pieces together: making one takes no memory until it is written."""
    return nbytes + _HEADROOM < available_ram()


class SharedMemory:
    """In RAM if asked, which the GPU can read directly, and else in a file in `folder`."""

    def __init__(self, size: int, in_ram: bool, folder: Path) -> None:
        self.size, self._name = size, f"distri-{uuid.uuid4().hex}"
        self._descriptor: int | None = None
        self._mapping: mmap.mmap | None = None
        self.address = ""
        with suppress(OSError):  # as at Windows' commit limit
            if in_ram and sys.platform == "win32":
                self._mapping, self.address = mmap.mmap(-1, size, self._name), self._name
            elif in_ram and sys.platform == "linux":
                self._descriptor = os.memfd_create(self._name)
                os.ftruncate(self._descriptor, size)
                self.address = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self.in_ram = bool(self.address)
        self.address = self.address or str(self._make_file(folder))

    def close(self) -> None:
        """The memory goes when the last worker lets go of it too."""
        if self._descriptor is not None:
            os.close(self._descriptor)
        elif self._mapping is not None:
            self._mapping.close()
        else:
            with suppress(OSError):  # Windows keeps a mapped file, until the folder goes
                os.remove(self.address)

    def _make_file(self, folder: Path) -> Path:
        if (disk := shutil.disk_usage(folder).free) < self.size:
            raise torch.cuda.OutOfMemoryError(
                f"Offload needs {gigabytes(self.size)} for the streamed weights, and there is "
                f"{gigabytes(available_ram())} of RAM and {gigabytes(disk)} in {folder.parent}. "
                "Free some, or use an fp8 file or tensor parallel."
            )
        path = folder / self._name
        with path.open("wb") as file:
            file.truncate(self.size)
            if hasattr(os, "posix_fallocate"):  # or a full disk would kill the worker that writes
                os.posix_fallocate(file.fileno(), 0, self.size)
        return path


def attach(address: str, size: int) -> torch.Tensor:
    if sys.platform == "win32" and not os.path.isabs(address):
        return torch.frombuffer(mmap.mmap(-1, size, address), dtype=torch.uint8)
    with open(address, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
