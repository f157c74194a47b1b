"""The seams for diffusers' models. `attention.py` says what a seam is."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import Attend, Attention, Seam, rebinding_seam


def dispatch_seam(module_name: str) -> Seam:
    """Enter by diffusers' choice of backend, as the processors in one Python module call it."""
    return rebinding_seam([module_name], ["dispatch_attention_fn"], _dispatched_attention)


@torch.compiler.disable
def _dispatched_attention(
    attend: Attend,
    dispatch: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    **options: Any,
) -> Tensor:
    def kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        return dispatch(query, key, value, attn_mask=mask, **options)

    if attn_mask is not None and attn_mask.ndim == 2 and len(attn_mask) == len(query):
        attn_mask = attn_mask[:, None, None]  # diffusers reads such a mask as `[B, keys]`.
    mask, name = _4d(attn_mask), getattr(options.get("backend"), "value", "")
    # diffusers' "varlen" backends only count a mask's keys, and a context manager may choose one.
    prefix = mask is not None and mask.shape[2] == 1
    return attend(
        Attention(query, key, value, mask, options.get("scale"), kernel, name, False, prefix)
    )


@torch.compiler.disable
def _sdpa_attention(
    attend: Attend,
    sdpa: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    **options: Any,
) -> Tensor:
    def kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return sdpa(q, k, v, mask, **options).transpose(1, 2)

    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return attend(Attention(q, k, v, _4d(attn_mask), options.get("scale"), kernel)).transpose(1, 2)


# This enters by torch's own function, which diffusers' other processors call. A torch function mode
# would do so too, but a micro-batch cannot give way from within torch's C++ frames.
sdpa_seam = rebinding_seam([F.__name__], ["scaled_dot_product_attention"], _sdpa_attention)


def _4d(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask[(None,) * (4 - mask.ndim)]
