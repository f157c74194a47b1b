"""Loads, cuts and moves ComfyUI's quantised weights without dequantising them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor, nn

from ..layers.tensor.shard_spec import ShardSpec
from ..layers.tensor.sharding import INPUT_GROUP

if TYPE_CHECKING:
    from comfy.quant_ops import QuantizedTensor

_E4M3 = torch.float8_e4m3fn
# These layouts have one scale for the tensor or for each output, so they can be cut anywhere.
_PLAIN_SCALES = {
    *("TensorCoreFP8Layout", "TensorCoreFP8E4M3Layout", "TensorCoreFP8E5M2Layout"),
    "TensorWiseINT8Layout",
}


def _is_quantised(weight: Tensor) -> "TypeGuard[QuantizedTensor]":
    return hasattr(weight, "_qdata")


def _is_early(weight: Tensor) -> bool:
    """Whether it has ComfyUI's first format: fp8 with one scale, which a dict holds."""
    return hasattr(weight, "_layout_type")


def _rotation_group(weight: Tensor | None) -> int:
    """Return how many input channels ConvRot rotates together, or 1 for any other format."""
    params = getattr(weight, "_params", None)
    return params.convrot_groupsize if params and getattr(params, "convrot", False) else 1


def note_rotation_groups(model: nn.Module) -> None:
    """Tell tensor parallel where it may cut the inputs of each ConvRot layer of a loaded model."""
    for layer in model.modules():
        if (group := _rotation_group(layer._parameters.get("weight"))) > 1:
            setattr(layer, INPUT_GROUP, group)


def check_cut(name: str, weight: Tensor, spec: ShardSpec) -> None:
    """Raise ValueError if the weight's format does not allow the shard that `spec` describes."""
    if not _is_quantised(weight) or _is_early(weight):
        return
    if weight._layout_cls not in _PLAIN_SCALES:
        kind = weight._layout_cls.removeprefix("TensorCore").removesuffix("Layout")
        raise ValueError(
            f"Tensor parallel cannot split {name}, which is stored as {kind}. "
            "Use an fp8, int8 or 16-bit file of this model, or another split."
        )
    block = _rotation_group(weight)
    if spec.dim == 1 and any(span.start % block or span.stop % block for span in spec.spans):
        raise ValueError(
            f"Tensor parallel cannot split {name}: it is stored as ConvRot int8, which rotates "
            f"inputs in groups of {block}, and this layer's parts end inside one. "
            "Use an fp8 file, or another split."
        )


def take(weight: Tensor, spec: ShardSpec) -> Tensor:
    """Copy a shard out of a weight. Plain indexing would dequantise a `QuantizedTensor`."""
    if not _is_quantised(weight):
        return spec.take(weight)
    data = spec.take(weight._qdata)
    if _is_early(weight):
        return type(weight)(data, weight._layout_type, {**weight._layout_params})
    scale = weight._params.scale
    if spec.dim == 0 and scale is not None and scale.numel() > 1:
        scale = spec.take(scale)
    params = replace(weight._params, scale=scale, orig_shape=tuple(data.shape))
    return type(weight)(data, weight._layout_cls, params)


def stored(weight: Tensor) -> Tensor:
    """Return the tensor that takes up the memory."""
    return getattr(weight, "_qdata", weight)


def placed_bytes(weight: Tensor, dtype: torch.dtype) -> int:
    """Return the size that the weight will have once it has been `moved` to `dtype`."""
    data = stored(weight)
    return weight.numel() * dtype.itemsize if data is weight else data.nbytes


def moved(weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Move a weight to `device`, and convert it as the stock loader would have."""
    if _is_early(weight):
        return weight.to(device)
    # Given a device and a dtype at once, a QuantizedTensor would dequantise itself.
    weight = weight.to(device).to(dtype)
    if _is_quantised(weight) and "E4M3" in weight._layout_cls and weight._qdata.dtype != _E4M3:
        return type(weight)(weight._qdata.to(_E4M3), weight._layout_cls, weight._params)
    return weight


@contextmanager
def unconverted(
    model: nn.Module, weights: dict[str, Tensor], dtypes: dict[str, torch.dtype]
) -> Iterator[None]:
    """Keep the linears of a quantised file from copying their weights as they load them.

    They would convert plain weights to the compute dtype, which goes into `dtypes` instead, and
    scaled e5m2 to e4m3. `moved` does both later, for a rank's shard alone.
    """
    relabelled: dict[Any, Tensor] = {}
    for name, layer in model.named_modules():
        key, settings = f"{name}.weight", getattr(layer, "factory_kwargs", None)
        if settings is None or key not in weights:
            continue
        description = weights.get(f"{name}.comfy_quant")
        if description is None:
            dtypes[key], settings["dtype"] = settings["dtype"], weights[key].dtype
        elif weights[key].dtype == torch.float8_e5m2 and b"e4m3" in bytes(description.tolist()):
            relabelled[layer], weights[key] = weights[key], weights[key].view(_E4M3)
    yield
    for layer, data in relabelled.items():
        layer.weight._qdata = data
