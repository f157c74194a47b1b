"""Peaks of memory: counted from a call's operators, or sampled from a process."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from parallel_core.planning.tally import Tally


def peak_bytes(call: Callable[[], object]) -> int:
    """Count the peak of the tensors that `call` makes, without any kernel's scratch space."""
    with Tally() as tally:
        call()
    return tally.peak_bytes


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
