"""Sends the change since the last step, in 2 bits. Approximate.

The method is from CompactFusion (Luo et al., 2025). Sender and receiver keep the same base for each
part, and both add to it what was decoded. So the next change includes this one's error, and errors
do not pile up. A branch's first call has no base yet, and travels in 4 bits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .codec import Codec, Ends, Format
from .quantised import (
    SCALE_BYTES,
    FourBitCodec,
    codes_and_scale,
    largest_magnitude,
    packed_width,
    round_to_codes,
    scale_for,
)

# A base is kept at this fraction of its values. A change from a dtype's lowest value to its highest
# then still fits that dtype, together with all the error that the base can hold.
_BASE_FRACTION = 0.25
# The four levels lie at 1/2 and 3/2 of a step on either side of zero. This step, as a fraction of
# the largest change, leaves an error of at most 0.3 of that change, and none that leans to zero.
_STEP_OF_LARGEST = 0.6
_FOUR_BITS = FourBitCodec()


@dataclass(eq=False)
class BaseBuffers:
    """One branch's bases on one rank. Their addresses never change, as CUDA graphs hold them.

    Attributes:
        by_part: Each base `[rows, width]`, by its part's place in a call, and its rows.
        lengths: The number of parts in each first call that has filled them.
    """

    by_part: dict[tuple[int, int], Tensor] = field(default_factory=dict)
    lengths: set[int] = field(default_factory=set)


class ResidualCodec(Codec):
    """Gives the parts of a call their branch's bases, in the order in which they are asked for.

    A rank's split model has one. It holds bases only within `serving`, and a call without any
    travels in 4 bits.
    """

    kernels = Ends(13, 7)

    def __init__(self) -> None:
        self._bases: BaseBuffers | None = None
        self._is_first, self._parts = False, 0

    @contextmanager
    def serving(self, bases: BaseBuffers, is_first: bool) -> Iterator[None]:
        """Run one call. A branch's first call fills its bases, and allocates any that it lacks."""
        self._bases, self._is_first, self._parts = bases, is_first, 0
        try:
            yield
        finally:
            self._bases = None
        if is_first:
            bases.lengths.add(self._parts)
        elif self._parts not in bases.lengths:
            raise _other_layers()

    def width(self, head_size: int) -> int:
        return packed_width(head_size)

    def row_bytes(self, width: int, itemsize: int) -> int:
        return _Change.bytes_of(width)

    def moved_bytes(self, itemsize: int) -> Ends:
        return Ends(7 * itemsize + 13, 6 * itemsize + 6.5)

    def next_format(self, rows: int, width: int, like: Tensor) -> Format:
        if self._bases is None:
            return _FOUR_BITS
        by_part, key = self._bases.by_part, (self._parts, rows)
        self._parts += 1
        if key not in by_part:
            if not self._is_first:
                raise _other_layers()
            by_part[key] = like.new_empty(rows, width)
        return (_First if self._is_first else _Change)(by_part[key])


def _other_layers() -> ValueError:
    return ValueError(
        "Compression residual compares each attention layer with the last step's, and this model "
        "has run other layers at this step than at its first. Use compression 4bit."
    )


@dataclass(frozen=True)
class _First(Format):
    """Sends a part in 4 bits, and makes what is decoded its base."""

    base: Tensor

    def row_bytes(self, width: int, itemsize: int) -> int:
        return _FOUR_BITS.row_bytes(width, itemsize)

    def encode(self, values: Tensor, out: Tensor) -> None:
        _FOUR_BITS.encode(values, out)

    def decode(self, encoded: Tensor, out: Tensor) -> None:
        _FOUR_BITS.decode(encoded, out)
        torch.mul(out, _BASE_FRACTION, out=self.base)

    def follow(self, encoded: Tensor) -> None:
        self.decode(encoded, self.base)


@dataclass(frozen=True)
class _Change(Format):
    """Sends by how much the base exceeds a part's values, as codes from 0 to 3.

    A byte holds one value from each quarter of its group, the first in its lowest bits. Each is
    decoded from the top of a byte, where it counts 64 times, so the scale is a 64th of the step.
    A row of zeros has a scale of zero, and so leaves the base as it is.
    """

    base: Tensor

    @staticmethod
    def bytes_of(width: int) -> int:
        return width // 4 + SCALE_BYTES

    def row_bytes(self, width: int, itemsize: int) -> int:
        return self.bytes_of(width)

    def encode(self, values: Tensor, out: Tensor) -> None:
        packed, scale = codes_and_scale(out)
        excess = torch.sub(self.base, values, alpha=_BASE_FRACTION)
        largest = largest_magnitude(excess).float()
        # This product is written as a difference to turn an infinity into NaN, which `decode`
        # does not clamp away.
        torch.sub(largest, largest, alpha=1 - _STEP_OF_LARGEST / 64, out=scale)
        first, second = round_to_codes(excess, scale, 1 / 64, offset=1.5).chunk(2, 1)
        torch.add(*torch.add(first, second, alpha=16).chunk(2, 1), alpha=4, out=packed)

    def decode(self, encoded: Tensor, out: Tensor) -> None:
        self.follow(encoded)
        # The error may carry a value that is near the dtype's limit beyond it.
        limit = torch.finfo(out.dtype).max * _BASE_FRACTION
        torch.clamp(self.base, -limit, limit, out=out).mul_(1 / _BASE_FRACTION)

    def follow(self, encoded: Tensor) -> None:
        packed, scale = codes_and_scale(encoded)
        shifts = torch.arange(6, -1, -2, dtype=torch.int8, device=packed.device)
        levels = (packed[:, None] << shifts[:, None]).view(self.base.shape)
        # This turns codes 0 to 3, at the top of a byte, into -96, -32, 32 and 96.
        levels.view(torch.uint8).bitwise_and_(0xC0).bitwise_xor_(0xA0)
        # The product is exact in float32, so any two devices arrive at the same base.
        self.base.addcmul_(levels, scale_for(self.base, scale), value=-1)
