"""Attention to some of the keys, in a form that can be merged with attention to the others.

That takes the log of each softmax's sum, which only torch's private operators return.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

_ATEN = torch.ops.aten
_QUERIES_AT_ONCE = 1024  # The fallback holds the scores of this many queries at a time.


class Part(NamedTuple):
    """The attention to some keys, and the log of its softmax's sum."""

    output: Tensor  # [B, queries, heads, size]
    log_sum: Tensor  # [B, queries, heads, 1]


def attend_to_part(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> Part:
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    bias = None if mask is None else _finite_bias(mask, query.dtype)
    kernels = {"cpu": _on_cpu, "meta": _on_cpu, "cuda": _on_cuda}
    kernel = kernels.get(query.device.type, _in_plain_maths)
    output, log_sum = kernel(query, key, value, bias, scale)
    # cuDNN adds an axis, and the efficient kernel pads the queries.
    log_sum = log_sum.flatten(2)[:, :, : query.shape[2], None]
    return Part(output.transpose(1, 2), log_sum.transpose(1, 2))


def merge(total: Part | None, part: Part, dtype: torch.dtype | None = None) -> Part:
    """Add `part` to the running `total`, which may be overwritten, in fp32 or wider.

    For the last part, `dtype` rounds the result as it is written, which saves a pass over it.
    """
    if total is None:
        return part
    lead = part.log_sum - total.log_sum
    kept, added = torch.sigmoid(-lead), torch.sigmoid(lead)
    is_wide = total.output.dtype == kept.dtype
    scaled = total.output.mul_(kept) if is_wide else total.output * kept
    is_rounded = dtype not in (None, scaled.dtype)
    output = torch.empty_like(scaled, dtype=dtype) if is_rounded else scaled
    torch.addcmul(scaled, part.output, added, out=output)
    return Part(output, torch.logaddexp(total.log_sum, part.log_sum))


def _finite_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a mask into an additive bias that is never minus infinity.

    A query may be shut out of a whole chunk of keys, and kernels would then return 0 or NaN. At
    this bias that chunk counts for exactly nothing in `merge`, and no value overflows.
    """
    lowest = torch.finfo(dtype).min / 4
    if mask.dtype == torch.bool:
        return torch.where(mask, 0.0, lowest).to(dtype)
    return mask.to(dtype).clamp(min=lowest)


def _on_cpu(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    kernel = _ATEN._scaled_dot_product_flash_attention_for_cpu
    return kernel(query, key, value, attn_mask=bias, scale=scale)


def _on_cuda(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    if bias is not None:
        bias = aligned(bias).expand(*query.shape[:3], -1)
    qkv, aligned_heads = (query, key, value), query.shape[3] % 8 == 0
    call = cuda.SDPAParams(*qkv, bias, 0.0, False, False)
    if bias is None and aligned_heads:
        hopper = torch.cuda.get_device_capability(query.device)[0] >= 9  # cuDNN is faster there.
        if hopper and cuda.can_use_cudnn_attention(call):
            return _ATEN._scaled_dot_product_cudnn_attention(*qkv, None, True, scale=scale)[:2]
        if cuda.can_use_flash_attention(call):
            return _ATEN._scaled_dot_product_flash_attention(*qkv, scale=scale)[:2]
    if aligned_heads and cuda.can_use_efficient_attention(call):
        return _ATEN._scaled_dot_product_efficient_attention(*qkv, bias, True, scale=scale)[:2]
    return _in_plain_maths(*qkv, bias, scale)


def aligned(bias: Tensor) -> Tensor:
    """Copy `bias` into rows that start at multiples of 16, as the efficient kernel needs."""
    return F.pad(bias, (0, -bias.shape[3] % 16))[..., : bias.shape[3]]


def _in_plain_maths(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    key, value = key.to(wide).mT * (scale or query.shape[3] ** -0.5), value.to(wide)
    outputs, log_sums = [], []
    for start in range(0, query.shape[2], _QUERIES_AT_ONCE):
        rows = slice(start, start + _QUERIES_AT_ONCE)
        scores = query[:, :, rows].to(wide) @ key
        if bias is not None:
            scores += bias[:, :, rows] if bias.shape[2] > 1 else bias
        outputs.append(scores.softmax(3) @ value)
        log_sums.append(scores.logsumexp(3))
    return torch.cat(outputs, 2), torch.cat(log_sums, 2)
