"""A store in a folder, through which ranks on one machine exchange their addresses.

torch's `FileStore` opens its path in Windows' ANSI code page, and so fails under a user's name with
other letters. This one leaves paths to Python. It has only what gloo and shared memory ask for.
"""

import hashlib
import os
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

_LONGEST_WAIT = timedelta(minutes=5)


class FolderStore(dist.Store):
    """One rank's connection to the folder.

    torch holds only the C++ base object, so the rank must keep this Python object for as long as
    the groups that were made with it.
    """

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = Path(folder)
        self._folder.mkdir(exist_ok=True)

    def set(self, key: str, value: str | bytes) -> None:
        scratch = self._folder / f"{os.getpid()}.part"
        scratch.write_bytes(value.encode() if isinstance(value, str) else value)
        scratch.replace(self._file(key))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._file(key).read_bytes()

    def check(self, keys: list[str]) -> bool:
        # Opening is the test, since Windows shows a renamed file before it lets others open it.
        try:
            for key in keys:
                self._file(key).open("rb").close()
        except (FileNotFoundError, PermissionError):
            return False
        return True

    def wait(self, keys: list[str], timeout: timedelta = _LONGEST_WAIT) -> None:
        seconds = min(timeout, _LONGEST_WAIT).total_seconds()
        deadline = time.monotonic() + seconds
        while not self.check(keys):
            if time.monotonic() > deadline:
                raise RuntimeError(f"A rank did not come to the rendezvous in {seconds:.0f} s.")
            time.sleep(0.002)

    def _file(self, key: str) -> Path:
        return self._folder / hashlib.sha256(key.encode()).hexdigest()[:16]
