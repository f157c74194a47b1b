"""diffusers' PixArt alpha and sigma."""

from ..caching.signals import Signal
from ..layers.diffusers_seams import sdpa_seam
from ..layers.sequence.stack import Stack
from ..layers.sequence.tokens import IMAGE
from .diffusers_parts import ATTENTION, FEED_FORWARD, own_speedups, processors
from .policy import Policy, count_tokens

_STACK = Stack(
    blocks={"transformer_blocks": {"hidden_states": IMAGE}},
    whole=("encoder_hidden_states", "encoder_attention_mask", "timestep", "cross_attention_kwargs"),
    key_masks={"attention_mask": IMAGE},
    attention="attn1",
    seam=sdpa_seam,
    head="proj_out",
    obstacle=own_speedups,
)

POLICIES = (
    Policy(
        classes=("diffusers.models.transformers.pixart_transformer_2d.PixArtTransformer2DModel",),
        shards=(ATTENTION, FEED_FORWARD),
        stacks=(_STACK,),
        signal=Signal("transformer_blocks.0.attn1"),
        tokens=lambda model, shape: count_tokens(shape, model.config.patch_size),
        obstacles=processors,
    ),
)
