"""ComfyUI's SD3 and SD3.5."""

from ..caching.signals import Signal
from ..layers.sequence.stack import Stack
from ..layers.sequence.tokens import IMAGE, TEXT
from ..layers.tensor.sharding import Shard
from .policy import Policy

POLICIES = (
    Policy(
        classes=("comfy.ldm.modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper",),
        shards=(
            Shard(
                of="SelfAttention",
                units="num_heads",
                columns=("qkv",),
                rows=("proj?",),  # The last block's text stream ends at its keys and values.
                segments={"qkv": 3},
            ),
            Shard(of="Mlp", columns=("fc1",), rows=("fc2",)),
            Shard(of="DismantledBlock", gathered=("adaLN_modulation.1",)),
        ),
        stacks=(
            Stack(
                blocks={"joint_blocks": {"0": TEXT, "1": IMAGE}},
                whole=("c", "use_checkpoint"),
                has_image_attention=True,  # SD 3.5 has a second attention, on the image alone.
            ),
        ),
        signal=Signal("joint_blocks.0.x_block.attn.qkv"),
        residuals=("control",),
    ),
)
