"""ComfyUI's Wan 2.1 and 2.2, text- and image-to-video.

The fits are TeaCache's "retention" ones (Liu et al., CVPR 2025), on the projection of the time
embedding. Their thresholds are from the ComfyUI-TeaCache pack.
"""

from typing import Any

from ..caching.signals import PLAIN_TIME, Curve, Signal
from ..layers.model_patches import Site
from ..layers.sequence.follow import along, per_frame
from ..layers.sequence.stack import Stack
from ..layers.sequence.tokens import IMAGE
from ..layers.tensor.sharding import Shard
from ..nested import Inputs
from .policy import Policy, sites_with

# fmt: off
FIT_1B = Curve(
    "the fit for Wan 2.1 1.3B",
    (-52186.2437, 9230.41404, -528.275948, 13.6987616, -0.0499875664), 0.15, first_steps=5,
)
FIT_14B = Curve(
    "the fit for Wan 2.1 14B",
    (-303318.725, 49053.7029, -2655.30556, 58.7365115, -0.315583525), 0.2, first_steps=5,
)
FIT_IMAGE_480P = Curve(
    "the fit for Wan 2.1 image-to-video 480p",
    (257151.496, -35422.9917, 1402.86849, -13.5890334, 0.132517977), 0.3, first_steps=5,
)
FIT_IMAGE_720P = Curve(
    "the fit for Wan 2.1 image-to-video 720p",
    (8107.0546, 2133.93892, -372.934672, 16.6203073, -0.0417769401), 0.3, first_steps=5,
)
# fmt: on


def _curve(model: Any, inputs: Inputs) -> Curve:
    if model.model_type == "i2v" and model.dim == 5120:
        # The two files have one architecture, so the size of the video must tell them apart.
        height, width = inputs["x"].shape[-2:]
        return FIT_IMAGE_720P if height * width > 10_000 else FIT_IMAGE_480P
    return {1536: FIT_1B, 5120: FIT_14B}.get(model.dim, PLAIN_TIME)


POLICIES = (
    Policy(
        classes=("comfy.ldm.wan.model.WanModel",),
        shards=(
            Shard(
                of=("WanSelfAttention", "WanT2VCrossAttention?", "WanI2VCrossAttention?"),
                units="num_heads",
                columns=("q", "k", "v", "k_img?", "v_img?"),
                rows=("o",),
                norms=("norm_q", "norm_k", "norm_k_img?"),  # These span all heads.
            ),
            Shard(of="WanAttentionBlock", columns=("ffn.0",), rows=("ffn.2",)),
        ),
        signal=Signal("time_projection", _curve, is_output=True),
        sites=sites_with(double_block=Site(between_blocks=True), attn2_patch=Site(tokens=("x",))),
        cpu_factories=("sinusoidal_embedding_1d",),
        stacks=(
            Stack(
                blocks={"blocks": {"x": IMAGE}},
                follow={"freqs": along(IMAGE, 1), "e": per_frame},
                whole=("context", "context_img_len"),
                attention="self_attn",
            ),
        ),
    ),
)
