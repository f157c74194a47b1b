"""diffusers' `UNet2DConditionModel` and `UNet2DModel`."""

from dataclasses import replace
from typing import Any

from torch import nn

from ..layers.diffusers_seams import sdpa_seam
from ..nested import Inputs
from .banding import Banding
from .diffusers_parts import ATTENTION, FEED_FORWARD, PLAIN_PROCESSORS, RESIDUAL, processors
from .policy import Policy, of_class


def _self_attention(unet: Any) -> list[nn.Module]:
    blocks = (*unet.down_blocks, *filter(None, [unet.mid_block]), *unet.up_blocks)
    layers = [layer for block in blocks for layer in of_class(block, "Attention")]
    return [layer for layer in layers if not layer.is_cross_attention]


def _prepadded(unet: nn.Module) -> dict[nn.Module, int]:
    downsamplers = of_class(unet, "Downsample2D")
    # A LoRA's first convolution reads the same input as the one that it wraps.
    return {
        conv: 1
        for downsampler in downsamplers
        if downsampler.use_conv and downsampler.padding == 0
        for conv in downsampler.modules()
        if getattr(conv, "stride", None) == (2, 2)
    }


def _whole_image_features(unet: Any, inputs: Inputs) -> list[str]:
    extras = (inputs.get("cross_attention_kwargs") or {}).items()
    found = [name for name, value in extras if name != "scale" and value is not None]
    if inputs.get("attention_mask") is not None:
        found.append("attention_mask")
    if any(getattr(block, "s1", None) for block in unet.up_blocks):
        found.append("FreeU")
    return found


_BANDING = Banding(
    body=("conv_in", "down_blocks", "mid_block", "up_blocks", "conv_norm_out", "conv_out"),
    parts=(
        *("DownBlock2D", "AttnDownBlock2D", "CrossAttnDownBlock2D", "Downsample2D"),
        *("UpBlock2D", "AttnUpBlock2D", "CrossAttnUpBlock2D", "Upsample2D"),
        *("UNetMidBlock2D", "UNetMidBlock2DCrossAttn", "ResnetBlock2D", "AvgPool2d"),
        *("ResnetDownsampleBlock2D", "ResnetUpsampleBlock2D", "DoraLinearLayer"),
        *("Transformer2DModel", "BasicTransformerBlock", "Attention", *PLAIN_PROCESSORS),
    ),
    halvings=lambda unet: len(of_class(unet, "Downsample2D")),
    self_attention=_self_attention,
    seam=sdpa_seam,
    resamplers={"Downsample2D": 1, "Upsample2D": -1},
    # Halving that rounds down is undone by a resize that shifts rows across the bands.
    odd_heights=lambda unet: not _prepadded(unet) and not of_class(unet, "AvgPool2d"),
    prepadded=_prepadded,
    obstacles=_whole_image_features,
)

POLICIES = (
    Policy(
        classes=("diffusers.models.unets.unet_2d_condition.UNet2DConditionModel",),
        shards=(RESIDUAL, ATTENTION, FEED_FORWARD),
        banding=_BANDING,
        residuals=(
            "down_block_additional_residuals",
            "mid_block_additional_residual",
            "down_intrablock_additional_residuals",
        ),
        obstacles=processors,
    ),
    Policy(
        classes=("diffusers.models.unets.unet_2d.UNet2DModel",),
        shards=(RESIDUAL, ATTENTION),
        banding=replace(_BANDING, odd_heights=lambda _: False),
        obstacles=processors,
    ),
)
