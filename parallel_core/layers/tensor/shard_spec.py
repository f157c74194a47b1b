"""The part of a weight that one rank keeps."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ShardSpec:
    """Says which slices of one weight make a rank's shard.

    Attributes:
        dim: The axis that is cut.
        spans: The slices along `dim`: one for each segment of a fused matrix.
        whole: The uncut length along `dim`.
        zeroed: Whether the shard is all zeros, as for a bias that another rank adds to the sum.
    """

    dim: int
    spans: tuple[range, ...]
    whole: int
    zeroed: bool = False

    @classmethod
    def of_segments(cls, dim: int, sizes: Sequence[int], own: range, units: int) -> "ShardSpec":
        """Divide each of some consecutive segments into `units`, and take the `own` ones."""
        spans, start = [], 0
        for size in sizes:
            unit = size // units
            spans.append(range(start + own.start * unit, start + own.stop * unit))
            start += size
        return cls(dim, tuple(spans), start)

    @property
    def length(self) -> int:
        return sum(map(len, self.spans))

    def shape_of(self, tensor: Tensor) -> tuple[int, ...]:
        """Return the shape of the shard of `tensor`."""
        shape = list(tensor.shape)
        shape[self.dim] = self.length
        return tuple(shape)

    def in_blocks(self, size: int) -> "ShardSpec":
        """Return the blocks of `size` entries that cover each span, as a cut of all the blocks."""
        spans = (range(span.start // size, -(-span.stop // size)) for span in self.spans)
        return ShardSpec(self.dim, tuple(spans), -(-self.whole // size))

    def take(self, tensor: Tensor) -> Tensor:
        """Return the shard of `tensor` as a copy. A view would keep the whole weight alive."""
        if self.zeroed:
            return torch.zeros_like(tensor)
        # Few operators take fp8, so such values are moved as bytes.
        source = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
        pieces = [source.narrow(self.dim, span.start, len(span)) for span in self.spans]
        return torch.cat(pieces, self.dim).view(tensor.dtype)
