"""Offload: blocks stream from host memory through two slots on the device. Exact.

While a block computes in one slot, the next is copied into the other. Nothing is ever copied back.
"""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..hardware.copies import Copies, Pins
from ..overrides import Overrides
from .packing import Packing, WeightRef, bind

_WRAPPED = "_distri_wrapped"

log = logging.getLogger("distri")


@dataclass(eq=False)
class Streamed:
    """A block, and its weights in host memory."""

    module: nn.Module
    packing: Packing
    home: Tensor
    at_home: dict[WeightRef, Tensor] = field(init=False)

    def __post_init__(self) -> None:
        self.at_home = self.packing.views(self.home)


@dataclass(eq=False)
class _DeviceSlot:
    memory: Tensor
    views: dict[Streamed, dict[WeightRef, Tensor]]
    free: Any  # the event that its last user is done
    filled: Any = None
    block: Streamed | None = None


class Streamer:
    """Outside its forward a block holds its host weights, so a stray use is loud or right."""

    def __init__(self, blocks: Sequence[Streamed], device: torch.device, copies: Copies) -> None:
        self._modules = [block.module for block in blocks]
        self._check_innermost()
        self.copied_bytes = 0
        self._copies, self._overrides = copies, Overrides()
        self._slots: list[_DeviceSlot] = []
        size = max(block.packing.nbytes for block in blocks)
        for _ in blocks[:2]:
            memory = torch.empty(size, dtype=torch.uint8, device=device)
            views = {block: block.packing.views(memory) for block in blocks}
            self._slots.append(_DeviceSlot(memory, views, copies.mark()))
        self.slot_bytes = size * len(self._slots)
        # A first guess, which each call corrects. After the last block comes the next call's first.
        self._next = dict(zip(blocks, [*blocks[1:], blocks[0]], strict=True))
        self._previous: Streamed | None = None
        for block in blocks:
            streamed = partial(self._run, block, block.module.forward)
            self._overrides.set(block.module, "forward", streamed)

    def refresh(self) -> None:
        """Between calls, if the weights at home may have changed."""
        for slot in self._slots:
            slot.block = None
        if self._previous:
            self._fetch(self._next[self._previous], busy=None)

    def close(self) -> None:
        self._check_innermost()
        self._copies.drain()  # a prefetch may still be writing to a slot
        self._overrides.undo()

    def _check_innermost(self) -> None:
        if any(_WRAPPED in vars(module) for module in self._modules):
            raise RuntimeError(
                "Streaming must start before a plan's techniques wrap the blocks, and end after "
                "they are removed. Close the engine first."
            )

    def _run(self, block: Streamed, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._previous:
            self._next[self._previous] = block
        self._previous = block
        slot = self._fetch(block, busy=None)
        self._fetch(self._next[block], busy=slot)
        self._copies.wait(slot.filled)
        bind(slot.views[block])
        try:
            return forward(*args, **kwargs)
        finally:
            slot.free = self._copies.mark()
            bind(block.at_home)

    def _fetch(self, block: Streamed, busy: _DeviceSlot | None) -> _DeviceSlot:
        slot = next((slot for slot in self._slots if slot.block is block), None)
        if slot is None:
            slot = next(slot for slot in self._slots if slot is not busy)
            target = slot.memory[: len(block.home)]
            slot.block, slot.filled = block, self._copies.copy(target, block.home, slot.free)
            self.copied_bytes += len(target)
        return slot


def mark_as_wrapped(modules: Iterable[object], overrides: Overrides) -> None:
    """Until `overrides` is undone, no `Streamer` can start or stop streaming these modules."""
    for module in modules:
        overrides.set(module, _WRAPPED, True)


def pin_blocks(pins: Pins, blocks: Iterable[Streamed], most_bytes: float = math.inf) -> None:
    if not all(pins.add(block.home, most_bytes) for block in blocks):
        log.warning("the system pins no more memory, so some blocks will stream slowly")
