"""Offload: blocks stream from host memory through two buffers on the device. Exact.

While a block computes in one buffer, the next is copied into the other. Nothing is copied back.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from ..hardware.copies import Copies, Event, Pins
from ..lasting_warnings import warn_while
from ..overrides import Overrides
from .packing import Packing, WeightRef, bind

_WRAPPED = "_distri_wrapped"


@dataclass(eq=False)
class Streamed:
    """A block that streams, with its weights in host memory. The owner of the weights makes it."""

    module: nn.Module
    packing: Packing
    host_buffer: Tensor  # These are flat bytes, laid out as `packing` says.
    host_weights: dict[WeightRef, Tensor] = field(init=False)  # These are views of that buffer.

    def __post_init__(self) -> None:
        self.host_weights = self.packing.views(self.host_buffer)


@dataclass(eq=False)
class _DeviceBuffer:
    """Device memory for one block's weights, with a view of it for each block that may come."""

    memory: Tensor
    views: dict[Streamed, dict[WeightRef, Tensor]]
    free: Event  # This is done when the last block that used the buffer has computed.
    filled: Event = None  # This is done when the weights of `block` have arrived.
    block: Streamed | None = None
    users: int = 0  # So many micro-batches are within that block.


class Streamer:
    """Streams offloaded blocks through two device buffers, prefetching the next while one runs.

    Between forwards a block's parameters point at host memory, so other code gets either correct
    values or a device error, and never another block's weights. The owner of one rank's weights
    keeps it until other blocks are to stream.
    """

    def __init__(self, blocks: Sequence[Streamed], device: torch.device, copies: Copies) -> None:
        self._modules = [block.module for block in blocks]
        self._check_innermost()
        self.copied_bytes = 0
        self._copies, self._overrides = copies, Overrides()
        self._blocks, self._device = blocks, device
        self._buffers = [self._new_buffer() for _ in blocks[:2]]
        # This order is a guess that each call corrects. The next call's first block comes last.
        self._next = dict(zip(blocks, [*blocks[1:], blocks[0]], strict=True))
        self._previous: Streamed | None = None
        self._wrap()

    @property
    def buffer_bytes(self) -> int:
        return sum(len(buffer.memory) for buffer in self._buffers)

    def refresh(self) -> None:
        """Fetch anew what was prefetched. Call this between calls if weights may have changed."""
        for buffer in self._buffers:
            buffer.block = None
        self._prefetch()

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Passes within this are not counted, and do not change the order of the prefetches."""
        order, previous, copied = dict(self._next), self._previous, self.copied_bytes
        try:
            yield
        finally:
            self._next, self._previous = order, previous
            self.refresh()
            self.copied_bytes = copied

    @contextmanager
    def unwrapped(self) -> Iterator[None]:
        """Within this the blocks' own forwards can be replaced. Streaming then wraps those."""
        self._check_innermost()
        self._overrides.undo()
        try:
            yield
        finally:
            self._wrap()

    def close(self) -> None:
        self._check_innermost()
        self._copies.drain()  # A prefetch may still be writing to a buffer.
        self._overrides.undo()

    def _wrap(self) -> None:
        for block in self._blocks:
            streamed = partial(self._run, block, block.module.forward)
            self._overrides.set(block.module, "forward", streamed)

    def _check_innermost(self) -> None:
        if any(_WRAPPED in vars(module) for module in self._modules):
            raise RuntimeError(
                "Streaming must start before a plan's techniques wrap the blocks, and end after "
                "they are removed. Close the engine first."
            )

    def _run(
        self, block: Streamed, forward: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        # Micro-batches overlap in a block. The first binds its weights, and the last frees them.
        buffer = self._fetch(block)
        buffer.users += 1
        if buffer.users == 1:
            if self._previous:
                self._next[self._previous] = block
            self._previous = block
            self._prefetch()
            self._copies.wait(buffer.filled)
            bind(buffer.views[block])
        try:
            return forward(*args, **kwargs)
        finally:
            buffer.users -= 1
            if not buffer.users:
                buffer.free = self._copies.mark()
                bind(block.host_weights)
                self._prefetch()  # If another micro-batch is in the next block, this was put off.

    def _prefetch(self) -> None:
        if self._previous and not all(buffer.users for buffer in self._buffers):
            self._fetch(self._next[self._previous])

    def _fetch(self, block: Streamed) -> _DeviceBuffer:
        buffer = next((buffer for buffer in self._buffers if buffer.block is block), None)
        if buffer is None:
            # Micro-batches wait for each other at self-attention, so they are seldom in 3 blocks.
            if all(buffer.users for buffer in self._buffers):
                self._buffers.append(self._new_buffer())
            buffer = next(buffer for buffer in self._buffers if not buffer.users)
            target = buffer.memory[: len(block.host_buffer)]
            buffer.block = block
            buffer.filled = self._copies.copy(target, block.host_buffer, buffer.free)
            self.copied_bytes += len(target)
        return buffer

    def _new_buffer(self) -> _DeviceBuffer:
        size = max(block.packing.nbytes for block in self._blocks)
        memory = torch.empty(size, dtype=torch.uint8, device=self._device)
        views = {block: block.packing.views(memory) for block in self._blocks}
        return _DeviceBuffer(memory, views, self._copies.mark())


def mark_as_wrapped(modules: Iterable[object], overrides: Overrides) -> None:
    """Until `overrides` is undone, no `Streamer` can start or stop streaming these modules."""
    for module in modules:
        overrides.set(module, _WRAPPED, True)


def pin_blocks(pins: Pins, blocks: Iterable[Streamed], most_bytes: float = math.inf) -> bool:
    """Return whether all of them could be pinned."""
    return all(pins.add(block.host_buffer, most_bytes) for block in blocks)


def warn_of_unpinned(streamer: Streamer) -> None:
    warn_while(
        streamer,
        "The system pins no more memory, so some of the model streams slowly from RAM to the "
        "card. Free some RAM, or use a smaller model file",
    )
