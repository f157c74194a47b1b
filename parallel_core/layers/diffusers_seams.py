"""The seams for diffusers' models. `attention.py` says what a seam is."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .attention import Attend, Attention, Output, Seam, rebinding_seam


def dispatch_seam(module_name: str) -> Seam:
    """Enter by diffusers' choice of backend, as the processors in one Python module call it."""
    return rebinding_seam([module_name], ["dispatch_attention_fn"], _dispatched_attention)


def sdpa_seam(
    attend: Attend, forward: Callable[..., Output], *args: object, **kwargs: object
) -> Output:
    """Enter by torch's `scaled_dot_product_attention`, which diffusers' other processors call."""
    with _SdpaMode(attend):
        return forward(*args, **kwargs)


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


class _SdpaMode(TorchFunctionMode):
    """Hands each `scaled_dot_product_attention` to `attend`, during one layer's forward."""

    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self._attend = attend

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func is F.scaled_dot_product_attention:
            return self._attention(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    @torch.compiler.disable
    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        def kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
            q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
            return F.scaled_dot_product_attention(q, k, v, mask, **options).transpose(1, 2)

        q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
        attention = Attention(q, k, v, _4d(attn_mask), options.get("scale"), kernel)
        return self._attend(attention).transpose(1, 2)


def _4d(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask[(None,) * (4 - mask.ndim)]
