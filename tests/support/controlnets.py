"""Small ControlNets for transformers: as networks, and as files that the stock loader takes."""

import importlib
from dataclasses import asdict
from typing import NamedTuple

import torch
from safetensors.torch import save_file

import random_models
from environment import comfyui_has

_FLUX = "comfy.ldm.flux.controlnet.ControlNetFlux"
_QWEN = "comfy.ldm.qwen_image.controlnet.QwenImageControlNetModel"
_FUN = "comfy.ldm.qwen_image.controlnet.QwenImageFunControlNetModel"
_SD3, _SD35 = "comfy.cldm.mmdit.ControlNet", "comfy.cldm.dit_embedder.ControlNetEmbedder"


class Kind(NamedTuple):
    """`arguments` are those that do not follow from the denoiser."""

    name: str
    arguments: dict
    hint_channels: int = 16  # With 3, the hint is pixels.


def _latent_input(channels, **more):
    arguments = {"latent_input": True, "control_latent_channels": channels}
    return Kind(_FLUX, arguments | more, channels)


KINDS = {
    "xlabs": Kind(_FLUX, {"depth": 2, "depth_single_blocks": 0}, 3),
    "mistoline": Kind(_FLUX, {"depth": 1, "depth_single_blocks": 1, "mistoline": True}, 3),
    "union": _latent_input(16, depth=1, depth_single_blocks=3, num_union_modes=4),
    "flux inpainting": _latent_input(17, depth=2, depth_single_blocks=0),
    "qwen": Kind(_QWEN, {}),
    "qwen fun": Kind(_FUN, {"injection_layers": (0, 1)}),
    "sd3": Kind(_SD3, {"num_blocks": 2}),
    "sd3 inpainting": Kind(_SD3, {"num_blocks": 2, "control_latent_channels": 17}, 17),
    "sd35": Kind(_SD35, {"double_y_emb": False}),
    "sd35 large": Kind(_SD35, {"double_y_emb": True}),
}
if not comfyui_has("comfy/ldm/qwen_image/controlnet.py", "QwenImageFunControlNetModel"):
    del KINDS["qwen fun"]


def _fitting(name, denoiser):
    """Return the arguments that make a ControlNet of this class as wide as its denoiser."""
    if name == _FLUX:
        return asdict(denoiser.params)
    if name in (_QWEN, _FUN):
        block = denoiser.transformer_blocks[0]
        heads = {key: getattr(block, key) for key in ("num_attention_heads", "attention_head_dim")}
        depth = len(denoiser.transformer_blocks)
        if name == _FUN:
            return heads | {"num_control_blocks": depth, "inner_dim": denoiser.inner_dim}
        return heads | {"num_layers": depth, "axes_dims_rope": denoiser.pe_embedder.axes_dim}
    if name == _SD3:
        return dict(random_models.FAMILIES["sd3-small"].config)
    sizes = {"img_size": None, "patch_size": 2, "in_chans": 16, "adm_in_channels": 2048}
    depths = {"num_layers": 3, "main_model_double": denoiser.depth}
    return sizes | depths | {"attention_head_dim": 64, "num_attention_heads": denoiser.num_heads}


def build(kind, denoiser, seed=1, dtype=torch.float32, **changes):
    """Return a ControlNet's network with seeded weights. `denoiser` may be on the meta device."""
    random_models.import_comfy()
    import comfy.ops

    name, arguments, _ = KINDS[kind]
    module, _, own_name = name.rpartition(".")
    network = getattr(importlib.import_module(module), own_name)(
        **_fitting(name, denoiser) | arguments | changes,
        **{"dtype": dtype, "device": "meta", "operations": comfy.ops.disable_weight_init},
    )
    weights = random_models.random_weights(network.state_dict(), seed, dtype)
    network.load_state_dict(weights, assign=True)
    return network.eval().requires_grad_(False)


def arguments_for(kind, inputs, seed=0):
    """Return what ComfyUI gives this ControlNet in a call whose denoiser gets `inputs`."""
    name, _, channels = KINDS[kind]
    x, timestep = list(inputs.values())[:2]
    sides = [8 * side if channels == 3 else side for side in x.shape[2:]]
    hint = torch.randn(1, channels, *sides, generator=torch.Generator().manual_seed(seed))
    arguments = {"x": x, "hint": hint, "timesteps": timestep, "context": inputs["context"]}
    if name == _FUN:  # Its forward does not broadcast a hint.
        arguments["hint"] = hint.expand(len(x), *hint.shape[1:])
    if kind == "union":
        arguments["control_type"] = [2]
    return arguments | {key: inputs[key] for key in ("y", "guidance") if key in inputs}


def write(path, kind, family):
    """Write a ControlNet for a family of `families.py`, under the names that its makers use."""
    network = build(kind, random_models.build(family), dtype=torch.float16)
    import comfy.utils

    weights, name = network.state_dict(), KINDS[kind].name
    if name == _SD3:
        sizes = {"depth": network.depth, "num_blocks": len(network.joint_blocks)}
        weights = _renamed(weights, comfy.utils.mmdit_to_diffusers(sizes))
    elif name == _FLUX and network.latent_input:
        weights = _renamed(weights, comfy.utils.flux_to_diffusers(asdict(network.params)))
    elif name == _FLUX:
        weights = {key.replace("_norm.weight", "_norm.scale"): w for key, w in weights.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: weight.clone() for key, weight in weights.items()}, path)


def _renamed(weights, names):
    """`names` maps a key of diffusers to ComfyUI's, or to that and a slice of the weight."""
    renamed, used = {}, set()
    for theirs, place in names.items():
        ours, span = (place, None) if isinstance(place, str) else place[:2]
        if ours in weights:
            renamed[theirs] = weights[ours].narrow(*span) if span else weights[ours]
            used.add(ours)
    return renamed | {key: weight for key, weight in weights.items() if key not in used}
