"""ComfyUI's HunyuanVideo 1 and 1.5, which are made of Flux's blocks."""

from dataclasses import replace

from ..caching.signals import Signal, hunyuan_curve
from ..layers.sequence.stack import boundaries
from ..layers.sequence.tokens import JOINT, TEXT
from .comfy_flux import POLICY, STACK

_RANGES = {"modulation_dims": boundaries(JOINT), "modulation_dims_txt": boundaries(TEXT)}
_STACK = replace(
    STACK,
    follow={**STACK.follow, **_RANGES},
    text_first=lambda model: not getattr(model.double_blocks[0], "flipped_img_txt", False),
)

POLICIES = (
    replace(
        POLICY,  # the text refiner, 2% of the weights, stays whole
        classes=("comfy.ldm.hunyuan_video.model.HunyuanVideo",),
        stacks=(_STACK,),
        signal=Signal("double_blocks.0.img_attn.qkv", hunyuan_curve),
        reads_schedule=lambda model: getattr(model, "time_r_in", None) is not None,
    ),
)
