"""ComfyUI's UNet: SD 1.5, SD 2, SDXL and their relatives."""

from typing import Any

from ..layers.attention import comfy_seam
from ..nested import Inputs, leaves
from .policy import Policy, of_class


def _self_attention(unet: Any) -> list[Any]:
    blocks: list[Any] = of_class(unet, "BasicTransformerBlock")
    return [block.attn1 for block in blocks if not block.disable_self_attn]


def _patches(unet: Any, inputs: Inputs) -> list[str]:
    options = inputs.get("transformer_options", {})
    patches = {**options.get("patches", {}), **options.get("patches_replace", {})}
    return [f"the model patch {name}" for name, entries in patches.items() if leaves(entries)]


COMFY_UNET = Policy(
    classes=("comfy.ldm.modules.diffusionmodules.openaimodel.UNetModel",),
    body=("input_blocks", "middle_block", "output_blocks", "out"),
    parts=(
        *("TimestepEmbedSequential", "ResBlock", "Downsample", "Upsample"),
        *("SpatialTransformer", "BasicTransformerBlock", "CrossAttention"),
    ),
    halvings=lambda unet: len(of_class(unet, "Downsample")),
    self_attention=_self_attention,
    seam=comfy_seam,
    timestep="timesteps",
    spatial_inputs=("control",),
    batch_obstacles=_patches,
    band_obstacles=_patches,
    unused_options=("sigmas", "sample_sigmas", "cond_or_uncond"),
)
