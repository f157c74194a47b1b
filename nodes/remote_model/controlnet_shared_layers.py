"""Serves ControlNets that run some of the denoiser's own layers, in the host.

The host's weights are views of the file. For a run, those layers get real ones, with their LoRAs.
"""

import torch
from comfy.model_patcher import ModelPatcher

from ...parallel_core.comfyui.formats import format_of
from ...parallel_core.overrides import Overrides
from ...parallel_core.policies.comfy_host import CONTROLNET_SHARED_LAYERS
from .comfy_adapter import ComfyAdapter
from .comfy_types import CondsByPrompt
from .controlnet import controlnets_of
from .outside_forward import mark_as_real

_PREFIX = "diffusion_model."


def load_shared_layers(
    comfy: ComfyAdapter, patcher: ModelPatcher, conds: CondsByPrompt, overrides: Overrides
) -> None:
    """Put those layers' weights on the host's device, until `overrides` is undone."""
    classes = {base.__name__ for c in controlnets_of(conds.values()) for base in type(c).__mro__}
    prefixes = tuple(p for name in classes for p in CONTROLNET_SHARED_LAYERS.get(name, ()))
    if not prefixes:
        return
    denoiser, device = patcher.model.diffusion_model, patcher.load_device
    weights = {n: w for n, w in denoiser.named_parameters() if n.startswith(prefixes)}
    comfy.free_memory([str(device)], sum(weight.nbytes for weight in weights.values()))
    # A stock patcher applies the LoRAs. It makes no backup of a key that seems to have one.
    stock = ModelPatcher(patcher.model, device, device)
    stock.patches, stock.backup = patcher.patches, dict.fromkeys(patcher.patches)
    for name, weight in weights.items():
        path, _, attribute = name.rpartition(".")
        layer = denoiser.get_submodule(path)
        overrides.set(layer, "_parameters", dict(layer._parameters))
        dtype = patcher.remote.dtypes.get(name, weight.dtype)
        real = format_of(weight).moved(weight, device, dtype)
        setattr(layer, attribute, torch.nn.Parameter(real, requires_grad=False))
        if _PREFIX + name in patcher.patches:
            stock.patch_weight_to_device(_PREFIX + name, device)
        mark_as_real(getattr(layer, attribute))
