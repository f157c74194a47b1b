"""How the layers of one call trade data with the other bands: at once, or one step late."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ..comm.group import Group, Parcel, Route, rounded_up
from .branches import Branches, Kept, Place, Signature

_BUCKETS_PER_ROUTE = 8


@dataclass(eq=False)
class _Bucket:
    """The messages of consecutive layers, which travel as one transfer."""

    parcel: Parcel
    last_message: int
    # The later half of the buckets leaves when the next call begins. So each transfer has about
    # half a call to finish in, and a call, like a CUDA graph, finishes all that it starts.
    deferred: bool


class History(Kept):
    """What the layers last sent and received for one branch."""

    def __init__(self, signature: Signature) -> None:
        super().__init__(signature)
        self.messages: list[tuple[Parcel, _Bucket]] = []  # in the order of the layers
        self.buckets: list[_Bucket] = []
        self.current = False  # whether it holds the branch's previous call

    def lay_out(self, first_messages: dict[int, Parcel], group: Group) -> None:
        """Move a first call's messages into buckets, freeing each as it goes."""
        placed = {}
        for route in Route:
            sizes = {
                index: rounded_up(message.lane_bytes)
                for index, message in first_messages.items()
                if message.route is route
            }
            runs = _runs_of_equal_bytes(sizes)
            for position, run in enumerate(runs):
                device = first_messages[run[0]].sent.device
                parcel = group.parcel(route, sum(sizes[index] for index in run), device)
                bucket = _Bucket(parcel, run[-1], deferred=position >= len(runs) // 2)
                self.buckets.append(bucket)
                offset = 0
                for index in run:
                    message = first_messages.pop(index)
                    kept = parcel.view(message.sent.shape[1:], message.sent.dtype, offset)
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


def _keep(fresh: Parcel, kept: Parcel) -> None:
    kept.received.copy_(fresh.received)
    if fresh.route is Route.NEIGHBOURS:  # a deferred bucket is sent again by the next call
        kept.sent.copy_(fresh.sent)


@dataclass(frozen=True)
class Turn:
    """How one call runs: fresh, fresh and kept in a history, or stale from that history."""

    history: History | None = None
    stale: bool = False


class Histories:
    """Decides which calls may use stale data, and whose."""

    def __init__(self, warmup_steps: int) -> None:
        self._warmup_steps = warmup_steps
        self._branches = Branches(History)

    def turn(self, place: Place, signature: Signature, skipped: bool = False) -> Turn:
        """A call that a cache has `skipped` sends nothing, so the next one is exact."""
        history, known = self._branches.find(place, signature)
        if history is None:
            return Turn()
        stale = known and history.current and place.step > self._warmup_steps
        history.current = place.step >= self._warmup_steps and not skipped
        return Turn(history, stale) if history.current else Turn()

    def is_laid_out(self, signature: Signature) -> bool:
        return any(kept.signature == signature and kept.messages for kept in self._branches.all())


class Exchange:
    """The transfers of one call. Every rank must send the same messages in the same order."""

    def __init__(
        self,
        group: Group,
        background: Group,
        turn: Turn,
        device: torch.device,
        eight_bit: bool = False,
    ) -> None:
        self.stale, self.eight_bit = turn.stale, eight_bit
        self.rank, self.size = group.rank, group.size
        self._group, self._background, self._device = group, background, device
        self._history = turn.history
        self._first_messages: dict[int, Parcel] = {}
        self._count = 0
        self._filled: _Bucket | None = None
        self._in_flight: dict[_Bucket, Any] = {}
        if turn.stale and turn.history:
            for bucket in turn.history.buckets:
                if bucket.deferred:
                    self._in_flight[bucket] = background.post(bucket.parcel)

    @contextmanager
    def message(
        self, route: Route, shape: Sequence[int], dtype: torch.dtype, may_lag: bool
    ) -> Iterator[Parcel]:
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
        parcel = self._group.parcel(route, math.prod(shape) * dtype.itemsize, self._device)
        fresh = parcel.view(shape, dtype)
        yield fresh
        self._group.deliver(parcel)
        if history and history.messages:
            _keep(fresh, history.messages[index][0])
        elif history:
            self._first_messages[index] = fresh

    def swap(self, sent: torch.Tensor, sizes: Sequence[int]) -> Sequence[torch.Tensor]:
        """Give rank r the next `sizes[r]` values, and get as many from it. Always fresh."""
        self._post_filled()
        by_rank = dict(enumerate(sizes))
        return self._group.trade(sent, by_rank, by_rank).wait().split(list(sizes))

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
            self._in_flight[self._filled] = self._background.post(self._filled.parcel)
            self._filled = None
