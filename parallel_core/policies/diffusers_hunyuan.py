"""diffusers' HunyuanVideo."""

from dataclasses import replace

from ..caching.signals import Signal
from ..layers.diffusers_seams import dispatch_seam
from ..layers.sequence.follow import along, boundaries
from ..layers.sequence.stack import Stack
from ..layers.sequence.tokens import IMAGE, TEXT
from ..layers.tensor.sharding import Shard
from .comfy_hunyuan import HUNYUAN_FIT
from .diffusers_flux import SINGLE
from .diffusers_parts import ATTENTION, FEED_FORWARD, own_speedups, processors
from .policy import Policy, count_tokens

_MODULE = "diffusers.models.transformers.transformer_hunyuan_video"

_BLOCKS = ("HunyuanVideoSingleTransformerBlock?", "HunyuanVideoTokenReplaceSingleTransformerBlock?")
_NORMS = (
    *("AdaLayerNormZero?", "HunyuanVideoTokenReplaceAdaLayerNormZero?"),
    *("AdaLayerNormZeroSingle?", "HunyuanVideoTokenReplaceAdaLayerNormZeroSingle?"),
)
_STREAMS = {"hidden_states": IMAGE, "encoder_hidden_states": TEXT}
_ROPE = along(IMAGE, 0)
_STACK = Stack(
    blocks={"transformer_blocks": _STREAMS, "single_transformer_blocks": _STREAMS},
    follow={"freqs_cis": _ROPE, "image_rotary_emb": _ROPE, "num_tokens": boundaries(IMAGE)},
    # Plain blocks get the number of tokens as an unnamed seventh argument, which they ignore.
    whole=("temb", "token_replace_emb", "attention_mask", "6"),
    seam=dispatch_seam(_MODULE),
    text_first=lambda model: False,
    head="proj_out",
    obstacle=own_speedups,
)

POLICIES = (
    Policy(
        classes=(f"{_MODULE}.HunyuanVideoTransformer3DModel",),
        shards=(
            *(ATTENTION, FEED_FORWARD, replace(SINGLE, of=_BLOCKS)),
            Shard(of=_NORMS, gathered=("linear",)),
        ),
        stacks=(_STACK,),
        signal=Signal("transformer_blocks.0.attn", lambda *_: HUNYUAN_FIT),
        tokens=lambda model, shape: count_tokens(
            shape, (model.config.patch_size_t, *[model.config.patch_size] * 2)
        ),
        obstacles=processors,
    ),
)
