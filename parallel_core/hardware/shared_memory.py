"""Bytes that one process makes and several map. Only their user can, and they end with the last.

This is not `multiprocessing.shared_memory`: on Linux that has a name in /dev/shm, which containers
keep tiny, and it outlives a process that is killed.
"""

import mmap
import os
import shutil
import sys
import tempfile
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import torch

from .memory import MORE_MEMORY, available_ram, gigabytes

IS_AVAILABLE = sys.platform in ("linux", "win32")
_HEADROOM = 2e9  # So many bytes of RAM must stay free.
_RAM_FOLDER = "/dev/shm"


def fits_in_ram(nbytes: int) -> bool:
    """Ask once for all pieces together: making one takes no memory until it is written."""
    return nbytes + _HEADROOM < available_ram()


class SharedRam:
    """Zeroed RAM with no name in any folder. Others can `attach` until `close` is called."""

    def __init__(self, size: int) -> None:
        try:
            if sys.platform == "win32":
                self.address = f"distri-{uuid.uuid4().hex}"
                self._handle = mmap.mmap(-1, size, self.address)
            else:
                self._handle = _nameless_file(size)
                self.address = f"/proc/{os.getpid()}/fd/{self._handle.fileno()}"
        except OSError as error:
            raise OSError(
                f"There is too little shared memory for {size / 1e6:.0f} MB more ({error}). "
                f"In Docker, start the container with --shm-size=1g. Elsewhere: {MORE_MEMORY}"
            ) from error

    def close(self) -> None:
        self._handle.close()


def _nameless_file(size: int) -> IO[bytes]:
    # A Python that was built against an old C library lacks memfd_create.
    has_memfd = hasattr(os, "memfd_create")
    with ExitStack() as on_failure:
        if has_memfd:
            file = on_failure.enter_context(open(os.memfd_create("distri"), "r+b"))
            os.fchmod(file.fileno(), 0o600)
            file.truncate(size)
        else:
            file = on_failure.enter_context(tempfile.TemporaryFile(dir=_RAM_FOLDER))
            # That folder has a size, and a process that writes beyond it is killed.
            os.posix_fallocate(file.fileno(), 0, size)
        on_failure.pop_all()
    return file


class SharedMemory:
    """Offload's weights: in RAM if asked, which a GPU can read directly, and else in a file.

    The process that makes it keeps it open for as long as other processes may `attach`.
    """

    def __init__(self, size: int, in_ram: bool, folder: Path) -> None:
        self.size = size
        self._ram: SharedRam | None = None
        if in_ram and IS_AVAILABLE:
            with suppress(OSError):  # It fails at Windows' commit limit, for one.
                self._ram = SharedRam(size)
        self.in_ram = self._ram is not None
        self.address = self._ram.address if self._ram else str(self._make_file(folder))

    def close(self) -> None:
        """The memory goes when the last worker lets go of it too."""
        if self._ram:
            self._ram.close()
        else:
            with suppress(OSError):  # Windows keeps a mapped file until the folder goes.
                os.remove(self.address)

    def _make_file(self, folder: Path) -> Path:
        if (disk := shutil.disk_usage(folder).free) < self.size:
            raise torch.cuda.OutOfMemoryError(
                f"Offload needs {gigabytes(self.size)} for the streamed weights, and there is "
                f"{gigabytes(available_ram())} of RAM and {gigabytes(disk)} in {folder.parent}. "
                "Free some, or use an fp8 file or tensor parallel."
            )
        path = folder / f"distri-{uuid.uuid4().hex}"
        with path.open("wb") as file:
            file.truncate(self.size)
            # Without this, a full disk would kill the worker that writes.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, self.size)
        return path


def attach(address: str, size: int) -> torch.Tensor:
    if sys.platform == "win32" and not os.path.isabs(address):
        return torch.frombuffer(mmap.mmap(-1, size, address), dtype=torch.uint8)
    with open(address, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
