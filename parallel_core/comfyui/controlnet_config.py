"""Describes a ControlNet's network in the host, and builds it again in a worker.

ComfyUI tells neither which file a ControlNet came from nor the arguments that built it. So those
are read off the network, and then checked: they must give the same layers on the meta device.
"""

import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib import import_module
from typing import Any

import comfy.model_detection
import comfy.ops
import torch
from torch import nn

from ..overrides import Overrides
from ..policies.policy import class_name

# It has the network's "class", the dtype that it "cast"s its weights to, and its own arguments.
Config = dict[str, Any]

UNET = "comfy.cldm.cldm.ControlNet"


@dataclass(frozen=True)
class Recipe:
    """What it takes to run one class of network outside ComfyUI. Each function is given one.

    Attributes:
        arguments: Returns the arguments that build it, but for its dtype and operations.
        owner: The class in `comfy.controlnet` that ComfyUI's loader puts it in.
        hint_layer: Names the layer that encodes a hint of pixels, if it has one.
        copied_layers: Maps each layer that its owner fills before a run to the denoiser's layer
            from which the weights come.
        denoiser_argument: The argument in which its forward takes the denoiser, if it does.
    """

    arguments: Callable[[Any], Config]
    owner: str = "ControlNet"
    hint_layer: Callable[[Any], str | None] = lambda _: None
    copied_layers: Callable[[Any], dict[str, str]] = lambda _: {}
    denoiser_argument: str | None = None


def _detected(network: nn.Module) -> Config:
    return comfy.model_detection.detect_unet_config(network.state_dict(), "") or {}


def _unet(network: Any) -> Config:
    return _detected(network) | {
        "num_heads": network.num_heads,
        "num_head_channels": network.num_head_channels,
        "hint_channels": network.input_hint_block[0].in_channels,
        "union_controlnet_num_control_type": getattr(network, "num_control_type", None),
    }


def _flux(network: Any) -> Config:
    return asdict(network.params) | {
        "latent_input": network.latent_input,
        "num_union_modes": network.num_union_modes,
        "mistoline": network.mistoline,
        "control_latent_channels": network.pos_embed_input.in_features // 4,
    }


def _flux_hint_layer(network: Any) -> str | None:
    if network.latent_input:
        return None
    return "input_cond_block" if network.mistoline else "input_hint_block"


def _qwen_heads(block: Any) -> Config:
    return {name: getattr(block, name) for name in ("num_attention_heads", "attention_head_dim")}


def _qwen(network: Any) -> Config:
    return _qwen_heads(network.transformer_blocks[0]) | {
        "patch_size": network.patch_size,
        "in_channels": network.in_channels,
        "out_channels": network.out_channels,
        "num_layers": len(network.transformer_blocks),
        "joint_attention_dim": network.txt_in.in_features,
        "axes_dims_rope": list(network.pe_embedder.axes_dim),
        "extra_condition_channels": network.controlnet_x_embedder.in_features - network.in_channels,
    }


def _qwen_fun(network: Any) -> Config:
    return _qwen_heads(network.control_blocks[0]) | {
        "control_in_features": network.control_img_in.in_features,
        "inner_dim": network.control_img_in.out_features,
        "num_control_blocks": len(network.control_blocks),
        "main_model_double": network.main_model_double,
        "injection_layers": network.injection_layers,
    }


def _sd3(network: Any) -> Config:
    return _detected(network) | {
        "num_blocks": len(network.joint_blocks),
        "control_latent_channels": network.pos_embed_input.proj.in_channels,
    }


def _sd35(network: Any) -> Config:
    attention = network.transformer_blocks[0].attn
    pooled = network.orig_y_embedder if network.double_y_emb else network.y_embedder
    return {
        "img_size": None,
        "device": None,
        "patch_size": network.patch_size,
        "in_chans": network.x_embedder.proj.in_channels,
        "attention_head_dim": attention.head_dim,
        "num_attention_heads": attention.num_heads,
        "adm_in_channels": pooled.mlp[0].in_features,
        "num_layers": len(network.transformer_blocks),
        "main_model_double": network.main_model_double,
        "double_y_emb": network.double_y_emb,
    }


def _sd35_copied_layers(network: Any) -> dict[str, str]:
    if network.double_y_emb:
        return {"orig_y_embedder": "y_embedder"}
    return {"x_embedder": "x_embedder"}


RECIPES = {
    UNET: Recipe(_unet),
    "comfy.ldm.flux.controlnet.ControlNetFlux": Recipe(_flux, hint_layer=_flux_hint_layer),
    "comfy.ldm.qwen_image.controlnet.QwenImageControlNetModel": Recipe(_qwen),
    "comfy.ldm.qwen_image.controlnet.QwenImageFunControlNetModel": Recipe(
        _qwen_fun, "QwenFunControlNet", denoiser_argument="base_model"
    ),
    "comfy.cldm.mmdit.ControlNet": Recipe(_sd3),
    "comfy.cldm.dit_embedder.ControlNetEmbedder": Recipe(
        _sd35, "ControlNetSD35", copied_layers=_sd35_copied_layers
    ),
}


def config_of(network: nn.Module, cast: torch.dtype | None) -> Config:
    """In the host, return what `build` needs to make the same network, or {} if it cannot."""
    name = class_name(network)
    try:
        config = RECIPES[name].arguments(network)
        config |= {"class": name, "dtype": network.dtype, "cast": cast}
        rebuilt = build(config)
    except (TypeError, ValueError, LookupError, AttributeError, AssertionError):
        return {}  # The class is unknown, or this ComfyUI builds it otherwise.
    # Detection gives a UNet some settings that differ from its loader's, and change no result.
    is_alike = name == UNET or _has_settings_of(network, rebuilt)
    return config if is_alike and _structure(rebuilt) == _structure(network) else {}


def build(config: Config) -> nn.Module:
    """Build the network on the meta device."""
    arguments = dict(config)
    name, cast = arguments.pop("class"), arguments.pop("cast")
    module, _, own_name = name.rpartition(".")
    # ComfyUI's loaders let only a UNet's ControlNet multiply in fp8.
    operations = comfy.ops.pick_operations(config["dtype"], cast, disable_fast_fp8=name != UNET)
    with torch.device("meta"), Overrides() as overrides:
        if paging := sys.modules.get("comfy.memory_management"):
            overrides.set(paging, "aimdo_enabled", False)  # Otherwise linears have no parameters.
        return getattr(import_module(module), own_name)(**arguments, operations=operations).eval()


def weights_of(network: nn.Module) -> dict[str, torch.Tensor]:
    """Return all tensors that come from the file. SD3's table of positions is a buffer."""
    return {**dict(network.named_parameters()), **dict(network.named_buffers())}


def _structure(network: nn.Module) -> list[object]:
    """Return all that must be equal for two networks to compute alike with equal weights."""
    layers = [
        (
            name,
            type(layer).__name__,
            [getattr(layer, key, None) for key in ("heads", "attn_precision")],
        )
        for name, layer in network.named_modules()
    ]
    # A dict has no order to compare. Under dynamic VRAM a linear's weights are in the file's order.
    return [*layers, {name: weight.shape for name, weight in weights_of(network).items()}]


def _has_settings_of(network: nn.Module, rebuilt: nn.Module) -> bool:
    """Whether each number, switch and text in `rebuilt` is the same in `network`."""
    return all(
        getattr(layer, name, value) == value
        for layer, other in zip(network.modules(), rebuilt.modules(), strict=False)
        for name, value in vars(other).items()
        if isinstance(value, int | float | str) and name != "training"
    )
