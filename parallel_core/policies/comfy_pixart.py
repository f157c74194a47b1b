"""ComfyUI's PixArt alpha and sigma."""

from ..layers.shard import Shard
from .policy import Policy

POLICIES = (
    Policy(
        classes=("comfy.ldm.pixart.pixartms.PixArtMS",),
        shards=(
            Shard(
                of="AttentionKVCompress",
                units="num_heads",
                columns=("qkv",),
                rows=("proj",),
                segments={"qkv": 3},
                norms=("q_norm", "k_norm"),
                narrowed="qkv",
                obstacle=lambda layer: "it compresses its keys" if layer.sr_ratio > 1 else None,
            ),
            Shard(
                of="MultiHeadCrossAttention",
                units="num_heads",
                columns=("q_linear", "kv_linear"),
                rows=("proj",),
                segments={"kv_linear": 2},
                narrowed="q_linear",
            ),
            Shard(of="PixArtMSBlock", columns=("mlp.fc1",), rows=("mlp.fc2",)),
        ),
    ),
)
