"""Has ComfyUI's loader build a model around the quantised weights of a GGUF file."""

from collections.abc import Mapping
from pathlib import Path
from typing import cast

import comfy.model_detection
import comfy.ops
import comfy.sd
import torch
from comfy.model_base import BaseModel
from torch import Tensor, nn

from ...overrides import Overrides
from ..setup import compute_dtype
from ..source import Source
from .patcher import GGUFPatcher
from .weight import GGUFWeight, values_of

_QUANTISED_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def load_quantised(
    source: Source,
    weights: dict[str, Tensor],
    options: Mapping[str, object],
    metadata: dict[str, str] | None,
) -> GGUFPatcher | None:
    """Return the model, or None if ComfyUI does not recognise one."""
    name = Path(source.path).name
    if source.dtype and not source.settled:
        raise ValueError(
            f"weight_dtype cannot change {name}, whose weights stay quantised as they are in the "
            "file. Set weight_dtype to default, and choose a smaller GGUF type to save memory."
        )
    stock_rename = comfy.model_detection.convert_diffusers_mmdit

    def refuse_diffusers_names(named: dict[str, Tensor], prefix: str) -> None:
        shapes = {key: torch.empty(weight.shape, device="meta") for key, weight in named.items()}
        if stock_rename(shapes, prefix) is not None:
            raise ValueError(
                f"{name} has diffusers' names for its weights. ComfyUI would join and reorder "
                "those, and they could not stay quantised. Use a GGUF file made for ComfyUI."
            )

    # These layers cast their weight to each input's dtype, and so ask for its values in that one.
    options = {**options, "custom_operations": comfy.ops.manual_cast}
    with Overrides() as overrides:
        overrides.set(comfy.model_detection, "convert_diffusers_mmdit", refuse_diffusers_names)
        stock = comfy.sd.load_diffusion_model_state_dict(weights, options, metadata)
    return stock and GGUFPatcher(stock.model, stock.load_device, stock.offload_device)


def fit_to_layers(
    model: BaseModel, weights: dict[str, Tensor], dtypes: dict[str, torch.dtype]
) -> None:
    """Make a GGUF file's `weights` what the denoiser's layers take, and correct their `dtypes`.

    Only linears and convolutions keep a quantised weight. Models read the others, such as norms,
    embeddings and modulation tables, without the layer that would apply a LoRA, and they are small.
    """
    # An older ComfyUI leaves gradients on. Torch could then not move a quantised weight.
    model.diffusion_model.requires_grad_(False)
    layers = dict(model.diffusion_model.named_modules(remove_duplicate=False))
    is_quantised = any(isinstance(weight, GGUFWeight) for weight in weights.values())
    for name, weight in weights.items():
        path, _, attribute = name.rpartition(".")
        if (layer := layers.get(path)) is None:
            continue
        casts = isinstance(layer, _QUANTISED_LAYERS) and hasattr(layer, "weight_function")
        keeps_blocks = isinstance(weight, GGUFWeight) and casts and attribute == "weight"
        # ComfyUI's dtype for weights may be fp8, and the file spares some linears on purpose.
        is_spared = is_quantised and casts and isinstance(layer, nn.Linear)
        # Some models keep a few layers in fp32.
        if (keeps_blocks or is_spared) and dtypes.get(name) != torch.float32:
            dtypes[name] = compute_dtype(model)
        if keeps_blocks:
            weights[name] = cast(GGUFWeight, weight).as_dtype(dtypes[name])
            continue
        weight, shape = values_of(weight), getattr(getattr(layer, attribute, None), "shape", ())
        # GGUF's own tools drop leading axes of length 1.
        is_squeezed = (1,) * (len(shape) - weight.ndim) + tuple(weight.shape) == tuple(shape)
        weights[name] = weight.view(shape) if is_squeezed else weight
