"""Seams, which intercept a model's attention kernel and leave its forward alone.

A seam runs a module's own `forward`, and hands each attention in it to `attend`: after projection,
norm and RoPE, whatever LoRA or fusion those have. Tensors are `[B, tokens, heads, size]` here.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..overrides import Overrides

OVERRIDE = "optimized_attention_override"  # This is ComfyUI's key in `transformer_options`.
# Models import ComfyUI's attention kernel under these names.
COMFY_KERNELS = ("optimized_attention", "optimized_attention_masked")

Output = TypeVar("Output")
# A kernel takes the query, the key, the value and the mask.
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


@dataclass(frozen=True)
class Attention:
    """One call of the attention kernel that a model was about to make.

    Attributes:
        mask: Broadcasts to `[B, heads, queries, keys]`.
        kernel: The kernel that the user chose, with the call's other arguments bound.
        backend: That kernel's name, where it is known.
        overridden: Whether another pack overrides the kernel. It may count on the tokens' order.
        prefix_mask: Whether the kernel may take the masked keys to be the last ones.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    scale: float | None
    kernel: Kernel
    backend: str = ""
    overridden: bool = False
    prefix_mask: bool = False

    def run(self) -> Tensor:
        """Make the call as the model would have, with no other rank."""
        return self.kernel(self.query, self.key, self.value, self.mask)


Attend = Callable[[Attention], Tensor]


class Seam(Protocol):
    """Runs `forward(*args, **kwargs)`, with `attend` in place of each attention within it."""

    def __call__(
        self, attend: Attend, forward: Callable[..., Output], *args: object, **kwargs: object
    ) -> Output: ...


def comfy_seam(
    attend: Attend, forward: Callable[..., Output], *args: object, **kwargs: Any
) -> Output:
    """Enter by ComfyUI's attention override, which sits above whichever backend the user chose."""
    options = kwargs.get("transformer_options", {})
    override = partial(_comfy_attention, attend, options.get(OVERRIDE))
    return forward(*args, **kwargs | {"transformer_options": options | {OVERRIDE: override}})


def comfy_import_seam(*module_names: str) -> Seam:
    """Enter by the kernels that Python modules import, for layers that pass those no options."""
    return _rebinding(module_names, COMFY_KERNELS, imported_attention)


def dispatch_seam(module_name: str) -> Seam:
    """Enter by diffusers' choice of backend, as the processors in one Python module call it."""
    return _rebinding([module_name], ["dispatch_attention_fn"], _dispatched_attention)


def sdpa_seam(
    attend: Attend, forward: Callable[..., Output], *args: object, **kwargs: object
) -> Output:
    """Enter by torch's `scaled_dot_product_attention`, which diffusers' other processors call."""
    with _SdpaMode(attend):
        return forward(*args, **kwargs)


def _rebinding(
    module_names: Sequence[str], names: Sequence[str], replacement: Callable[..., Tensor]
) -> Seam:
    def seam(
        attend: Attend, forward: Callable[..., Output], *args: object, **kwargs: object
    ) -> Output:
        with Overrides() as overrides:
            for module, name in product(map(sys.modules.get, module_names), names):
                # If the function has moved, `through` reports that no attention was reached.
                if kernel := getattr(module, name, None):
                    overrides.set(module, name, partial(replacement, attend, kernel))
            return forward(*args, **kwargs)

    return seam


@torch.compiler.disable
def imported_attention(
    attend: Attend, kernel: Callable[..., Tensor], *args: Any, **options: Any
) -> Tensor:
    """Stand in for one of `COMFY_KERNELS`, which itself calls any other pack's override."""
    is_overridden = OVERRIDE in (options.get("transformer_options") or {})

    def marked(attention: Attention) -> Tensor:
        return attend(replace(attention, overridden=is_overridden))

    return _comfy_attention(marked, None, kernel, *args, **options)


@torch.compiler.disable
def _comfy_attention(
    attend: Attend,
    other_override: Callable[..., Tensor] | None,
    backend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: int,
    mask: Tensor | None = None,
    **options: Any,
) -> Tensor:
    # Later releases of ComfyUI pass these in containers, which the wrapper that we replace opens.
    query, key, value = (t if isinstance(t, Tensor) else t.take() for t in (query, key, value))
    heads_first = options.get("skip_reshape")
    size = query.shape[3] if heads_first else query.shape[2:].numel() // heads
    returns_heads_first = options.pop("skip_output_reshape", False)
    chosen = partial(other_override, backend) if other_override else backend

    def kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        qkv = (t.transpose(1, 2) if heads_first else t.flatten(2) for t in (query, key, value))
        return chosen(*qkv, query.shape[2], mask=mask, **options).unflatten(2, (-1, size))

    if mask is not None and mask.ndim < 4:
        mask = mask[None, None] if mask.ndim == 2 else mask[:, None]
    query, key, value = (
        tensor.transpose(1, 2) if heads_first else tensor.flatten(2).unflatten(2, (-1, size))
        for tensor in (query, key, value)
    )
    if (repeats := query.shape[2] // key.shape[2]) > 1:
        # Several query heads share a key head, and a split may give them to different ranks.
        key, value = (t.repeat_interleave(repeats, 2) for t in (key, value))
        options.pop("enable_gqa", None)
    scale, name = options.get("scale"), backend.__name__
    output = attend(Attention(query, key, value, mask, scale, kernel, name, bool(other_override)))
    return output.transpose(1, 2) if returns_heads_first else output.flatten(2)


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


def through(
    seam: Seam, attend: Attend, forward: Callable[..., Output], *args: object, **kwargs: object
) -> Output:
    """Run a self-attention layer of a split model, and make sure that `attend` was reached."""
    reached = False

    def watched(attention: Attention) -> Tensor:
        nonlocal reached
        reached = True
        return attend(attention)

    output = seam(watched, forward, *args, **kwargs)
    if not reached:
        raise ValueError(
            "A self-attention layer used a kernel that the split cannot reach, so it saw only its "
            "own band of tokens. Use the default attention, without slicing or xformers."
        )
    return output
