"""A tensor that holds GGUF's blocks, and gives its values to whatever computes with it.

So ComfyUI's own layers run it unchanged, and so does a model that reads a weight or its dtype.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ... import nested
from ...layers.tensor.shard_spec import ShardSpec
from .blocks import dequantise

_ATEN = torch.ops.aten
_DATA_TAG = "gguf weight"
# These operators look at a tensor's shape, dtype and device alone.
_FACTORIES = {_ATEN.empty_like, _ATEN.zeros_like, _ATEN.new_empty, _ATEN.new_zeros}


@dataclass(frozen=True)
class Layout:
    """Says how blocks become a weight.

    Attributes:
        kind: The type of the blocks, as `blocks.TYPES` names it.
        shape: The shape of the values of all blocks. A row need not end where a block does.
        trims: What is kept of those values, one cut after another. A shard has the whole blocks
            that cover it, and so more values than it needs.
    """

    kind: str
    shape: tuple[int, ...]
    trims: tuple[ShardSpec, ...] = ()

    @property
    def trimmed_shape(self) -> tuple[int, ...]:
        lengths = {trim.dim: trim.length for trim in self.trims}
        return tuple(lengths.get(dim, length) for dim, length in enumerate(self.shape))


class GGUFWeight(Tensor):
    """A weight that has the shape and dtype of its values, and the memory of its blocks.

    It stays quantised when it is detached, cloned or moved to another device. Any other operator
    gets its values, which are not kept. So a cast or a copy is a plain tensor, and ComfyUI can
    add LoRAs to that. The weight itself cannot be written to.

    Attributes:
        blocks: The bytes, as `[blocks, bytes of a block]`.
        block_layout: How they become the weight.
    """

    blocks: Tensor
    block_layout: Layout
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, blocks: Tensor, layout: Layout, dtype: torch.dtype) -> "GGUFWeight":
        shape = layout.trimmed_shape
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=blocks.device)

    def __init__(self, blocks: Tensor, layout: Layout, dtype: torch.dtype) -> None:
        self.blocks, self.block_layout = blocks, layout

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GGUFWeight({self.block_layout.kind}, {tuple(self.shape)}, {self.dtype})"

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The size of the blocks. ComfyUI's memory manager counts a model by this."""
        return self.blocks.nbytes

    def dequantised(self, dtype: torch.dtype | None = None) -> Tensor:
        layout = self.block_layout
        values = dequantise(self.blocks, layout.kind, dtype or self.dtype).view(layout.shape)
        for trim in layout.trims:
            pieces = [values.narrow(trim.dim, span.start, len(span)) for span in trim.spans]
            values = torch.cat(pieces, trim.dim) if len(pieces) > 1 else pieces[0]
        return values

    def as_dtype(self, dtype: torch.dtype) -> "GGUFWeight":
        """Return a weight of the same blocks, which gives its values in `dtype`."""
        return GGUFWeight(self.blocks, self.block_layout, dtype)

    def _with_blocks(self, blocks: Tensor) -> "GGUFWeight":
        return GGUFWeight(blocks, self.block_layout, self.dtype)

    def _on(self, device: torch.device, non_blocking: bool = False) -> "GGUFWeight":
        return self._with_blocks(self.blocks.to(device, non_blocking=non_blocking))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Layout, torch.dtype]]:
        return ["blocks"], (self.block_layout, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: tuple[Layout, torch.dtype], *_: object
    ) -> "GGUFWeight":
        return GGUFWeight(parts["blocks"], *context)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        operator, first, kwargs = func.overloadpacket, args[0], kwargs or {}
        if operator is _ATEN.to:  # In inference mode torch leaves this step to the subclass.
            return func.decompose(*args, **kwargs)
        if isinstance(first, cls):
            if func.is_view:
                # Torch ties a view to its base, which must both be of inference mode or both not.
                # ComfyUI loads models within that mode, and unloads them outside it.
                with torch.inference_mode(first.is_inference()):
                    if operator is _ATEN.detach:
                        return first._with_blocks(first.blocks)
                    return func(first.dequantised(), *args[1:], **kwargs)
            if operator is _ATEN.clone:
                return first._with_blocks(first.blocks.clone())
            if operator is _ATEN._to_copy:
                return first._converted(**kwargs)
            if operator in _FACTORIES:
                one = torch.empty((), dtype=first.dtype, device=first.device)
                return func(one.expand(first.shape), *args[1:], **kwargs)
            if func._schema.is_mutable:
                raise ValueError(
                    "A node writes into a weight of a GGUF model, which stays quantised. "
                    "Bypass that node, or use a safetensors file of this model."
                )
        if operator is _ATEN.copy_:  # The blocks travel, as they are smaller than the values.
            return first.copy_(args[1]._on(first.device, *args[2:]).dequantised(first.dtype))
        args, kwargs = nested.map_tensors(values_of, (args, kwargs))
        return func(*args, **kwargs)

    def _converted(
        self,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        non_blocking: bool = False,
        **_: object,
    ) -> Tensor:
        moved = self._on(device or self.device, non_blocking)
        only_moves = moved.device != self.device and dtype in (None, self.dtype)
        return moved if only_moves else moved.dequantised(dtype)


def as_data(tensor: Tensor) -> object:
    """Return a whole GGUF weight as plain data that can travel, and any other tensor as it is."""
    if not isinstance(tensor, GGUFWeight):
        return tensor
    layout = tensor.block_layout
    return (_DATA_TAG, tensor.blocks, layout.kind, layout.shape, tensor.dtype)


def from_data(value: Any) -> Any:
    """Undo `as_data` throughout nested lists and tuples."""
    if not isinstance(value, list | tuple):
        return value
    if value and isinstance(value[0], str) and value[0] == _DATA_TAG:
        _, blocks, kind, shape, dtype = value
        return GGUFWeight(blocks, Layout(kind, tuple(shape)), dtype)
    return type(value)(map(from_data, value))


def values_of(tensor: Tensor) -> Tensor:
    """Return a GGUF weight's values, and any other tensor as it is."""
    return tensor.dequantised() if isinstance(tensor, GGUFWeight) else tensor
