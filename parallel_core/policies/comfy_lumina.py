"""ComfyUI's Lumina 2 and Z-Image."""

from typing import Any

from ..caching.signals import Signal
from ..layers.model_patches import Site
from ..layers.sequence.follow import along, boundaries
from ..layers.sequence.stack import Stack
from ..layers.sequence.tokens import IMAGE
from ..layers.tensor.sharding import Shard
from .policy import Policy, sites_with

_AFTER_BLOCKS = Site(between_blocks=True, shared=("pe",))


def _qkv(layer: Any) -> list[int]:
    heads = (layer.n_local_heads, layer.n_local_kv_heads, layer.n_local_kv_heads)
    return [count * layer.head_dim for count in heads]


POLICIES = (
    Policy(
        classes=("comfy.ldm.lumina.model.NextDiT",),
        shards=(
            # The unit is a key and value head, together with the query heads that share it.
            Shard(
                of="JointAttention",
                units="n_local_kv_heads",
                columns=("qkv",),
                rows=("out",),
                segments={"qkv": _qkv},
                counts=("n_local_heads",),
            ),
            # Modulation stays whole: it reads at most 1024 channels, so it is small.
            Shard(of="FeedForward", columns=("w1", "w3"), rows=("w2",)),
        ),
        signal=Signal("noise_refiner.0.attention"),
        sites=sites_with(noise_refiner=_AFTER_BLOCKS, double_block=_AFTER_BLOCKS),
        # In `layers` the text is in the image's stream, and is cut with it.
        stacks=tuple(
            Stack(
                blocks={name: {"x": IMAGE}},
                follow={"freqs_cis": along(IMAGE, 1), "timestep_zero_index": boundaries(IMAGE)},
                whole=("x_mask", "adaln_input"),
            )
            for name in ("noise_refiner", "layers")
        ),
    ),
)
