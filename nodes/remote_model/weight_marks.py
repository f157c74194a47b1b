"""Tells cheaply which of a model's weights may have changed.

Torch counts no writes to ComfyUI's tensors, and an operator on each would take too long. So a
weight's mark is its address and, if it can be written to in RAM, its first, middle and last bytes.
"""

import ctypes
from collections.abc import Container, Iterable, Mapping
from itertools import chain, compress, starmap
from typing import Any

import torch
from torch import Tensor, nn

from ...parallel_core.comfyui.formats import is_quantised, stored_values

_SPAN_BYTES = 16

Mark = tuple[int | bytes, ...]


def marks_of(weights: Mapping[str, Tensor], read_only: Container[int]) -> dict[str, Mark]:
    """`read_only` has the addresses of views of a file. To read those might take a disk access."""
    with torch._C.DisableTorchFunctionSubclass():  # A tensor class would slow each call down.
        stored = {key: stored_values(weight) for key, weight in weights.items()}
        return {
            key: (values.data_ptr(), *starmap(ctypes.string_at, _spans(values, read_only)))
            for key, values in stored.items()
        }


class AllMarks:
    """The marks of all of a model's weights, in lists that are read again without a Python loop.

    It holds the model's layers, so only the model itself may keep it.
    """

    def __init__(
        self, model: nn.Module, backups: Iterable[Mapping[str, object]], read_only: Container[int]
    ) -> None:
        own = ((layer._modules, layer._parameters, layer._buffers) for layer in model.modules())
        # Most of these are empty, and a layer's code would not use what a node put into them.
        self._tables: list[Any] = [*filter(None, chain.from_iterable(own)), *backups]
        members = self._members()
        self._ids = list(map(id, members))
        self._is_quantised = [isinstance(m, Tensor) and is_quantised(m) for m in members]
        self._is_plain = [isinstance(m, Tensor) and not is_quantised(m) for m in members]
        with torch._C.DisableTorchFunctionSubclass():
            stored = self._stored(members)
            self._addresses = list(map(Tensor.data_ptr, stored))
            self._spans = [span for values in stored for span in _spans(values, read_only)]
        self._bytes = list(starmap(ctypes.string_at, self._spans))

    def are_unchanged(self) -> bool:
        members = self._members()
        if list(map(id, members)) != self._ids:
            return False
        with torch._C.DisableTorchFunctionSubclass():
            addresses = list(map(Tensor.data_ptr, self._stored(members)))
        # The spans may be read only while the weights still lie there.
        read = starmap(ctypes.string_at, self._spans)
        return addresses == self._addresses and list(read) == self._bytes

    def _members(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._tables)))

    def _stored(self, members: list[Any]) -> list[Tensor]:
        quantised = map(stored_values, compress(members, self._is_quantised))
        return [*compress(members, self._is_plain), *quantised]


def _spans(values: Tensor, read_only: Container[int]) -> list[tuple[int, int]]:
    """Return the address and the length of each piece of memory that belongs to the mark."""
    start = values.data_ptr()
    if start in read_only or not (start and values.is_cpu and values.is_contiguous()):
        return []
    size = values.nbytes
    length = min(_SPAN_BYTES, size // 2)
    # Each span costs a cache miss. Most weights are vectors, which nodes change as a whole.
    offsets = (0, size // 2, size - length) if values.ndim > 1 else (0,)
    return [(start + offset, length) for offset in offsets]
