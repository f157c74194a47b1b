"""Which of a model's blocks stream, and which stay on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

_GOLDEN = (5**0.5 - 1) / 2


def eviction_order(count: int) -> list[int]:
    """The indices of `count` blocks, in the order in which they leave the device.

    However many leave, they lie evenly among the resident blocks, whose time hides their copies.
    """
    return sorted(range(count), key=lambda index: (index + 1) * _GOLDEN % 1)


class OffloadBuffer(TypedDict):
    """Tells a worker which shared RAM its blocks stream from."""

    address: str  # `shared_memory.attach` takes it.
    size: int
    in_ram: bool  # If not, it is a file on disk, which cannot be pinned.
    count: int  # The model has so many buffers on this machine, which share the limit on pinning.


@dataclass(frozen=True)
class WeightSizes:
    """The bytes of one rank's weights. `blocks` has those that may stream, in `eviction_order`."""

    total: int
    blocks: Sequence[int]

    def streamed(self, count: int) -> int:
        return sum(self.blocks[:count])

    def on_device(self, count: int) -> int:
        """The bytes on the device if the first `count` blocks stream, with their buffers."""
        buffers = min(count, 2) * max(self.blocks[:count], default=0)
        return max(self.total - self.streamed(count), 0) + buffers

    def count_to_fit(self, free_bytes: float) -> int:
        """The fewest blocks that must stream. If no number is enough, the closest one."""
        counts = range(len(self.blocks) + 1)
        fitting = (count for count in counts if self.on_device(count) <= free_bytes)
        return next(fitting, min(counts, key=self.on_device))

    def count_for(self, resident_percent: float) -> int:
        wanted = sum(self.blocks) * (100 - resident_percent) / 100
        return next(n for n in range(len(self.blocks) + 1) if self.streamed(n) >= wanted)
