"""ComfyUI's UNet: SD 1.5, SD 2, SDXL and their relatives."""

from typing import Any

from ..layers.attention import comfy_seam
from ..layers.shard import Shard
from .policy import Banding, Policy, of_class

_MODULE = "comfy.ldm.modules.diffusionmodules.openaimodel"

# By whole groups of the second norm, so its statistics stay local.
_RESIDUAL = Shard(
    of="ResBlock",
    units="out_layers.0.num_groups",
    columns=("in_layers.2", "emb_layers.1?", "out_layers.0"),
    rows=("out_layers.3",),
    segments={"emb_layers.1": lambda block: 2 if block.use_scale_shift_norm else 1},
)


def _self_attention(unet: Any) -> list[Any]:
    blocks: list[Any] = of_class(unet, "BasicTransformerBlock")
    return [block.attn1 for block in blocks if not block.disable_self_attn]


UNET = Policy(
    classes=(f"{_MODULE}.UNetModel",),
    shards=(
        _RESIDUAL,
        Shard(
            of="CrossAttention", units="heads", columns=("to_q", "to_k", "to_v"), rows=("to_out.0",)
        ),
        Shard(of="FeedForward", columns=("net.0.proj",), rows=("net.2",)),
    ),
    banding=Banding(
        body=("input_blocks", "middle_block", "output_blocks", "out"),
        parts=(
            *("TimestepEmbedSequential", "ResBlock", "Downsample", "Upsample"),
            *("SpatialTransformer", "BasicTransformerBlock", "CrossAttention"),
        ),
        halvings=lambda unet: len(of_class(unet, "Downsample")),
        self_attention=_self_attention,
        seam=comfy_seam,
    ),
    residuals=("control",),
)

POLICIES = (UNET, Policy(classes=(f"{_MODULE}.ResBlock",), shards=(_RESIDUAL,)))
