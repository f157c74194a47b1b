"""Cuts ComfyUI's quantised weights without dequantising them."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ..layers.cuts import Cut

# One scale for the tensor or for each output, so that data can be cut anywhere.
_PLAIN_SCALES = {
    *("TensorCoreFP8Layout", "TensorCoreFP8E4M3Layout", "TensorCoreFP8E5M2Layout"),
    "TensorWiseINT8Layout",
}


def check_cut(name: str, weight: Any, cut: Cut) -> None:
    if not hasattr(weight, "_qdata"):
        return
    if weight._layout_cls not in _PLAIN_SCALES:
        kind = weight._layout_cls.removeprefix("TensorCore").removesuffix("Layout")
        raise ValueError(
            f"Tensor parallel cannot split {name}, which is stored as {kind}. "
            "Use an fp8, int8 or 16-bit file of this model, or another split."
        )
    block = weight._params.convrot_groupsize if getattr(weight._params, "convrot", False) else 1
    if cut.dim == 1 and any(span.start % block or span.stop % block for span in cut.spans):
        raise ValueError(
            f"Tensor parallel cannot split {name} at this degree: it is stored as ConvRot int8, "
            f"which rotates inputs in blocks of {block}, and a share would end inside one. "
            "Use another degree, or an fp8 file."
        )


def take(weight: Any, cut: Cut) -> Tensor:
    """`cut.take`, also for a `QuantizedTensor`, which would come out of indexing dequantised."""
    if not hasattr(weight, "_qdata"):
        return cut.take(weight)
    data, scale = cut.take(weight._qdata), weight._params.scale
    if cut.dim == 0 and scale is not None and scale.numel() > 1:
        scale = cut.take(scale)
    params = replace(weight._params, scale=scale, orig_shape=tuple(data.shape))
    return type(weight)(data, weight._layout_cls, params)


def stored_bytes(weight: Any, itemsize: int) -> int:
    """`itemsize` is what a plain weight takes for each value."""
    return weight._qdata.nbytes if hasattr(weight, "_qdata") else weight.numel() * itemsize
