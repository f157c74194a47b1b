"""ComfyUI's Chroma, which has Flux's blocks, and one MLP that makes all their modulations."""

from dataclasses import replace

from ..caching.signals import Signal
from ..layers.tensor.sharding import Shard
from .comfy_flux import POLICY

POLICIES = (
    replace(
        POLICY,
        classes=("comfy.ldm.chroma.model.Chroma",),
        shards=(
            *(rule for rule in POLICY.shards if rule.of != "Modulation"),
            Shard(of="MLPEmbedder", columns=("in_layer",), rows=("out_layer",)),
        ),
        signal=Signal("double_blocks.0.img_attn.qkv"),
        references=(),  # It is given Flux's, and ignores them.
    ),
)
