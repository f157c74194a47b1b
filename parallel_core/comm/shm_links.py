"""Moves bytes between the ranks of one group on one machine, through their shared buffers.

A message goes in chunks: from the sender's device into a slot of its buffer, and from there to each
reader's device. On a GPU both copies run on streams of their own, beside the computation.

There is no thread. Whenever a rank starts a transfer or waits for one, it moves all that is under
way, in any of its groups, so transfers may be waited for in any order. The CPU runs ahead of the
GPU, so it reaches the next wait, and feeds the copy streams, while the GPU still computes.
"""

import json
import os
import sys
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from ..hardware.copies import Copies, Event, Pins, copies_for
from ..hardware.shared_memory import SharedRam, attach
from ..lasting_warnings import warn_while
from .shm_buffer import CHUNK_BYTES, SLOTS, SendBuffer, buffer_bytes

# A rank spins for so long after the last sign of life, since a sleep can last a millisecond.
# Before Python 3.11 it lasts 16 ms on Windows.
_SPIN_SECONDS = 0.05 if sys.platform == "win32" and sys.version_info < (3, 11) else 0.002
_SLEEP_SECONDS = 0.0001
_CHECK_SECONDS = 0.25  # A waiting rank checks so often whether the others are alive.

_let_others_run = getattr(os, "sched_yield", partial(time.sleep, 0))
_under_way: set["Links"] = set()  # These groups of the process have something left to move.


class _Streams(NamedTuple):
    """There is a stream for each direction, as PCIe carries both at once."""

    outward: Copies
    inward: Copies


class Transfer:
    """One collective's bytes. Both of its ends must be left alone until `wait` has returned."""

    def __init__(self, links: "Links", streams: _Streams) -> None:
        self.streams = streams
        # No copy may begin before this event, as the computation still fills or uses the tensors.
        self.started = streams.outward.mark()
        self.last_arrival: Event = None  # This is the end of the last copy into the device.
        self.chunks_left = 0
        self.is_awaited = False
        self._links = links

    def wait(self) -> bool:
        """On a GPU the last copies may still be running, and the computation waits for them."""
        self._links.finish(self)
        if self.last_arrival is not None:
            self.streams.inward.wait(self.last_arrival)
        return True


@dataclass
class _Chunk:
    """A piece of a message that fits one slot."""

    transfer: Transfer
    data: Tensor  # These are flat bytes on this rank's device.
    peers: Sequence[int]  # These are the chunk's readers, or else its one sender.
    slot: int = -1
    copied: Event = None  # This is the end of its copy into or out of the slot.


class Links:
    """One rank's ends of the links within one group. It lives as long as the group does."""

    def __init__(self, store: dist.Store, rank: int, size: int, seconds: float, name: str) -> None:
        """A wait that sees no progress for `seconds` raises. `name` is this rank's, for errors."""
        self._rank, self._seconds = rank, seconds
        self._streams: dict[torch.device, _Streams] = {}
        self._pins = Pins()
        self._unsent: deque[_Chunk] = deque()
        self._leaving: deque[_Chunk] = deque()  # These are being copied into a slot.
        # Each sender has a queue of the chunks that it has yet to publish.
        self._expected: list[deque[_Chunk]] = [deque() for _ in range(size)]
        self._arriving: deque[_Chunk] = deque()  # These are being copied out of a slot.
        # These count the chunks that have gone to each peer, and that have come from it.
        self._published, self._found = [0] * size, [0] * size
        # Each slot has the readers of its last chunk, or None while it is being filled.
        self._readers: list[Sequence[int] | None] = [()] * SLOTS
        nbytes = buffer_bytes(size)
        with closing(SharedRam(nbytes)) as own:
            store.set(f"buffer/{rank}", json.dumps([own.address, os.getpid(), name]))
            peers = [json.loads(store.get(f"buffer/{peer}")) for peer in range(size)]
            self._buffers = [SendBuffer(attach(peer[0], nbytes), size) for peer in peers]
            self._processes = [psutil.Process(peer[1]) for peer in peers]
            self._names = [peer[2] for peer in peers]
            # Once all have attached, the mappings alone keep the memory, and none can be added.
            self.barrier().wait()

    def start(
        self, sent: Sequence[tuple[Tensor, Sequence[int]]], received: Mapping[int, Tensor]
    ) -> Transfer:
        """`sent` has messages with their readers, and `received` one message from each sender.

        All are flat bytes on one device. Every rank must start its transfers in the same order.
        """
        messages = [*(data for data, _ in sent), *received.values()]
        device = messages[0].device if messages else torch.device("cpu")
        transfer = Transfer(self, self._streams_for(device))
        # The readers take turns, so that each has a chunk to copy while the others' are written.
        rows = [_chunks(transfer, data, readers) for data, readers in sent if readers]
        for index in range(max(map(len, rows), default=0)):
            self._unsent.extend(row[index] for row in rows if index < len(row))
        for sender, data in received.items():
            self._expected[sender].extend(_chunks(transfer, data, (sender,)))
        _under_way.add(self)
        with torch.inference_mode():  # In this mode any tensor may be written to.
            self._advance_all()
        return transfer

    def barrier(self) -> Transfer:
        others = [peer for peer in range(len(self._buffers)) if peer != self._rank]
        signs = torch.zeros(len(self._buffers), 1, dtype=torch.uint8, device="cpu")
        return self.start([(signs[self._rank], others)], {peer: signs[peer] for peer in others})

    @torch.inference_mode()
    def finish(self, transfer: Transfer) -> None:
        moved_at = checked_at = time.perf_counter()  # Windows' `monotonic` is too coarse.
        transfer.is_awaited = True
        while transfer.chunks_left or self._holds_up_a_sender():
            has_moved = self._advance_all()
            now = time.perf_counter()
            if has_moved:
                moved_at = checked_at = now
            elif now - checked_at > _CHECK_SECONDS:
                checked_at = now
                self._check_peers(now - moved_at)
            elif self._leaving or self._arriving or now - moved_at < _SPIN_SECONDS:
                _let_others_run()  # CUDA, too, spins while it waits for the GPU.
            else:
                time.sleep(_SLEEP_SECONDS)

    def close(self) -> None:
        _under_way.discard(self)
        for streams in self._streams.values():
            for copies in streams:
                copies.drain()
        self._pins.clear()
        self._buffers = []

    def _streams_for(self, device: torch.device) -> _Streams:
        if device not in self._streams:
            self._streams[device] = _Streams(copies_for(device), copies_for(device))
            if device.type == "cuda" and not all(self._pins.add(b.data) for b in self._buffers):
                warn_while(
                    self,
                    "The system pins no more memory, so the cards wait for each transfer between "
                    "them, which is slower. Free some RAM, and then stop the workers",
                )
        return self._streams[device]

    def _holds_up_a_sender(self) -> bool:
        """Whether this rank, if it came back for no other transfer, could leave a sender no slot.

        It releases a slot only once its copy has ended, which may be after the wait. The sender
        may need a slot for a third rank, so all its readers together must leave it one.
        """
        readers = len(self._buffers) - 1
        if readers < 2:
            return False
        held = Counter(chunk.peers[0] for chunk in self._arriving if chunk.transfer.is_awaited)
        return max(held.values(), default=0) * readers >= SLOTS

    @staticmethod
    def _advance_all() -> bool:
        moved = [links._advance() for links in list(_under_way)]
        return any(moved)

    def _advance(self) -> bool:
        """Do all that needs no waiting. Return whether there was anything to do."""
        has_moved = self._send() | self._receive()
        if not (self._unsent or self._leaving or self._arriving or any(self._expected)):
            _under_way.discard(self)
        return has_moved

    def _send(self) -> bool:
        has_moved = self._publish()
        while self._unsent and (slot := self._free_slot()) is not None:
            chunk, has_moved = self._unsent.popleft(), True
            chunk.slot, self._readers[slot] = slot, None
            target = self._buffers[self._rank].slots[slot][: len(chunk.data)]
            transfer = chunk.transfer
            chunk.copied = transfer.streams.outward.copy(target, chunk.data, transfer.started)
            self._leaving.append(chunk)
            self._publish()
        return has_moved

    def _publish(self) -> bool:
        has_moved = False
        while self._leaving:
            chunk = self._leaving[0]
            if not chunk.transfer.streams.outward.is_done(chunk.copied):
                break
            for reader in chunk.peers:
                self._published[reader] += 1
            numbers = {reader: self._published[reader] for reader in chunk.peers}
            self._buffers[self._rank].publish(chunk.slot, len(chunk.data), numbers)
            self._readers[chunk.slot] = self._leaving.popleft().peers
            chunk.transfer.chunks_left -= 1
            has_moved = True
        return has_moved

    def _free_slot(self) -> int | None:
        """Take the first free slot, so that small messages stay in the CPU's cache."""
        own = self._buffers[self._rank]
        for slot, readers in enumerate(self._readers):
            if readers is not None and own.is_read(slot, readers):
                return slot
        return None

    def _receive(self) -> bool:
        has_moved = self._release()
        for sender, expected in enumerate(self._expected):
            buffer = self._buffers[sender]
            while expected and (found := buffer.find(self._rank, self._found[sender] + 1)):
                chunk, has_moved = expected.popleft(), True
                chunk.slot, length = found
                if length != len(chunk.data):
                    raise RuntimeError(
                        f"{self._names[sender]} sent {length} bytes where {len(chunk.data)} were "
                        "due. The ranks are not making the same calls."
                    )
                transfer, source = chunk.transfer, buffer.slots[chunk.slot][:length]
                chunk.copied = transfer.streams.inward.copy(chunk.data, source, transfer.started)
                transfer.last_arrival = chunk.copied
                transfer.chunks_left -= 1
                self._found[sender] += 1
                self._arriving.append(chunk)
                self._release()
        return has_moved

    def _release(self) -> bool:
        has_moved = False
        while self._arriving:
            chunk = self._arriving[0]
            if not chunk.transfer.streams.inward.is_done(chunk.copied):
                break
            self._buffers[self._arriving.popleft().peers[0]].release(self._rank, chunk.slot)
            has_moved = True
        return has_moved

    def _check_peers(self, quiet_seconds: float) -> None:
        own = self._buffers[self._rank]
        awaited = [
            peer
            for peer, expected in enumerate(self._expected)
            if expected or (self._unsent and own.is_unread_by(peer))
        ]
        dead = [peer for peer in awaited if _has_ended(self._processes[peer])]
        if dead and self._advance():
            return  # A rank may publish its last chunk and leave at once.
        if dead:
            raise RuntimeError(f"{self._names[dead[0]]} ended in the middle of a collective.")
        if quiet_seconds > self._seconds:
            names = " and ".join(self._names[peer] for peer in awaited) or "This rank's GPU"
            raise RuntimeError(f"{names} did not join a collective in {self._seconds:.0f} s.")


def _chunks(transfer: Transfer, data: Tensor, peers: Sequence[int]) -> list[_Chunk]:
    if not data.numel():
        return []
    pieces = data.split(CHUNK_BYTES) if data.numel() > CHUNK_BYTES else [data]
    transfer.chunks_left += len(pieces)
    return [_Chunk(transfer, piece, peers) for piece in pieces]


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
