"""For ControlNets that run some of the denoiser's own layers, in the host.

The host's weights are views of the file. For a run, those layers get real ones, with their LoRAs.
"""

from collections.abc import Mapping
from typing import Any

import comfy.model_patcher
import torch

from ...parallel_core.comfyui import quantised
from ...parallel_core.overrides import Overrides
from .controlnet import controls_of

_PREFIX = "diffusion_model."
_BORROWED = {
    "ControlLora": ("input_blocks.", "middle_block.", "time_embed.", "label_emb."),
    "ControlNetSD35": ("x_embedder.", "y_embedder."),
    "QwenFunControlNet": ("img_in.", "txt_in.", "txt_norm.", "time_text_embed."),
}


def lend(patcher: Any, conds: Mapping[str, Any], lent: Overrides) -> None:
    """Undoing `lent` takes the weights back."""
    kinds = {
        kind.__name__ for control in controls_of(conds.values()) for kind in type(control).__mro__
    }
    prefixes = tuple(prefix for kind in kinds for prefix in _BORROWED.get(kind, ()))
    if not prefixes:
        return
    denoiser, device = patcher.model.diffusion_model, patcher.load_device
    weights = {n: w for n, w in denoiser.named_parameters() if n.startswith(prefixes)}
    patcher.remote.host.comfy.make_room(
        [str(device)], sum(weight.nbytes for weight in weights.values())
    )
    stock = comfy.model_patcher.ModelPatcher(patcher.model, device, device)
    stock.patches, stock.backup = patcher.patches, dict.fromkeys(patcher.patches)  # no backups
    for name, weight in weights.items():
        path, _, attribute = name.rpartition(".")
        layer = denoiser.get_submodule(path)
        lent.set(layer, "_parameters", dict(layer._parameters))
        real = quantised.moved(weight, device, patcher.remote.dtypes.get(name, weight.dtype))
        setattr(layer, attribute, torch.nn.Parameter(real, requires_grad=False))
        if _PREFIX + name in patcher.patches:
            stock.patch_weight_to_device(_PREFIX + name, device)
