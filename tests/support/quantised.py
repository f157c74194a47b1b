"""Writes a small transformer in each of ComfyUI's quantised formats."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import random_models
from environment import comfyui_has
from support.audio_video import AV_WORKFLOWS
from support.server import NARROW_FLUX
from support.workflows import workflow_of

FLUX = workflow_of("flux-small")
# HunyuanVideo has the same blocks as Flux, and stands in where the small Flux cannot be loaded.
BLOCKS = FLUX if NARROW_FLUX else workflow_of("hunyuan-small")


def described(**settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def scaled_fp8(weight, dtype=torch.float8_e4m3fn):
    scale = weight.abs().max() / 448
    return {"weight": (weight / scale).to(dtype), "scale_weight": scale}


def mixed_fp8(weight):
    data, scale = scaled_fp8(weight).values()
    return {"weight": data, "weight_scale": scale, "comfy_quant": described(format="float8_e4m3fn")}


def packed(weight, layout, **options):
    random_models.import_comfy()
    if not comfyui_has("comfy/quant_ops.py", layout):
        pytest.skip(f"this ComfyUI has no {layout}")
    from comfy.quant_ops import QuantizedTensor

    return QuantizedTensor.from_float(weight, layout, **options)


def int8(weight, **settings):
    tensor = packed(weight, "TensorWiseINT8Layout", per_channel=True, **settings)
    description = described(format="int8_tensorwise", **settings)
    return {**tensor.state_dict("weight"), "comfy_quant": description}


def in_layout(layout, name, weight):
    return {**packed(weight, layout).state_dict("weight"), "comfy_quant": described(format=name)}


def nvfp4(weight):
    return in_layout("TensorCoreNVFP4Layout", "nvfp4", weight)


def smoothed_nvfp4(weight):
    """As ModelOpt writes it: the layer scales each input channel, and the weight undoes that."""
    scales = torch.linspace(0.5, 2, weight.shape[1])
    return nvfp4(weight / scales) | {"pre_quant_scale": scales}


FORMATS = {
    "scaled fp8": scaled_fp8,
    "scaled e5m2": lambda weight: scaled_fp8(weight, torch.float8_e5m2),
    "mixed fp8": mixed_fp8,
    "int8": int8,
    "convrot": lambda weight: int8(weight, convrot=True),
    "nvfp4": nvfp4,
    "smoothed nvfp4": smoothed_nvfp4,
    "mxfp8": lambda weight: in_layout("TensorCoreMXFP8Layout", "mxfp8", weight),
    "w4a4": lambda weight: in_layout("TensorCoreConvRotW4A4Layout", "convrot_w4a4", weight),
}


def quantised(server, kind, workflow=BLOCKS):
    """Return `workflow` with a model that has its blocks' matrices in that format."""
    name = f"diffusion_models/{workflow.family} {kind}.safetensors"
    if not (server.models / name).exists():
        weights = load_file(server.models / server.file(workflow.family))
        for key in [k for k, w in weights.items() if "blocks" in k and w.ndim == 2]:
            is_plain = "txt_mlp" in key if kind == "mixed fp8" else "adaln_proj" in key
            if not is_plain:
                parts = FORMATS[kind](weights.pop(key).float())
                weights |= {key.removesuffix("weight") + part: t for part, t in parts.items()}
        if kind.startswith("scaled"):
            weights["scaled_fp8"] = torch.zeros(0, dtype=torch.float8_e4m3fn)
        metadata = {}
        # An older ComfyUI reads the formats from the file's metadata.
        if kind == "mixed fp8" and not comfyui_has("comfy/ops.py", "comfy_quant"):
            layers = [key.rpartition(".")[0] for key in weights if key.endswith("comfy_quant")]
            formats = {layer: {"format": "float8_e4m3fn"} for layer in layers}
            metadata["_quantization_metadata"] = json.dumps({"layers": formats})
            weights = {key: value for key, value in weights.items() if "comfy_quant" not in key}
        save_file(weights, server.models / name, metadata)
    return workflow.but(file=name)


def check_convrot_minimax(server, *split, lora=None, bound=1.25):
    """Video and audio must be as close to the unquantised model's as those of stock's int8 are.

    They cannot equal stock's, since int8 kernels round the activations, and each rank its own.
    `bound` is how many times as far they may be.
    """
    plain = AV_WORKFLOWS["minimax, keyframes"].but(family="minimax-wide", lora=lora)
    workflow = quantised(server, "convrot", plain)
    latents = (server.stock(plain), server.stock(workflow), server.sample(workflow, *split))
    for exact, stock, ours in zip(*latents, strict=True):
        assert (ours - exact).norm() < bound * (stock - exact).norm() < 0.1 * exact.norm()
