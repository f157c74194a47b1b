"""diffusers' PixArt, Flux and HunyuanVideo."""

from dataclasses import replace

from ..layers.shard import Shard
from .diffusers_parts import ATTENTION, FEED_FORWARD, processors
from .policy import Policy

_PACKAGE = "diffusers.models.transformers"

# By heads, as its attention is, so that one sum serves attention and MLP.
_SINGLE = Shard(
    of="FluxSingleTransformerBlock",
    units="attn.heads",
    columns=("proj_mlp",),
    rows=("proj_out",),
    segments={"proj_out": lambda block: [block.attn.inner_dim, block.proj_mlp.out_features]},
)
_MODULATION = Shard(of=("AdaLayerNormZero", "AdaLayerNormZeroSingle"), gathered=("linear",))

POLICIES = (
    Policy(
        classes=(f"{_PACKAGE}.pixart_transformer_2d.PixArtTransformer2DModel",),
        shards=(ATTENTION, FEED_FORWARD),
        obstacles=processors,
    ),
    Policy(
        classes=(f"{_PACKAGE}.transformer_flux.FluxTransformer2DModel",),
        shards=(ATTENTION, FEED_FORWARD, _SINGLE, _MODULATION),
        obstacles=processors,
    ),
    Policy(
        classes=(f"{_PACKAGE}.transformer_hunyuan_video.HunyuanVideoTransformer3DModel",),
        shards=(
            ATTENTION,
            FEED_FORWARD,
            replace(
                _SINGLE,
                of=(
                    "HunyuanVideoSingleTransformerBlock?",
                    "HunyuanVideoTokenReplaceSingleTransformerBlock?",
                ),
            ),
            replace(
                _MODULATION,
                of=(
                    *("AdaLayerNormZero?", "HunyuanVideoTokenReplaceAdaLayerNormZero?"),
                    *("AdaLayerNormZeroSingle?", "HunyuanVideoTokenReplaceAdaLayerNormZeroSingle?"),
                ),
            ),
        ),
        obstacles=processors,
    ),
)
