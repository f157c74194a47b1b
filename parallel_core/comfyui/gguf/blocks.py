"""Dequantises GGUF's blocks with torch, on any device.

Each type stores small integers, and for each group of 16 or 32 of them a scale and perhaps an
offset. Unpacking gives those three, and one kernel then writes `scale * integer + offset`. It
computes in fp32, so the result is the `gguf` package's, rounded once to the dtype that is asked
for. Nothing here uploads a constant or reads a value, so a CUDA graph can hold all of it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# These are the integers `[blocks, groups, values]`, and the scales and offsets `[blocks, groups]`.
_Unpacked = tuple[Tensor, Tensor, Tensor | None]


class BlockType(NamedTuple):
    """One of GGUF's quantised types. A block holds `values` weights in `nbytes` bytes."""

    values: int
    nbytes: int
    unpack: Callable[[Tensor], _Unpacked]


def dequantise(blocks: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    """Return the values `[blocks, values]` of the bytes `[blocks, nbytes]`."""
    integers, scales, offsets = TYPES[kind].unpack(blocks)
    integers = integers.unflatten(1, (scales.shape[1], -1))
    values = torch.empty(integers.shape, dtype=dtype, device=blocks.device)
    if values.is_cpu and dtype == torch.float32:
        # A GPU converts within the kernel, but a CPU would first make a copy of its own.
        integers = values.copy_(integers)
    if offsets is None:
        torch.mul(integers, scales[..., None], out=values)
    else:
        torch.addcmul(offsets[..., None], integers, scales[..., None], out=values)
    return values.flatten(1)


def _halves(packed: Tensor) -> Tensor:
    return packed.view(torch.float16).float()


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Split bytes `[blocks, n]` into their fields of `bits` bits, each in a byte of its own.

    Of each `run` bytes, the lowest fields come first, then the next higher ones, and so on.
    """
    # Shifting several bytes as one word takes a fraction of the time. The mask parts them again.
    word = torch.uint8 if run == 1 else torch.int16 if packed.stride(0) % 4 else torch.int32
    mask = int.from_bytes(bytes([2**bits - 1] * word.itemsize), "little")
    words = packed.view(word).unflatten(1, (-1, 1, run // word.itemsize))
    shifts = torch.arange(0, 8, bits, dtype=word, device=packed.device)
    return (words >> shifts[:, None]).bitwise_and_(mask).flatten(1).view(torch.uint8)


def _q8_0(blocks: Tensor) -> _Unpacked:
    return blocks[:, 2:].view(torch.int8), _halves(blocks[:, :2]), None


def _q4_0(blocks: Tensor) -> _Unpacked:
    scale = _halves(blocks[:, :2])
    return _fields(blocks[:, 2:], 4, 16), scale, -8 * scale


def _q4_1(blocks: Tensor) -> _Unpacked:
    scale, offset = _halves(blocks[:, :4]).split(1, 1)
    return _fields(blocks[:, 4:], 4, 16), scale, offset


def _five_bits(packed: Tensor) -> Tensor:
    return _fields(packed[:, 4:], 4, 16).add_(_fields(packed[:, :4], 1, 1), alpha=16)


def _q5_0(blocks: Tensor) -> _Unpacked:
    scale = _halves(blocks[:, :2])
    return _five_bits(blocks[:, 2:]), scale, -16 * scale


def _q5_1(blocks: Tensor) -> _Unpacked:
    scale, offset = _halves(blocks[:, :4]).split(1, 1)
    return _five_bits(blocks[:, 4:]), scale, offset


def _q2_k(blocks: Tensor) -> _Unpacked:
    factors = _fields(blocks[:, :16], 4, 16).unflatten(1, (2, 16))
    scales, minima = (_halves(blocks[:, 80:])[..., None] * factors).unbind(1)
    return _fields(blocks[:, 16:80], 2, 32), scales, -minima


def _q3_k(blocks: Tensor) -> _Unpacked:
    integers = _fields(blocks[:, 32:96], 2, 32).add_(_fields(blocks[:, :32], 1, 32), alpha=4)
    factors = _fields(blocks[:, 96:104], 4, 8).add_(_fields(blocks[:, 104:108], 2, 4), alpha=16)
    scales = _halves(blocks[:, 108:]) * factors.view(torch.int8).sub_(32)
    return integers, scales, -4 * scales


def _six_bit_scales(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scales and offsets of Q4_K and Q5_K, which have 8 of each in 12 bytes.

    The first four of each lie in the low 6 bits of a byte. The others have their high 2 bits in
    the rest of those bytes, and their low 4 bits in the last four bytes.
    """
    first = blocks[:, 4:12].unflatten(1, (2, 4))
    others = _fields(blocks[:, 12:16], 4, 4).unflatten(1, (2, 4)).add_(first >> 6, alpha=16)
    factors = torch.cat([first & 63, others], 2)
    scales, minima = (_halves(blocks[:, :4])[..., None] * factors).unbind(1)
    return scales, -minima


def _q4_k(blocks: Tensor) -> _Unpacked:
    return _fields(blocks[:, 16:], 4, 32), *_six_bit_scales(blocks)


def _q5_k(blocks: Tensor) -> _Unpacked:
    integers = _fields(blocks[:, 48:], 4, 32).add_(_fields(blocks[:, 16:48], 1, 32), alpha=16)
    return integers, *_six_bit_scales(blocks)


def _q6_k(blocks: Tensor) -> _Unpacked:
    integers = _fields(blocks[:, :128], 4, 64).add_(_fields(blocks[:, 128:192], 2, 32), alpha=16)
    scales = _halves(blocks[:, 208:]) * blocks[:, 192:208].view(torch.int8)
    return integers, scales, -32 * scales


TYPES = {
    "Q8_0": BlockType(32, 34, _q8_0),
    "Q4_0": BlockType(32, 18, _q4_0),
    "Q4_1": BlockType(32, 20, _q4_1),
    "Q5_0": BlockType(32, 22, _q5_0),
    "Q5_1": BlockType(32, 24, _q5_1),
    "Q2_K": BlockType(256, 84, _q2_k),
    "Q3_K": BlockType(256, 110, _q3_k),
    "Q4_K": BlockType(256, 144, _q4_k),
    "Q5_K": BlockType(256, 176, _q5_k),
    "Q6_K": BlockType(256, 210, _q6_k),
}
