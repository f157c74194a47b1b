"""ComfyUI's PixArt alpha and sigma."""

from typing import Any

from ..caching.signals import Signal
from ..layers.attention import comfy_import_seam
from ..layers.sequence.stack import Stack
from ..layers.sequence.tokens import IMAGE
from ..layers.tensor.sharding import Shard
from .policy import Policy


def _compressed(attention: Any) -> str | None:
    return "it compresses its keys" if attention.sr_ratio > 1 else None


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
                obstacle=_compressed,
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
        signal=Signal("blocks.0.attn"),
        # For a prompt that gives no size, the forward makes a tensor of the latent's size.
        makes_constants=lambda model: model.micro_conditioning,
        stacks=(
            Stack(
                blocks={"blocks": {"x": IMAGE}},
                whole=("y", "t", "mask", "HW"),
                attention="attn",
                seam=comfy_import_seam("comfy.ldm.pixart.blocks"),
                obstacle=lambda block: _compressed(block.attn),
            ),
        ),
    ),
)
