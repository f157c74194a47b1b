"""The shared memory through which one rank sends: a fixed number of slots, and a table of flags.

The table has a row for each reader and a column for each slot. The sender fills a slot, and then
writes into each reader's cell which of that reader's chunks it is, counting from 1. A reader copies
the chunk out, and then clears its cell. A slot whose cells are all clear is free. The two take
turns at a cell, so no lock is shared, and a rank that dies leaves nothing held.
"""

import mmap
import threading
from collections.abc import Sequence

from torch import Tensor

from .group import rounded_up

# A chunk is long beside the Python that moves it, and short enough that the next one's copy out of
# the sender's GPU overlaps with its own copy into the reader's.
CHUNK_BYTES = 2 << 20
SLOTS = 16

_FENCE = threading.Lock()


def buffer_bytes(ranks: int) -> int:
    return _table_bytes(ranks) + SLOTS * CHUNK_BYTES


class SendBuffer:
    """One rank's buffer, as that rank or one of its readers has mapped it, until `Links` closes."""

    def __init__(self, memory: Tensor, ranks: int) -> None:
        table, self.data = memory[: _table_bytes(ranks)], memory[_table_bytes(ranks) :]
        self.slots = self.data.split(CHUNK_BYTES)
        # This is Python's own view, since indexing a tensor costs twenty times as much.
        words = table.numpy().data.cast("q")
        rows = [words[row * SLOTS : (row + 1) * SLOTS] for row in range(ranks + 1)]
        self._lengths, self._cells = rows[0], rows[1:]

    def publish(self, slot: int, length: int, numbers: dict[int, int]) -> None:
        """Hand a filled slot over. `numbers` has the chunk's number for each of its readers."""
        self._lengths[slot] = length
        _fence()
        for reader, number in numbers.items():
            self._cells[reader][slot] = number

    def find(self, reader: int, number: int) -> tuple[int, int] | None:
        """The slot and the length of a reader's chunk, once it has been published."""
        cells = self._cells[reader].tolist()
        if number not in cells:
            return None
        _fence()
        slot = cells.index(number)
        return slot, self._lengths[slot]

    def release(self, reader: int, slot: int) -> None:
        _fence()
        self._cells[reader][slot] = 0

    def is_read(self, slot: int, readers: Sequence[int]) -> bool:
        if any(self._cells[reader][slot] for reader in readers):
            return False
        _fence()
        return True

    def is_unread_by(self, reader: int) -> bool:
        return any(self._cells[reader])


def _table_bytes(ranks: int) -> int:
    return rounded_up(8 * SLOTS * (ranks + 1), mmap.PAGESIZE)  # Memory is pinned by the page.


def _fence() -> None:
    """Keep a flag and its data in order, which x86 does by itself and Arm does not.

    Python has no memory barrier, but a lock that is released and then taken again is one.
    """
    with _FENCE:
        pass
    with _FENCE:
        pass
