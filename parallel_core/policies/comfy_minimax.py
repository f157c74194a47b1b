"""ComfyUI's MiniMax H3, whose one stream holds text, references, audio and video."""

from ..caching.signals import Signal
from ..layers.sequence.follow import along, boundaries
from ..layers.sequence.stack import Stack
from ..layers.sequence.tokens import IMAGE
from ..layers.tensor.sharding import Shard
from .policy import Policy

POLICIES = (
    Policy(
        classes=("comfy.ldm.minimax.model.MiniMaxH3Model",),
        shards=(
            Shard(
                of="Attention",
                units="heads",
                columns=("qkv_proj",),
                rows=("out_proj",),
                segments={"qkv_proj": 3},
            ),
            Shard(of="MLP", columns=("fc1",), rows=("fc2",)),
            # Modulation can be two fifths of a block's weights.
            Shard(of="DiTBlock", gathered=("adaln_proj.linear",)),
        ),
        signal=Signal("blocks.0.attn"),
        stacks=(
            Stack(
                blocks={"blocks": {"x": IMAGE}},
                token_axes=(0,),
                follow={"rope_freqs": along(IMAGE, 1), "mod_segments": boundaries(IMAGE)},
                whole=("t_emb",),
                attention="attn",
            ),
        ),
        replays_stack_only=True,  # The forward sorts its timesteps in Python.
    ),
)
