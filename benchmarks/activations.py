"""Peaks of memory: counted from a call's operators, or sampled from a process."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from torch.utils._python_dispatch import TorchDispatchMode

from parallel_core import nested


def peak_bytes(call: Callable[[], object]) -> int:
    """Count the peak of the tensors that `call` makes, without any kernel's scratch space."""
    with _Tally() as tally:
        call()
    return tally.peak


class _Tally(TorchDispatchMode):
    """Follows the storages that one call's operators make, until each is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._alive: dict[int, int] = {}

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        output = func(*args, **kwargs or {})
        given = [tensor.untyped_storage() for tensor in nested.tensors([args, kwargs])]
        for storage in (tensor.untyped_storage() for tensor in nested.tensors(output)):
            if id(storage) not in self._alive and not any(storage is old for old in given):
                self._alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._alive.pop, id(storage))
        self.peak = max(self.peak, sum(self._alive.values()))
        return output


def process_bytes(pid: int, field: str) -> int:
    """Read a size from Linux's account of a process. On other systems it is 0."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) * 1024
    return 0


@contextmanager
def ram_growth(pids: list[int], growth: dict[int, int] | None = None) -> Iterator[dict[int, int]]:
    """Yield a dict that gets each process's peak of private RAM, above what it began with."""
    peaks = {} if growth is None else growth
    before, done = {pid: process_bytes(pid, "RssAnon") for pid in pids}, threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            for pid in pids:
                peaks[pid] = max(peaks.get(pid, 0), process_bytes(pid, "RssAnon") - before[pid])

    watcher = threading.Thread(target=sample)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()
