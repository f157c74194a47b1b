"""Rounds values to 8, 4 or 2 bits, with one scale for each scale group. Approximate.

Each scale follows from its group's largest magnitude, so nothing is clipped. Clipping would give a
smaller error for each value, but one that leans towards zero. Attention averages noise away and
keeps such a lean, and the picture was 20 dB worse for it in 2 bits.

A NaN or an infinity survives in the scale, so an overflow is not hidden. No finite value becomes
one. The operators are chosen for few passes over memory, as nothing here is fused.
"""

import math

import torch
from torch import Tensor

from .codec import Ends, StatelessCodec

_LEAST_WIDTH = 64  # A scale then adds at most a quarter of a bit to each value.
SCALE_BYTES = 2  # A packed row ends with its scale in bfloat16, which has the range of any dtype.
# From here to 256 the last bit of a bfloat16 is worth 1. So a sum that is stored in that dtype is
# rounded by the kernel that adds, and its low byte is the whole number.
_ROUNDING_OFFSET = 128


def packed_width(head_size: int) -> int:
    """Return the values of a packed scale group: an equal part of a head, or some whole heads."""
    if head_size % _LEAST_WIDTH == 0:
        return _LEAST_WIDTH
    unit = math.lcm(head_size, 8)  # In 2 bits these fill two bytes, so each scale is aligned.
    return unit * math.ceil(_LEAST_WIDTH / unit)


def largest_magnitude(values: Tensor) -> Tensor:
    """Return `[rows, 1]`. The norm makes one pass on a GPU, but is not vectorised on a CPU."""
    if values.is_cpu:
        return values.abs().amax(1, keepdim=True)
    return torch.linalg.vector_norm(values, math.inf, 1, keepdim=True)


def codes_and_scale(rows: Tensor) -> tuple[Tensor, Tensor]:
    """View packed rows as their codes in int8, and their scales `[rows, 1]`."""
    return rows[:, :-SCALE_BYTES].view(torch.int8), rows[:, -SCALE_BYTES:].view(torch.bfloat16)


def scale_for(out: Tensor, scale: Tensor) -> Tensor:
    """Widen a scale, if its product would otherwise be rounded to bfloat16 on the way to `out`."""
    return scale if out.dtype == scale.dtype else scale.float()


def round_to_codes(values: Tensor, scale: Tensor, factor: float, offset: float) -> Tensor:
    """Return int16 with `factor * values / scale + offset` in its low byte, rounded."""
    dtype = values.dtype if offset.is_integer() else torch.float32  # 16 bits would round it.
    start = values.new_full((1,), _ROUNDING_OFFSET + offset, dtype=dtype)
    codes = torch.empty_like(values, dtype=torch.bfloat16)
    # In a group of zeros this gives NaN, and so any code. Its scale of zero undoes that.
    return torch.addcdiv(start, values, scale, value=factor, out=codes).view(torch.int16)


class EightBitCodec(StatelessCodec):
    """Sends each head as int8, followed by its float32 scale as four more bytes."""

    _SCALE_BYTES = 4
    # With 127, the largest float32 could come back as infinity.
    _LARGEST_CODE = 127.0001
    kernels = Ends(8, 2)

    def row_bytes(self, width: int, itemsize: int) -> int:
        return width + self._SCALE_BYTES

    def moved_bytes(self, itemsize: int) -> Ends:
        return Ends(2 * itemsize + 5, 1 + itemsize)

    def encode(self, values: Tensor, out: Tensor) -> None:
        scale = largest_magnitude(values).float().div_(self._LARGEST_CODE).clamp_(min=1e-30)
        # float16 rounds to whole numbers from 1024 on, and 1536 has a low byte of zero.
        codes = torch.empty_like(values, dtype=torch.float16)
        torch.addcdiv(scale.new_full((1,), 1536), values, scale, out=codes)
        out[:, : -self._SCALE_BYTES] = codes.view(torch.int16)
        out[:, -self._SCALE_BYTES :] = scale.view(torch.uint8)

    def decode(self, encoded: Tensor, out: Tensor) -> None:
        codes, scale_bytes = encoded.view(torch.int8).split([out.shape[1], self._SCALE_BYTES], 1)
        scale = scale_bytes.clone(memory_format=torch.contiguous_format).view(-1)
        torch.mul(codes, scale.view(torch.float32)[:, None], out=out)


class FourBitCodec(StatelessCodec):
    """Sends each value as a whole number from -7 to 7, in two's complement.

    A byte holds a value of its group's first half below one of the second half. Either is decoded
    from the top of a byte, where it counts 16 times, so the scale is a 16th of the step.
    """

    # The largest value is a little over 7 steps. So it cannot grow, however its scale is rounded.
    _STEPS_IN_LARGEST = 7.05
    kernels = Ends(6, 3)

    def width(self, head_size: int) -> int:
        return packed_width(head_size)

    def row_bytes(self, width: int, itemsize: int) -> int:
        return width // 2 + SCALE_BYTES

    def moved_bytes(self, itemsize: int) -> Ends:
        return Ends(2 * itemsize + 5.5, 3 + itemsize)

    def encode(self, values: Tensor, out: Tensor) -> None:
        packed, scale = codes_and_scale(out)
        largest = largest_magnitude(values)
        if values.dtype == torch.float16:  # The scale would underflow in that dtype.
            largest = largest.float()
        torch.div(largest, 16 * self._STEPS_IN_LARGEST, out=scale)
        low, high = round_to_codes(values, scale, 1 / 16, offset=8.0).chunk(2, 1)
        # The offset has kept both positive for the sum. Flipping their top bits takes it off again.
        torch.add(low, high, alpha=16, out=packed).view(torch.uint8).bitwise_xor_(0x88)

    def decode(self, encoded: Tensor, out: Tensor) -> None:
        packed, scale = codes_and_scale(encoded)
        levels = torch.empty_like(out, dtype=torch.int8)
        low, high = levels.chunk(2, 1)
        torch.mul(packed, 16, out=low)
        torch.bitwise_and(packed, -16, out=high)
        torch.mul(levels, scale_for(out, scale), out=out)
