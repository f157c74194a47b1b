"""ComfyUI's HunyuanVideo 1 and 1.5, which are made of Flux's blocks.

The fit is TeaCache's (Liu et al., CVPR 2025).
"""

from dataclasses import replace
from typing import Any

from ..caching.signals import PLAIN, Curve, Signal
from ..layers.sequence.follow import boundaries
from ..layers.sequence.tokens import JOINT, TEXT
from ..nested import Inputs
from .comfy_flux import POLICY, STACK

HUNYUAN_FIT = Curve(
    "the fit for HunyuanVideo",
    (733.226126, -401.131952, 67.5869174, -3.149878, 0.0961237896),
    threshold=0.1,
)


def _curve(model: Any, inputs: Inputs) -> Curve:
    # HunyuanVideo 1.5 and HunyuanImage have other patch sizes, and no fit.
    return HUNYUAN_FIT if list(model.patch_size) == [1, 2, 2] else PLAIN


_RANGES = {"modulation_dims": boundaries(JOINT), "modulation_dims_txt": boundaries(TEXT)}
_STACK = replace(
    STACK,
    follow={**STACK.follow, **_RANGES},
    text_first=lambda model: not getattr(model.double_blocks[0], "flipped_img_txt", False),
)

POLICIES = (
    replace(
        POLICY,  # The text refiner, 2% of the weights, stays whole.
        classes=("comfy.ldm.hunyuan_video.model.HunyuanVideo",),
        stacks=(_STACK,),
        signal=Signal("double_blocks.0.img_attn.qkv", _curve),
        reads_schedule=lambda model: getattr(model, "time_r_in", None) is not None,
    ),
)
