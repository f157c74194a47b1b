"""ComfyUI's Qwen-Image."""

from ..caching.signals import Signal
from ..layers.model_patches import Site
from ..layers.sequence.follow import along, boundaries
from ..layers.sequence.stack import Stack
from ..layers.sequence.tokens import IMAGE, JOINT, TEXT
from ..layers.tensor.sharding import Shard
from .policy import Policy, sites_with

POLICIES = (
    Policy(
        classes=("comfy.ldm.qwen_image.model.QwenImageTransformer2DModel",),
        shards=(
            Shard(
                of="Attention",
                units="heads",
                columns=("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj"),
                rows=("to_out.0", "to_add_out"),
            ),
            Shard(of="FeedForward", columns=("net.0.proj",), rows=("net.2",)),
            Shard(of="QwenImageTransformerBlock", gathered=("img_mod.1", "txt_mod.1")),
        ),
        stacks=(
            Stack(
                blocks={
                    "transformer_blocks": {"encoder_hidden_states": TEXT, "hidden_states": IMAGE}
                },
                follow={
                    "image_rotary_emb": along(JOINT, 2),
                    "timestep_zero_index": boundaries(IMAGE),
                },
                whole=("temb",),
                key_masks={"encoder_hidden_states_mask": TEXT},
            ),
        ),
        signal=Signal("transformer_blocks.0.attn"),
        sites=sites_with(double_block=Site(between_blocks=True)),
        residuals=("control",),
        references=("ref_latents",),
    ),
)
