"""A stand-in for nodes that use a denoiser's layers themselves, as pose and depth nodes do."""

import comfy.model_management
import torch

from .basics import node


@node(("LATENT",), model="MODEL", layer="STRING", width="INT")
def CallLayer(model, layer, width):
    comfy.model_management.load_model_gpu(model)
    features = torch.randn(1, 3, width, generator=torch.Generator().manual_seed(0))
    return ({"samples": model.model.diffusion_model.get_submodule(layer)(features)},)
