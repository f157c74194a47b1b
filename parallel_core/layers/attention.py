"""Seams, which intercept a model's attention kernel and leave its forward alone.

A seam runs a module's own `forward`, and hands each attention in it to `attend`: after projection,
norm and RoPE, whatever LoRA or fusion those have. Tensors are `[B, tokens, heads, size]` here.
The seams of ComfyUI's models are below, and those of diffusers' in `diffusers_seams.py`.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from .. import coroutines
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
    return rebinding_seam(module_names, COMFY_KERNELS, imported_attention)


def rebinding_seam(
    module_names: Sequence[str], names: Sequence[str], replacement: Callable[..., Tensor]
) -> Seam:
    """Enter by the functions of those `names` in some modules. `replacement` gets `attend` too."""

    def seam(
        attend: Attend, forward: Callable[..., Output], *args: object, **kwargs: object
    ) -> Output:
        with Overrides() as overrides, coroutines.hidden_from_others(overrides.suspended):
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
