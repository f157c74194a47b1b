"""ComfyUI's Krea2."""

from ..caching.signals import Signal
from ..layers.sequence.follow import along, boundaries
from ..layers.sequence.stack import Stack
from ..layers.sequence.tokens import IMAGE
from ..layers.tensor.sharding import Shard
from .policy import Policy, count_tokens

POLICIES = (
    Policy(
        classes=("comfy.ldm.krea2.model.SingleStreamDiT",),
        # The rules name the block, because the text's fusion has layers of the same classes. It
        # does about 1% of the work, and stays whole.
        shards=(
            # The unit is a key and value head, together with the query heads that share it.
            Shard(
                of="SingleStreamBlock",
                units="attn.kvheads",
                columns=("attn.wq", "attn.wk", "attn.wv", "attn.gate"),
                rows=("attn.wo",),
                counts=("attn.heads",),
            ),
            Shard(of="SingleStreamBlock", columns=("mlp.gate", "mlp.up"), rows=("mlp.down",)),
        ),
        # The text and the references are in the image's stream, and are cut with it.
        stacks=(
            Stack(
                blocks={"blocks": {"x": IMAGE}},
                follow={"freqs": along(IMAGE, 2), "timestep_zero_index": boundaries(IMAGE)},
                whole=("vec", "mask"),
            ),
        ),
        signal=Signal("blocks.0.attn"),
        tokens=lambda model, shape: count_tokens(shape, model.patch),
    ),
)
