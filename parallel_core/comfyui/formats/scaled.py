"""ComfyUI's `QuantizedTensor`s with one scale for the tensor or for each output: fp8 and int8."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...layers.tensor.shard_spec import ShardSpec
from .base import WeightFormat

# This stands for ComfyUI's class, which differs between releases. Plain indexing dequantises it.
QuantizedTensor = Any

_E4M3 = torch.float8_e4m3fn


class EarlyFP8(WeightFormat):
    """ComfyUI's first format: fp8 with one scale, which a dict holds."""

    def recognises(self, weight: Tensor) -> bool:
        return hasattr(weight, "_layout_type")

    def name(self, weight: Tensor) -> str:
        return "scaled fp8"

    def moved(self, weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        return weight.to(device)

    def take(self, weight: QuantizedTensor, spec: ShardSpec) -> Tensor:
        data = spec.take(weight._qdata)
        return type(weight)(data, weight._layout_type, {**weight._layout_params})


class Layout(WeightFormat):
    """A format that ComfyUI knows by the name of its layout's class."""

    layouts: tuple[str, ...] = ()

    def recognises(self, weight: Tensor) -> bool:
        return getattr(weight, "_layout_cls", None) in self.layouts

    def name(self, weight: QuantizedTensor) -> str:
        return weight._layout_cls.removeprefix("TensorCore").removesuffix("Layout")


class OtherLayout(Layout):
    """Any layout that no other format knows. Its weights can be moved and streamed, but not cut."""

    def recognises(self, weight: Tensor) -> bool:
        return hasattr(weight, "_layout_cls")

    def obstacle(self, weight: Tensor, spec: ShardSpec) -> str:
        return "which it cannot cut"


class Scaled(Layout):
    """These can be cut anywhere, except within the groups of inputs that ConvRot rotates."""

    layouts = (
        *("TensorCoreFP8Layout", "TensorCoreFP8E4M3Layout", "TensorCoreFP8E5M2Layout"),
        "TensorWiseINT8Layout",
    )

    def name(self, weight: Tensor) -> str:
        return "ConvRot int8" if self.input_group(weight) > 1 else super().name(weight)

    def moved(self, weight: QuantizedTensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        # Given a device and a dtype at once, a QuantizedTensor would dequantise itself.
        weight = weight.to(device).to(dtype)
        if "E4M3" in weight._layout_cls and weight._qdata.dtype != _E4M3:
            return type(weight)(weight._qdata.to(_E4M3), weight._layout_cls, weight._params)
        return weight

    def input_group(self, weight: QuantizedTensor) -> int:
        params = weight._params
        return params.convrot_groupsize if getattr(params, "convrot", False) else 1

    def obstacle(self, weight: Tensor, spec: ShardSpec) -> str | None:
        group = self.input_group(weight)
        if spec.dim == 1 and any(span.start % group or span.stop % group for span in spec.spans):
            return (
                f"which rotates inputs in groups of {group}, and this layer's parts end inside one"
            )
        return None

    def take(self, weight: QuantizedTensor, spec: ShardSpec) -> Tensor:
        data, scale = spec.take(weight._qdata), weight._params.scale
        if spec.dim == 0 and scale is not None and scale.numel() > 1:
            scale = spec.take(scale)
        params = replace(weight._params, scale=scale, orig_shape=tuple(data.shape))
        return type(weight)(data, weight._layout_cls, params)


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
