"""Ways into a model's attention kernel that leave its forward alone.

A seam runs a module's own `forward`, and hands each attention in it to `attend`: after projection,
norm and RoPE, whatever LoRA or fusion those have. Tensors are `[B, tokens, heads, size]` here.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..overrides import Overrides

OVERRIDE = "optimized_attention_override"  # ComfyUI's key in `transformer_options`

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]  # query, key, value, mask


@dataclass(frozen=True)
class Attention:
    """One call that a model was about to make."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None  # broadcasts to [B, heads, queries, keys]
    scale: float | None
    kernel: Kernel  # the one that the user chose
    backend: str = ""  # that kernel's name, where it is known
    overridden: bool = False  # by another pack, which may count on the order of the tokens
    prefix_mask: bool = False  # the kernel may take the masked keys to be the last ones


Attend = Callable[[Attention], Tensor]
Seam = Callable[..., Any]  # (attend, forward, *args, **kwargs)


def comfy_seam(attend: Attend, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """ComfyUI's attention override, which sits above whichever backend the user chose."""
    options = kwargs.get("transformer_options", {})
    override = partial(_comfy_attention, attend, options.get(OVERRIDE))
    return forward(*args, **kwargs | {"transformer_options": options | {OVERRIDE: override}})


def comfy_import_seam(home: str) -> Seam:
    """For layers in the Python module `home`, which do not pass their options to the kernel."""
    return _rebinding(
        home,
        "optimized_attention",
        lambda attend, *args, **kwargs: _comfy_attention(attend, None, *args, **kwargs),
    )


def dispatch_seam(home: str) -> Seam:
    """diffusers' choice of backend, as the processors in the Python module `home` call it."""
    return _rebinding(home, "dispatch_attention_fn", _dispatched_attention)


def sdpa_seam(attend: Attend, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch's `scaled_dot_product_attention`, which diffusers' other processors call."""
    with _SdpaMode(attend):
        return forward(*args, **kwargs)


def _rebinding(home: str, name: str, replacement: Callable[..., Tensor]) -> Seam:
    def seam(attend: Attend, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        module = sys.modules.get(home)
        with Overrides() as overrides:
            if hasattr(module, name):  # if it has moved, the caller sees that no attention came
                overrides.set(module, name, partial(replacement, attend, getattr(module, name)))
            return forward(*args, **kwargs)

    return seam


@torch.compiler.disable
def _comfy_attention(
    attend: Attend,
    earlier: Callable[..., Tensor] | None,
    backend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: int,
    mask: Tensor | None = None,
    **options: Any,
) -> Tensor:
    # Later releases hand these over in containers, which only the wrapper that we replace opens.
    query, key, value = (t if isinstance(t, Tensor) else t.take() for t in (query, key, value))
    heads_first = options.get("skip_reshape")
    size = query.shape[3] if heads_first else query.shape[2:].numel() // heads
    chosen = partial(earlier, backend) if earlier else backend

    def kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        qkv = (t.transpose(1, 2) if heads_first else t.flatten(2) for t in (query, key, value))
        return chosen(*qkv, query.shape[2], mask=mask, **options).unflatten(2, (-1, size))

    if mask is not None and mask.ndim < 4:
        mask = mask[None, None] if mask.ndim == 2 else mask[:, None]
    query, key, value = (
        tensor.transpose(1, 2) if heads_first else tensor.flatten(2).unflatten(2, (-1, size))
        for tensor in (query, key, value)
    )
    scale, name = options.get("scale"), backend.__name__
    return attend(Attention(query, key, value, mask, scale, kernel, name, bool(earlier))).flatten(2)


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
        attn_mask = attn_mask[:, None, None]  # diffusers reads it as [B, keys]
    mask, name = _4d(attn_mask), getattr(options.get("backend"), "value", "")
    # Its "varlen" backends only count a mask's keys, and a context manager may have chosen one.
    prefix = mask is not None and mask.shape[2] == 1
    return attend(
        Attention(query, key, value, mask, options.get("scale"), kernel, name, False, prefix)
    )


class _SdpaMode(TorchFunctionMode):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self._attend = attend

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            return self._attention(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    @torch.compiler.disable
    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **options: Any
    ) -> Tensor:
        def kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
            q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
            return F.scaled_dot_product_attention(q, k, v, mask, **options).transpose(1, 2)

        q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
        attention = Attention(q, k, v, _4d(attn_mask), options.get("scale"), kernel)
        return self._attend(attention).transpose(1, 2)


def _4d(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask[(None,) * (4 - mask.ndim)]


def through(seam: Seam, attend: Attend, forward: Callable[..., Any], *a: Any, **k: Any) -> Any:
    """Run a self-attention layer of a split model, and make sure that `attend` was reached."""
    reached = False

    def watched(attention: Attention) -> Tensor:
        nonlocal reached
        reached = True
        return attend(attention)

    output = seam(watched, forward, *a, **k)
    if not reached:
        raise ValueError(
            "A self-attention layer used a kernel that the split cannot reach, so it saw only its "
            "own band of tokens. Use the default attention, without slicing or xformers."
        )
    return output
