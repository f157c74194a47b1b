"""Loaders as other packs write them, and nodes that change a loaded model's weights."""

import comfy.ops
import comfy.sd
import comfy.utils
import folder_paths
import torch
from torch import nn

from .basics import node

_LAYER = "blocks.0.ffn.0"  # The small Wan has this.


def _read_model(settings, path, extra=None, **_):
    weights, metadata = comfy.utils.load_torch_file(path, return_metadata=True)
    if extra:
        weights |= comfy.utils.load_torch_file(extra)
    if settings["quirk"] == "rounds":
        weights = {key: value.to(torch.float8_e4m3fn).float() for key, value in weights.items()}
    elif settings["quirk"] == "drops a block":
        weights = {key: value for key, value in weights.items() if "blocks.1." not in key}
    options = {"dtype": torch.float8_e4m3fn} if settings["small"] else {}
    if settings["quirk"] == "own layers":
        options["custom_operations"] = type("Operations", (comfy.ops.manual_cast,), {})
    model = comfy.sd.load_diffusion_model_state_dict(weights, options, metadata)
    model.cached_patcher_init = (_read_model, (settings, path, extra))
    return model


@node(("MODEL",), name="STRING", small="BOOLEAN", quirk="STRING")
def PackLoader(name, small, quirk):
    """Like KJNodes' loader, record a function of the pack, with arguments in its own order."""
    folder = f"{folder_paths.models_dir}/diffusion_models"
    path = f"{folder}/../../{name}" if quirk == "outside" else f"{folder}/{name}"
    extra = f"{folder}/extra.safetensors" if quirk == "second file" else None
    return (_read_model({"small": small, "quirk": quirk}, path, extra),)


@node(("MODEL",), model="MODEL", how="STRING")
def EditsWeights(model, how):
    layer, model = model.model.diffusion_model.get_submodule(_LAYER), model.clone()
    if how == "in place":
        layer.weight.data.mul_(1.5)
    elif how == "last rows":
        layer.weight.data[-len(layer.weight) // 4 :].zero_()
    elif how == "loaded":
        layer.load_state_dict({key: 1.5 * value for key, value in layer.state_dict().items()})
    elif how == "swap":
        layer.weight = nn.Parameter(1.5 * layer.weight.float(), requires_grad=False)
    elif how == "drop":
        layer.bias = None
    elif how == "move":  # This is what a node does that takes a layer to the GPU to call it.
        layer.weight.data = layer.weight.data.clone()
    elif how == "rebuild":
        weights = {k: 1.1 * v for k, v in model.model.diffusion_model.state_dict().items()}
        model.model = comfy.sd.load_diffusion_model_state_dict(weights).model
    return (model,)


@node((), output=True, model="MODEL", nonce="INT")
def EditsWeightsAside(model, nonce):
    """Change a loader's model in another branch of the workflow."""
    model.model.diffusion_model.get_submodule(_LAYER).weight.data.mul_(1.5)
    return {"ui": {}}
