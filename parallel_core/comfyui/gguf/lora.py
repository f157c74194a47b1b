"""Applies LoRAs to a GGUF weight each time that its layer has dequantised it.

Merging them would take a dequantised copy of the weight, or a second rounding to a few bits.
ComfyUI's layers pass a copy of their weight through each entry of their `weight_function`, and
`LorasAtUse` is such an entry.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import comfy.lora
import torch
from comfy.weight_adapter import LoRAAdapter, WeightAdapterBase
from torch import Tensor

from ... import nested
from ..lora import LoraPatch


class _LowRank(NamedTuple):
    """A plain LoRA on a matrix, or with an `offset` on one of a fused matrix's segments."""

    up: Tensor
    down: Tensor
    scale: float
    offset: tuple[int, int, int] | None


class LorasAtUse:
    """One weight's LoRA patches, with their tensors on the device of that weight.

    Attributes:
        nbytes: The size of those tensors.
    """

    def __init__(
        self,
        key: str,
        row: Sequence[LoraPatch],
        weight: Tensor,
        device: torch.device,
        watching: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """ComfyUI's adapters run within `watching`, since they only log what goes wrong."""
        self._key, self._shape, self._watching = key, weight.shape, watching
        # A hook that takes another model as a LoRA subtracts the weight as it is in the file.
        self._originals = {key: [(weight,)]}
        self._row = list(row)
        self.nbytes = 0
        self._place(device)

    def __call__(self, weight: Tensor) -> Tensor:
        if self._low_ranks is None:
            return self._by_adapters(weight)
        # An adapter would write the whole difference in fp32, and scale, cast and add it, which
        # moves several times the bytes that dequantising does. This adds within the product.
        for up, down, scale, offset in self._low_ranks:
            segment = weight.narrow(*offset) if offset else weight
            segment.addmm_(up.to(weight), down.to(weight), alpha=scale)
        return weight

    def check(self, dtype: torch.dtype, device: torch.device) -> None:
        """Have the adapters run once, so that one that does not fit fails before a call."""
        if self._low_ranks is None:
            self(torch.zeros(self._shape, dtype=dtype, device=device))

    def move_to(self, device: torch.device) -> int:
        """Follow the weight, and return the bytes that moved. ComfyUI's patcher calls this."""
        if device == self._device:
            return 0
        self._place(device)
        return self.nbytes

    def _place(self, device: torch.device) -> None:
        moved: list[Tensor] = []

        def move(leaf: Any) -> object:
            if isinstance(leaf, WeightAdapterBase):
                leaf = copy.copy(leaf)
                leaf.weights = nested.map_leaves(move, leaf.weights)
            elif isinstance(leaf, Tensor):
                moved.append(leaf := leaf.to(device))
            return leaf

        self._row, self._device = nested.map_leaves(move, self._row), device
        self.nbytes = sum(tensor.nbytes for tensor in moved)
        found = list(filter(None, map(partial(as_low_rank, self._shape), self._row)))
        self._low_ranks = found if len(found) == len(self._row) else None

    @torch.compiler.disable
    def _by_adapters(self, weight: Tensor) -> Tensor:
        with self._watching():
            return comfy.lora.calculate_weight(
                self._row, weight, self._key, original_weights=self._originals
            )


def as_low_rank(shape: torch.Size, patch: LoraPatch) -> _LowRank | None:
    """Return the patch as a product to add, if it is no more than that and fits the weight."""
    strength, adapter, model_strength, offset, function = patch
    if type(adapter) is not LoRAAdapter or model_strength != 1 or function:
        return None
    up, down, alpha, *others = adapter.weights
    if any(other is not None for other in others) or not len(shape) == up.ndim == down.ndim == 2:
        return None
    sizes = list(shape)
    if offset:
        dim, start, length = offset
        sizes[dim] = min(length, sizes[dim] - start)
    if [len(up), down.shape[1]] != sizes or up.shape[1] != len(down):
        return None
    return _LowRank(up, down, strength * (1 if alpha is None else alpha / len(down)), offset)
