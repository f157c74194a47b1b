"""Ways into a model's attention kernel that leave its forward alone.

A seam runs an attention module's own `forward`, and passes the keys and values through `extend`
on their way to the kernel: after projection and norm, whatever LoRA or fusion those have.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

Extend = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]  # key, value, token axis
Seam = Callable[..., Any]  # (extend, forward, *args, **kwargs)


def comfy_seam(extend: Extend, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """ComfyUI's attention override, which sits above whichever backend the user chose."""
    options = kwargs.get("transformer_options", {})
    earlier = options.get("optimized_attention_override")

    def override(kernel: Any, query: Tensor, key: Tensor, value: Tensor, *a: Any, **k: Any) -> Any:
        key, value = extend(key, value, 2 if k.get("skip_reshape") else 1)
        if earlier:
            return earlier(kernel, query, key, value, *a, **k)
        return kernel(query, key, value, *a, **k)

    kwargs["transformer_options"] = {**options, "optimized_attention_override": override}
    return forward(*args, **kwargs)


def sdpa_seam(extend: Extend, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch's `scaled_dot_product_attention`, which diffusers' default processors call."""
    with _ExtendSdpa(extend):
        return forward(*args, **kwargs)


class _ExtendSdpa(TorchFunctionMode):
    def __init__(self, extend: Extend) -> None:
        super().__init__()
        self._extend = extend

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            query, key, value, *rest = args
            args = (query, *self._extend(key, value, 2), *rest)  # [B, heads, tokens, size]
        return func(*args, **(kwargs or {}))
