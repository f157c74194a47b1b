"""Slows the shared-memory transport down to the rate of a narrow PCIe slot, for benchmarks.

A rank's outgoing chunks pass its link one after another, whichever of its groups they belong to.
The sender only notes when each would arrive, and its readers do not find it before then. So the
bytes travel in the background and take no CPU time. What several ranks read passes the link once.

    with throttled():  # Workers and `torchrun` ranks that start in here are throttled.
        set_rate(50e6)  # Any of these processes may call this, at any time between two transfers.
"""

import mmap
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

if TYPE_CHECKING:
    from torch import Tensor

_RATE_FILE = "DISTRI_THROTTLE_FILE"
_START_UP = Path(__file__).resolve().parent / "throttled"  # It has a `sitecustomize`.


@contextmanager
def throttled() -> Iterator[None]:
    """Throttle the processes that start within this. Their link is free until `set_rate`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (file := Path(folder, "rate")).write_bytes(bytes(8))
        paths = os.pathsep.join(filter(None, [str(_START_UP), os.environ.get("PYTHONPATH")]))
        with patch.dict(os.environ, {_RATE_FILE: str(file), "PYTHONPATH": paths}):
            yield


def set_rate(rate: float | None) -> None:
    """Let each rank send `rate` bytes/s from now on. None frees the link."""
    _shared_rate(os.environ[_RATE_FILE])[0] = round(rate or 0)


def install(shm_buffer: Any) -> None:
    """Replace the `SendBuffer` of this module, `comm/shm_buffer.py`, before anything imports it."""
    rate, table_bytes = _shared_rate(os.environ[_RATE_FILE]), shm_buffer._table_bytes
    busy_until = 0  # The process has one link for all of its buffers.

    class ThrottledBuffer(shm_buffer.SendBuffer):
        """Its table has one more row, with the time at which the chunk in each slot arrives."""

        def __init__(self, memory: "Tensor", ranks: int) -> None:
            super().__init__(memory, ranks)
            self._arrivals = memory[table_bytes(ranks) :].numpy().data.cast("q")

        def publish(self, slot: int, length: int, numbers: dict[int, int]) -> None:
            nonlocal busy_until
            busy_until = max(busy_until, time.perf_counter_ns())
            busy_until += length * 10**9 // rate[0] if rate[0] else 0
            self._arrivals[slot] = busy_until
            super().publish(slot, length, numbers)

        def find(self, reader: int, number: int) -> tuple[int, int] | None:
            found = super().find(reader, number)
            return found if found and self._arrivals[found[0]] <= time.perf_counter_ns() else None

    shm_buffer._table_bytes = lambda ranks: table_bytes(ranks) + mmap.PAGESIZE
    shm_buffer.SendBuffer = ThrottledBuffer


@cache
def _shared_rate(path: str) -> memoryview:
    """Map the one number that all throttled processes share. Zero stands for a free link."""
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
