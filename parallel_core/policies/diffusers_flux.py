"""diffusers' Flux."""

from ..caching.signals import Signal
from ..layers.diffusers_seams import dispatch_seam
from ..layers.sequence.follow import along
from ..layers.sequence.stack import Stack
from ..layers.sequence.tokens import IMAGE, JOINT, TEXT
from ..layers.tensor.sharding import Shard
from .comfy_flux import FLUX_FIT
from .diffusers_parts import ATTENTION, FEED_FORWARD, own_speedups, processors
from .policy import Policy

_MODULE = "diffusers.models.transformers.transformer_flux"

# A single block's MLP is split by heads, as its attention is, so that one sum serves both.
SINGLE = Shard(
    of="FluxSingleTransformerBlock",
    units="attn.heads",
    columns=("proj_mlp",),
    rows=("proj_out",),
    segments={"proj_out": lambda block: [block.attn.inner_dim, block.proj_mlp.out_features]},
)
_MODULATION = Shard(of=("AdaLayerNormZero", "AdaLayerNormZeroSingle"), gathered=("linear",))
_STREAMS = {"encoder_hidden_states": TEXT, "hidden_states": IMAGE}
_STACK = Stack(
    blocks={"transformer_blocks": _STREAMS, "single_transformer_blocks": _STREAMS},
    follow={"image_rotary_emb": along(JOINT, 0)},
    whole=("temb", "joint_attention_kwargs"),
    seam=dispatch_seam(_MODULE),
    head="proj_out",
    obstacle=own_speedups,
)

POLICIES = (
    Policy(
        classes=(f"{_MODULE}.FluxTransformer2DModel",),
        shards=(ATTENTION, FEED_FORWARD, SINGLE, _MODULATION),
        stacks=(_STACK,),
        signal=Signal("transformer_blocks.0.attn", lambda *_: FLUX_FIT),
        tokens=lambda model, shape: shape[1],
        residuals=("controlnet_block_samples", "controlnet_single_block_samples"),
        obstacles=processors,
    ),
)
