"""Queries, keys and values in 8 bits, for the way between ranks. Approximate.

Each head of each token has its own scale, which travels behind its values as four more bytes.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from .group import Group, TransferHandle

_SCALE_BYTES = 4


def packed(heads: Tensor) -> Tensor:
    """`[..., size]` as int8 `[..., size + 4]`. A NaN or an infinity survives, in the scale."""
    scale = heads.abs().amax(-1, keepdim=True).float().div_(127).clamp_(min=1e-30)
    values = (heads / scale).round_().to(torch.int8)
    scale_bytes = scale.flatten().view(torch.int8).view(*heads.shape[:-1], _SCALE_BYTES)
    return torch.cat([values, scale_bytes], -1)


def unpacked(message: Tensor, dtype: torch.dtype) -> Tensor:
    values, scale_bytes = message.split([message.shape[-1] - _SCALE_BYTES, _SCALE_BYTES], -1)
    scale = scale_bytes.clone(memory_format=torch.contiguous_format).view(torch.float32)
    return torch.mul(values, scale, out=torch.empty_like(values, dtype=dtype))


def trade_packed(
    group: Group, size: int, sent: Tensor, to: Mapping[int, int], due: Mapping[int, int]
) -> TransferHandle:
    """`Group.trade` for values that lie in heads of `size`."""
    wide, dtype = size + _SCALE_BYTES, sent.dtype
    to, due = ({peer: n // size * wide for peer, n in side.items()} for side in (to, due))
    handle = group.all_to_all(packed(sent.view(-1, size)).view(-1), to, due)
    handle.decode = lambda received: unpacked(received.view(-1, wide), dtype).view(-1)
    return handle
