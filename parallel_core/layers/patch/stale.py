"""How the layers of one call trade data with the other bands: at once, or one step late."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ...comm.codecs import IDENTITY, Codec
from ...comm.group import CommBuffer, Group, Route, rounded_up
from ..branch_state import Branches, BranchState, Signature, StepInfo

_BUCKETS_PER_ROUTE = 8


@dataclass(eq=False)
class _Bucket:
    """The messages of consecutive layers, which travel as one transfer."""

    comm_buffer: CommBuffer
    last_message: int
    # The later half of the buckets leaves when the next call begins. So each transfer has about
    # half a call to finish in, and a call, like a CUDA graph, finishes all that it starts.
    deferred: bool


class History(BranchState):
    """What the layers last sent and received for one branch."""

    def __init__(self, signature: Signature) -> None:
        super().__init__(signature)
        self.messages: list[tuple[CommBuffer, _Bucket]] = []  # in the order of the layers
        self.buckets: list[_Bucket] = []
        self.current = False  # whether it holds the branch's previous call

    def lay_out(self, first_messages: dict[int, CommBuffer], group: Group) -> None:
        """Move a first call's messages into buckets, freeing each as it goes."""
        placed = {}
        for route in Route:
            sizes = {
                index: rounded_up(message.slot_bytes)
                for index, message in first_messages.items()
                if message.route is route
            }
            runs = _runs_of_equal_bytes(sizes)
            for position, run in enumerate(runs):
                device = first_messages[run[0]].sent.device
                comm_buffer = group.comm_buffer(route, sum(sizes[index] for index in run), device)
                bucket = _Bucket(comm_buffer, run[-1], deferred=position >= len(runs) // 2)
                self.buckets.append(bucket)
                offset = 0
                for index in run:
                    message = first_messages.pop(index)
                    kept = comm_buffer.view(message.sent.shape[1:], message.sent.dtype, offset)
                    _keep(message, kept)
                    placed[index] = (kept, bucket)
                    offset += sizes[index]
        self.messages = [placed[index] for index in sorted(placed)]
        self.buckets.sort(key=lambda bucket: bucket.last_message)


def _runs_of_equal_bytes(sizes: dict[int, int]) -> list[list[int]]:
    runs: dict[int, list[int]] = {}
    total, done = sum(sizes.values()), 0
    for index, size in sizes.items():
        runs.setdefault(done * _BUCKETS_PER_ROUTE // total, []).append(index)
        done += size
    return list(runs.values())


def _keep(fresh: CommBuffer, kept: CommBuffer) -> None:
    kept.received.copy_(fresh.received)
    if fresh.route is Route.NEIGHBOURS:  # a deferred bucket is sent again by the next call
        kept.sent.copy_(fresh.sent)


@dataclass(frozen=True)
class StaleMode:
    """How one call runs: fresh, fresh and kept in a history, or stale from that history."""

    history: History | None = None
    stale: bool = False


class Histories:
    """Decides which calls may use stale data, and whose."""

    def __init__(self, warmup_steps: int) -> None:
        self._warmup_steps = warmup_steps
        self._branches = Branches(History)

    def stale_mode(
        self, step_info: StepInfo, signature: Signature, skipped: bool = False
    ) -> StaleMode:
        """A call that a cache has `skipped` sends nothing, so the next one is exact."""
        history, known = self._branches.find(step_info, signature)
        if history is None:
            return StaleMode()
        stale = known and history.current and step_info.step > self._warmup_steps
        history.current = step_info.step >= self._warmup_steps and not skipped
        return StaleMode(history, stale) if history.current else StaleMode()

    def is_laid_out(self, signature: Signature) -> bool:
        return any(kept.signature == signature and kept.messages for kept in self._branches.all())


class Exchange:
    """The transfers of one call. Every rank must send the same messages in the same order."""

    def __init__(
        self,
        group: Group,
        background: Group,
        stale_mode: StaleMode,
        device: torch.device,
        codec: Codec = IDENTITY,
    ) -> None:
        self.stale, self.codec = stale_mode.stale, codec
        self.rank, self.size = group.rank, group.size
        self._group, self._background, self._device = group, background, device
        self._history = stale_mode.history
        self._first_messages: dict[int, CommBuffer] = {}
        self._count = 0
        self._filled: _Bucket | None = None
        self._in_flight: dict[_Bucket, Any] = {}
        if stale_mode.stale and stale_mode.history:
            for bucket in stale_mode.history.buckets:
                if bucket.deferred:
                    self._in_flight[bucket] = background.transfer_async(bucket.comm_buffer)

    @contextmanager
    def message(
        self, route: Route, shape: Sequence[int], dtype: torch.dtype, may_lag: bool
    ) -> Iterator[CommBuffer]:
        """Fill `sent` inside the block. Read `received` after it, and before the next message.

        In a stale call a message that `may_lag` waits for no rank: `received` holds what the
        others sent in the previous call.
        """
        self._post_filled()
        history = self._history if may_lag else None
        index = self._count
        self._count += history is not None
        if history and self.stale:
            kept, bucket = history.messages[index]
            if bucket in self._in_flight:
                self._in_flight.pop(bucket).wait()
            yield kept
            if index == bucket.last_message and not bucket.deferred:
                self._filled = bucket
            return
        comm_buffer = self._group.comm_buffer(
            route, math.prod(shape) * dtype.itemsize, self._device
        )
        fresh = comm_buffer.view(shape, dtype)
        yield fresh
        self._group.transfer(comm_buffer)
        if history and history.messages:
            _keep(fresh, history.messages[index][0])
        elif history:
            self._first_messages[index] = fresh

    def swap(self, sent: torch.Tensor, sizes: Sequence[int]) -> Sequence[torch.Tensor]:
        """Give rank r the next `sizes[r]` values, and get as many from it. Always fresh."""
        self._post_filled()
        by_rank = dict(enumerate(sizes))
        return self._group.all_to_all(sent, by_rank, by_rank).wait().split(list(sizes))

    def abandon(self) -> None:
        """End a call that all ranks have left at the same layer. Its history is half written."""
        if self._history:
            self._history.current = False
        self._first_messages.clear()
        self.finish()

    def finish(self) -> None:
        self._post_filled()
        while self._in_flight:
            self._in_flight.popitem()[1].wait()
        if self._history and self._first_messages:
            self._history.lay_out(self._first_messages, self._group)

    def _post_filled(self) -> None:
        # Not when its last message is written: the transfer overwrites what that layer reads.
        if self._filled:
            self._in_flight[self._filled] = self._background.transfer_async(
                self._filled.comm_buffer
            )
            self._filled = None
