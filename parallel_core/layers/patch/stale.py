"""How the layers of one call exchange data with the other bands: at once, or one step late."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch

from ...comm.codecs import IDENTITY, Codec
from ...comm.group import CommBuffer, Group, Route, rounded_up
from ..branch_state import Branches, BranchState, Signature, StepInfo

_BUCKETS_PER_ROUTE = 8


class _InFlight(Protocol):
    def wait(self) -> object: ...


@dataclass(eq=False)
class _Bucket:
    """The messages of consecutive layers, which travel as one transfer."""

    comm_buffer: CommBuffer
    last_message: int
    # The later half of the buckets leaves when the next call begins. So each transfer has about
    # half a call to finish in, and a call, like a CUDA graph, finishes all that it starts.
    deferred: bool


class History(BranchState):
    """What one rank's layers last sent and received for one branch. A later run may reuse it.

    Attributes:
        messages: Each layer's view into its bucket, in the order of the layers.
        current: Whether the messages are those of the branch's previous call.
    """

    def __init__(self, signature: Signature) -> None:
        super().__init__(signature)
        self.messages: list[tuple[CommBuffer, _Bucket]] = []
        self.buckets: list[_Bucket] = []
        self.current = False

    def lay_out(self, first_messages: dict[int, CommBuffer], group: Group) -> None:
        """Move a first call's messages into buckets, freeing each as it goes."""
        placed = {}
        for route in Route:
            sizes = {
                index: rounded_up(message.slot_bytes)
                for index, message in first_messages.items()
                if message.route is route
            }
            groups = _groups_of_equal_bytes(sizes)
            for position, indices in enumerate(groups):
                device = first_messages[indices[0]].sent.device
                comm_buffer = group.comm_buffer(
                    route, sum(sizes[index] for index in indices), device
                )
                bucket = _Bucket(comm_buffer, indices[-1], deferred=position >= len(groups) // 2)
                self.buckets.append(bucket)
                offset = 0
                for index in indices:
                    message = first_messages.pop(index)
                    kept = comm_buffer.view(message.sent.shape[1:], message.sent.dtype, offset)
                    _copy_message(message, kept)
                    placed[index] = (kept, bucket)
                    offset += sizes[index]
        self.messages = [placed[index] for index in sorted(placed)]
        self.buckets.sort(key=lambda bucket: bucket.last_message)


def _groups_of_equal_bytes(sizes: dict[int, int]) -> list[list[int]]:
    """Group the indices of consecutive messages, so that the groups have about equal bytes."""
    groups: dict[int, list[int]] = {}
    total, done = sum(sizes.values()), 0
    for index, size in sizes.items():
        groups.setdefault(done * _BUCKETS_PER_ROUTE // total, []).append(index)
        done += size
    return list(groups.values())


def _copy_message(fresh: CommBuffer, kept: CommBuffer) -> None:
    kept.received.copy_(fresh.received)
    if fresh.route is Route.NEIGHBOURS:  # The next call sends a deferred bucket again.
        kept.sent.copy_(fresh.sent)


@dataclass(frozen=True)
class StaleMode:
    """Where one call gets the other bands' data.

    With no history the data is fresh. With one it is fresh and recorded there, or, if `stale`, read
    from there.
    """

    history: History | None = None
    stale: bool = False


class Histories:
    """Decides which calls may use stale data, and owns each branch's `History`.

    Each rank's split model has one, which lasts from run to run.
    """

    def __init__(self, warmup_steps: int) -> None:
        self._warmup_steps = warmup_steps
        self._branches = Branches(History)

    def stale_mode(
        self, step_info: StepInfo, signature: Signature, skipped: bool = False
    ) -> StaleMode:
        """Decide for one call. One that a cache has `skipped` sends nothing: the next is exact."""
        history, known = self._branches.find(step_info, signature)
        if history is None:
            return StaleMode()
        stale = known and history.current and step_info.step > self._warmup_steps
        history.current = step_info.step >= self._warmup_steps and not skipped
        return StaleMode(history, stale) if history.current else StaleMode()

    def is_laid_out(self, signature: Signature) -> bool:
        """Tell whether the buffers for calls of this signature have been allocated."""
        return any(
            history.signature == signature and history.messages for history in self._branches.all()
        )


class Exchange:
    """Carries one call's messages between the bands. Each rank makes one for each call.

    Every rank must send the same messages in the same order, and end with `finish` or `abandon`.

    Attributes:
        stale: Whether the messages that may lag come from the branch's previous call.
        codec: The form in which keys and values travel, and in which the history holds them.
    """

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
        self._in_flight: dict[_Bucket, _InFlight] = {}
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
        self._send_filled_bucket()
        history = self._history if may_lag else None
        index = self._count
        if history is not None:
            self._count += 1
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
            _copy_message(fresh, history.messages[index][0])
        elif history:
            self._first_messages[index] = fresh

    def record_zeros(self, route: Route, nbytes: int) -> None:
        """In a fresh call, give the history a message of zeros, which no rank has sent."""
        if self._history is None:
            return
        index, self._count = self._count, self._count + 1
        if self._history.messages:
            message = self._history.messages[index][0]
        else:
            message = self._group.comm_buffer(route, nbytes, self._device)
            self._first_messages[index] = message
        message.received.zero_()

    def all_to_all(self, sent: torch.Tensor, sizes: Sequence[int]) -> Sequence[torch.Tensor]:
        """Give rank r the next `sizes[r]` values, and get as many from it. This never lags."""
        self._send_filled_bucket()
        by_rank = dict(enumerate(sizes))
        return self._group.all_to_all(sent, by_rank, by_rank).wait().split(list(sizes))

    def abandon(self) -> None:
        """End a call that all ranks have left at the same layer. Its history is half written."""
        if self._history:
            self._history.current = False
        self._first_messages.clear()
        self.finish()

    def finish(self) -> None:
        """Wait for the call's transfers. After a branch's first call, allocate its history."""
        self._send_filled_bucket()
        while self._in_flight:
            self._in_flight.popitem()[1].wait()
        if self._history and self._first_messages:
            self._history.lay_out(self._first_messages, self._group)

    def _send_filled_bucket(self) -> None:
        # A bucket cannot leave as soon as its last message is written, because the transfer would
        # overwrite what that layer has yet to read. So it leaves at the next message.
        if self._filled:
            self._in_flight[self._filled] = self._background.transfer_async(
                self._filled.comm_buffer
            )
            self._filled = None
