"""Collectives that the CPU drives, which no CUDA graph can hold.

A call then replays as several graphs, and each collective starts and ends between two of them.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from .group import CommBuffer, Group, Stopwatch, Traffic, Work

Action = Callable[[], object]


class GraphBreaks:
    """Makes groups that run each collective between two graphs. One rank's mesh has one.

    These groups hand tensors on the device to their backend. Those of `Staging` copy to RAM first.
    """

    def __init__(self) -> None:
        # This runs an action that no graph can hold. The engine that is running replaces it.
        self.between_graphs: Callable[[Action], object] = lambda action: action()

    def group(
        self, process_group: "dist.ProcessGroup", traffic: Traffic, waits: Stopwatch | None
    ) -> Group:
        return _GroupBetweenGraphs(process_group, traffic, waits, self)

    def clear(self) -> None:
        """Free what is kept from one collective to the next."""


class WorkBetweenGraphs:
    """A collective that starts at one break and ends at a later one, in each replay anew."""

    def __init__(self, breaks: GraphBreaks, start: Callable[[], Work | None]) -> None:
        self._breaks = breaks
        works: list[Work | None] = []
        # A graph keeps these actions, so they must hold nothing but `start`.
        self._finish = lambda: wait_for(works.pop())
        breaks.between_graphs(lambda: works.append(start()))

    def wait(self) -> None:
        self._breaks.between_graphs(self._finish)


def wait_for(work: Work | None) -> None:
    """None stands for a collective that has ended already."""
    if work is not None:
        work.wait()


class _GroupBetweenGraphs(Group):
    """One rank's group, whose collectives run between graphs. It lives as long as its mesh."""

    def __init__(
        self,
        process_group: "dist.ProcessGroup",
        traffic: Traffic,
        waits: Stopwatch | None,
        breaks: GraphBreaks,
    ) -> None:
        super().__init__(process_group, traffic, waits)
        self._breaks = breaks

    def _sum(self, part: Tensor) -> None:
        self._breaks.between_graphs(partial(super()._sum, _alias(part)))

    def _start_sum(self, part: Tensor) -> Work:
        return WorkBetweenGraphs(self._breaks, partial(super()._start_sum, _alias(part)))

    def _all_to_all(
        self, received: Tensor, sent: Tensor, incoming: list[int], outgoing: list[int]
    ) -> Work:
        start = partial(super()._all_to_all, _alias(received), _alias(sent), incoming, outgoing)
        return WorkBetweenGraphs(self._breaks, start)

    def _transfer(self, comm_buffer: CommBuffer, background: bool) -> Work | None:
        aliases = CommBuffer(
            comm_buffer.route, _alias(comm_buffer.sent), _alias(comm_buffer.received)
        )
        start = partial(super()._transfer, aliases, background)
        if background:
            return WorkBetweenGraphs(self._breaks, start)
        self._breaks.between_graphs(start)
        return None


def _alias(tensor: Tensor) -> Tensor:
    """Return a view of the tensor's memory that does not keep that memory allocated.

    An action that held the tensor itself would keep each layer's messages from the next layer, for
    as long as the graph lives. The memory stays valid, since it belongs to the graph's pool.
    """
    storage = tensor.untyped_storage()
    borrow = torch._C._construct_storage_from_data_pointer
    unowned = borrow(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(unowned, tensor.storage_offset(), tensor.shape, tensor.stride())
