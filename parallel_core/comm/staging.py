"""gloo between GPUs: what a rank sends and receives goes through pinned host memory.

The copies out and back are ordinary GPU work, so a CUDA graph can hold them. Only the collective
itself lies between two graphs, and it touches nothing on the device.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from .graph_breaks import GraphBreaks, WorkBetweenGraphs, wait_for
from .group import CommBuffer, Group, Route, Stopwatch, Traffic, Work

# This starts a collective on the buffers to receive and to send, both flat and on the host.
Start = Callable[[Tensor, Tensor], Work | None]


class Staging(GraphBreaks):
    """The pinned buffers of one rank's groups, which are reused because pinning is slow.

    It lives as long as the rank's mesh, and its buffers are freed when an engine closes.
    """

    def __init__(self) -> None:
        super().__init__()
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def group(
        self, process_group: "dist.ProcessGroup", traffic: Traffic, waits: Stopwatch | None
    ) -> Group:
        return _StagedGroup(process_group, traffic, waits, self)

    def take(self, pieces: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return a buffer, and a flat view of it that holds `pieces` end to end."""
        nbytes, pinned = sum(piece.nbytes for piece in pieces), pieces[0].is_cuda
        size = 1 << max(nbytes - 1, 255).bit_length()
        free = self._free[size]
        buffer = free.pop() if free else torch.empty(size, dtype=torch.uint8, pin_memory=pinned)
        return buffer, buffer[:nbytes].view(pieces[0].dtype)

    def give_back(self, *buffers: Tensor) -> None:
        """Free buffers for reuse. The next collective waits for any copy out of them."""
        for buffer in buffers:
            self._free[len(buffer)].append(buffer)

    def clear(self) -> None:
        self._free.clear()


class _Transfer:
    """One staged collective: a copy to the host, the collective, and in `wait` a copy back."""

    def __init__(
        self,
        staging: Staging,
        start: Start,
        received: Sequence[Tensor],
        sent: Sequence[Tensor],
        background: bool,
    ) -> None:
        self._staging, self._received = staging, received
        (first, self._incoming), (second, outgoing) = staging.take(received), staging.take(sent)
        self._buffers = (first, second)
        for piece, on_host in _pairs(sent, outgoing):
            on_host.copy_(piece, non_blocking=True)
        # A graph keeps this action. It holds no device tensor, so that memory can be reused.
        begin = partial(_begin, start, self._incoming, outgoing, sent[0].is_cuda)
        self._work = WorkBetweenGraphs(staging, begin) if background else None
        if not background:
            staging.between_graphs(partial(_at_once, begin))
            self.wait()

    def wait(self) -> None:
        if self._work:
            self._work.wait()
        for piece, on_host in _pairs(self._received, self._incoming):
            piece.copy_(on_host, non_blocking=True)
        self._staging.give_back(*self._buffers)


def _pairs(pieces: Sequence[Tensor], flat: Tensor) -> list[tuple[Tensor, Tensor]]:
    parts = flat.split([piece.numel() for piece in pieces])
    return [(piece, part.view(piece.shape)) for piece, part in zip(pieces, parts, strict=True)]


def _begin(start: Start, incoming: Tensor, outgoing: Tensor, on_gpu: bool) -> Work | None:
    if on_gpu:
        # Wait by an event, which a warm-up does not take for a wait of the model's own.
        torch.cuda.current_stream().record_event().synchronize()
    return start(incoming, outgoing)


def _at_once(begin: Callable[[], Work | None]) -> None:
    wait_for(begin())


class _StagedGroup(Group):
    """Stages only what really travels. A rank's own part stays on its GPU."""

    def __init__(
        self,
        process_group: "dist.ProcessGroup",
        traffic: Traffic,
        waits: Stopwatch | None,
        staging: Staging,
    ) -> None:
        super().__init__(process_group, traffic, waits)
        self._staging = staging

    def _sum(self, part: Tensor) -> None:
        def start(received: Tensor, sent: Tensor) -> None:
            Group._sum(self, received.copy_(sent))

        _Transfer(self._staging, start, [part], [part], background=False)

    def _start_sum(self, part: Tensor) -> Work:
        def start(received: Tensor, sent: Tensor) -> Work:
            return Group._start_sum(self, received.copy_(sent))

        return _Transfer(self._staging, start, [part], [part], background=True)

    def _all_to_all(
        self, received: Tensor, sent: Tensor, incoming: list[int], outgoing: list[int]
    ) -> Work:
        own_target, targets = self._own_and_others(received, incoming)
        own_source, sources = self._own_and_others(sent, outgoing)
        own_target.copy_(own_source)
        start = partial(
            super()._all_to_all,
            incoming=self._less_own(incoming),
            outgoing=self._less_own(outgoing),
        )
        return _Transfer(self._staging, start, targets, sources, background=True)

    def _transfer(self, comm_buffer: CommBuffer, background: bool) -> Work:
        slot_size = comm_buffer.sent[0].numel()
        if comm_buffer.route is Route.ALL:
            _, targets = self._own_and_others(comm_buffer.received, [1] * self.size)
            sources, counts = [comm_buffer.sent], self._less_own([slot_size] * self.size)
        else:
            slots = self._neighbour_slots()
            targets, sources = [comm_buffer.received[slots]], [comm_buffer.sent[slots]]
            counts = [slot_size if abs(peer - self.rank) == 1 else 0 for peer in range(self.size)]
        repeats = self.size - 1 if comm_buffer.route is Route.ALL else 1

        def start(received: Tensor, sent: Tensor) -> Work:
            for_all = sent.expand(repeats, -1).contiguous().view(-1)
            return Group._all_to_all(self, received, for_all, counts, counts)

        return _Transfer(self._staging, start, targets, sources, background)

    def _own_and_others(self, whole: Tensor, lengths: list[int]) -> tuple[Tensor, list[Tensor]]:
        before, after = sum(lengths[: self.rank]), sum(lengths[self.rank + 1 :])
        first, own, last = whole.split([before, lengths[self.rank], after])
        return own, [first, last]

    def _less_own(self, lengths: list[int]) -> list[int]:
        return [0 if peer == self.rank else length for peer, length in enumerate(lengths)]
