"""ComfyUI's Wan 2.1 and 2.2, text- and image-to-video."""

from ..caching.signals import Signal, wan_curve
from ..layers.sequence.stack import Stack, along, per_frame
from ..layers.sequence.tokens import IMAGE
from ..layers.tensor.sharding import Shard
from .policy import Policy

POLICIES = (
    Policy(
        classes=("comfy.ldm.wan.model.WanModel",),
        shards=(
            Shard(
                of=("WanSelfAttention", "WanT2VCrossAttention?", "WanI2VCrossAttention?"),
                units="num_heads",
                columns=("q", "k", "v", "k_img?", "v_img?"),
                rows=("o",),
                norms=("norm_q", "norm_k", "norm_k_img?"),  # these span all heads
            ),
            Shard(of="WanAttentionBlock", columns=("ffn.0",), rows=("ffn.2",)),
        ),
        signal=Signal("time_projection", wan_curve, is_output=True),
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
