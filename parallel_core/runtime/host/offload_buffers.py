"""The memory from which one model's blocks stream: a piece for each machine and share of it."""

import uuid
from collections.abc import Sequence
from pathlib import Path

from ...hardware.devices import machine_of
from ...hardware.shared_memory import SharedMemory

Key = tuple[str, int]  # a machine, and a share of the weights


class OffloadBuffers:
    def __init__(self, devices: Sequence[str], tp: int) -> None:
        self._keys = [(machine_of(device), rank % tp) for rank, device in enumerate(devices)]
        self._local: dict[Key, SharedMemory] = {}
        self._named: dict[Key, tuple[str, int]] = {}  # each one's address, or name, and size

    def __bool__(self) -> bool:
        return bool(self._named)

    @property
    def local_bytes(self) -> int:
        return sum(store.size for store in self._local.values())

    @property
    def on_disk(self) -> bool:
        return not all(store.in_ram for store in self._local.values())

    def fillers(self, sizes: Sequence[int]) -> list[int]:
        """Of the ranks that share a piece, the one that streams the most fills it."""
        by_size = sorted(range(len(sizes)), key=lambda rank: (sizes[rank], -rank))
        return list({self._keys[rank]: rank for rank in by_size}.values())

    def hold(self, sizes: Sequence[int]) -> bool:
        pairs = zip(self._keys, sizes, strict=True)
        return all(size <= self._named.get(key, ("", 0))[1] for key, size in pairs)

    def local_need(self, sizes: Sequence[int]) -> int:
        return sum(sizes[rank] for rank in self.fillers(sizes) if not self._keys[rank][0])

    def make(self, sizes: Sequence[int], in_ram: bool, folder: Path) -> None:
        """Another machine makes its own, when it first sees the name."""
        for rank in (rank for rank in self.fillers(sizes) if sizes[rank]):
            key, address = self._keys[rank], uuid.uuid4().hex
            if not key[0]:
                self._local[key] = SharedMemory(sizes[rank], in_ram, folder)
                address = self._local[key].address
            self._named[key] = (address, sizes[rank])

    def of(self, rank: int) -> tuple[str, int, bool, int]:
        """As `ResidentModel.stream` takes it."""
        key = self._keys[rank]
        beside = sum(machine == key[0] for machine, _ in self._named)
        return (*self._named[key], key in self._local and self._local[key].in_ram, beside)

    def close(self) -> None:
        self._named.clear()
        while self._local:
            self._local.popitem()[1].close()
