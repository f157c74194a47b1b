"""Tiny UNets of the three supported classes, with one calling convention."""

from dataclasses import dataclass

import torch

import random_models
from families import FAMILIES

_COMMON = {"in_channels": 4, "out_channels": 4, "layers_per_block": 1, "norm_num_groups": 4}
_DIFFUSERS = {
    "conditional": {
        **{"block_out_channels": (16, 32, 32), "cross_attention_dim": 12, "attention_head_dim": 4},
        "down_block_types": ("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
    },
    "unconditional": {
        **{"block_out_channels": (16, 32, 32), "downsample_padding": 0},
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    },
}
SMALL_COMFY = {
    **{"model_channels": 32, "context_dim": 12, "num_heads": 2, "channel_mult": [1, 2, 2]},
    **{"num_res_blocks": [1, 1, 1], "transformer_depth": [1, 1, 0]},
    "transformer_depth_output": [1, 1, 1, 1, 0, 0],
}


def build(kind, **changes):
    """Build a UNet of that kind. Every kind halves the image twice."""
    if kind == "comfy":
        random_models.import_comfy()
        from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

        model = UNetModel(**FAMILIES["sd15-small"].config | SMALL_COMFY | changes)
    else:
        import diffusers

        model_class = (
            diffusers.UNet2DConditionModel if kind == "conditional" else diffusers.UNet2DModel
        )
        model = model_class(**_COMMON | _DIFFUSERS[kind] | changes)
    model.load_state_dict(random_models.random_weights(model.state_dict(), dtype=torch.float32))
    return model.eval().requires_grad_(False)


@dataclass
class Prompt:
    x: torch.Tensor
    context: torch.Tensor

    def __call__(self, model, timestep=500, **more):
        if type(model).__name__ == "UNetModel":
            timesteps = torch.full((len(self.x),), float(timestep))
            return model(self.x, timesteps, self.context, transformer_options={}, **more)
        if type(model).__name__ == "UNet2DModel":
            return model(self.x, timestep, **more).sample
        return model(self.x, timestep, self.context, return_dict=False, **more)[0]

    def moved(self, amount):
        return Prompt(self.x + amount * self.x.flip(-1, -2), self.context)


def prompt(batch=2, height=16, width=8, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(batch, 4, height, width, generator=generator)
    # This ramp makes the bands differ in their statistics.
    x += torch.linspace(-1, 2, height)[:, None]
    return Prompt(x.to(dtype), torch.randn(batch, 5, 12, generator=generator).to(dtype))
