"""The part of a weight that one rank keeps."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ShardSpec:
    dim: int
    spans: tuple[range, ...]  # one for each segment of a fused matrix
    whole: int  # the uncut length along `dim`
    zeroed: bool = False  # for a bias that another rank adds to the sum

    @classmethod
    def of_segments(cls, dim: int, sizes: Sequence[int], share: range, units: int) -> "ShardSpec":
        """The same `share` of the `units` in each of some segments that lie end to end."""
        spans, start = [], 0
        for size in sizes:
            unit = size // units
            spans.append(range(start + share.start * unit, start + share.stop * unit))
            start += size
        return cls(dim, tuple(spans), start)

    @property
    def length(self) -> int:
        return sum(map(len, self.spans))

    def take(self, tensor: Tensor) -> Tensor:
        """Always a copy, since a view would keep the whole weight alive."""
        if self.zeroed:
            return torch.zeros_like(tensor)
        # As bytes, because few operators take fp8.
        source = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
        pieces = [source.narrow(self.dim, span.start, len(span)) for span in self.spans]
        return torch.cat(pieces, self.dim).view(tensor.dtype)
