"""The shared RAM from which one model's blocks stream."""

import uuid
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from ...hardware.devices import machine_of
from ...hardware.shared_memory import SharedMemory
from ...layout import RankLayout
from ...offload.residency import OffloadBuffer


class _Key(NamedTuple):
    """Ranks share a buffer if they are on one machine and hold the same shard of the weights."""

    machine: str  # It is empty for this machine.
    shard_index: int


class _Allocation(NamedTuple):
    address: str  # For another machine this is only a name, by which its agent makes the memory.
    size: int


class OffloadBuffers:
    """The host's side of one model's buffers, which outlast a release of the devices.

    The host allocates this machine's buffers and frees them, and the workers map and fill them.
    Each `streamed` argument holds the bytes that each rank streams.
    """

    def __init__(self, devices: Sequence[str], layout: RankLayout) -> None:
        self.contents: Hashable = None  # This says what is in the buffers, once they are complete.
        self._keys = [
            _Key(machine_of(device), layout.shard_index(rank))
            for rank, device in enumerate(devices)
        ]
        self._allocations: dict[_Key, _Allocation] = {}
        self._local: dict[_Key, SharedMemory] = {}

    def __bool__(self) -> bool:
        return bool(self._allocations)

    @property
    def local_bytes(self) -> int:
        return sum(memory.size for memory in self._local.values())

    @property
    def on_disk(self) -> bool:
        return not all(memory.in_ram for memory in self._local.values())

    def writers(self, streamed: Sequence[int]) -> list[int]:
        """The rank that fills each buffer: of those that share it, the one that streams most."""
        by_size = sorted(range(len(streamed)), key=lambda rank: (streamed[rank], -rank))
        return list({self._keys[rank]: rank for rank in by_size}.values())

    def hold(self, contents: Hashable, streamed: Sequence[int]) -> bool:
        """Whether the buffers are already filled with those contents, for every rank."""
        sizes = {key: allocation.size for key, allocation in self._allocations.items()}
        pairs = zip(self._keys, streamed, strict=True)
        return self.contents == contents and all(n <= sizes.get(key, 0) for key, n in pairs)

    def local_need(self, streamed: Sequence[int]) -> int:
        """The bytes that `allocate` would take on this machine."""
        local = (rank for rank in self.writers(streamed) if not self._keys[rank].machine)
        return sum(streamed[rank] for rank in local)

    def allocate(self, streamed: Sequence[int], in_ram: bool, folder: Path) -> None:
        for rank in self.writers(streamed):
            key, size = self._keys[rank], streamed[rank]
            if size and key.machine:
                self._allocations[key] = _Allocation(uuid.uuid4().hex, size)
            elif size:
                self._local[key] = SharedMemory(size, in_ram, folder)
                self._allocations[key] = _Allocation(self._local[key].address, size)

    def for_rank(self, rank: int) -> OffloadBuffer:
        key = self._keys[rank]
        return OffloadBuffer(
            address=self._allocations[key].address,
            size=self._allocations[key].size,
            in_ram=key in self._local and self._local[key].in_ram,
            count=sum(other.machine == key.machine for other in self._allocations),
        )

    def close(self) -> None:
        self.contents = None
        self._allocations.clear()
        while self._local:
            self._local.popitem()[1].close()
