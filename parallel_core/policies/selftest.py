"""The two small models of `distri doctor --verify`."""

from ..layers.diffusers_seams import sdpa_seam
from ..layers.sequence.stack import Stack
from ..layers.sequence.tokens import IMAGE
from ..layers.tensor.sharding import Shard
from .banding import Banding
from .policy import Policy, of_class

_MODULE = "parallel_core.selftest.models"
_SHARDS = (
    Shard(of="Attention", units="heads", columns=("qkv",), rows=("out",), segments={"qkv": 3}),
    Shard(of="Block", columns=("up",), rows=("down",)),
)

POLICIES = (
    Policy(
        classes=(f"{_MODULE}.Transformer",),
        shards=_SHARDS,
        stacks=(Stack(blocks={"blocks": {"x": IMAGE}}, attention="attention", seam=sdpa_seam),),
    ),
    Policy(
        classes=(f"{_MODULE}.UNet",),
        shards=_SHARDS,
        banding=Banding(
            body=("first", "middle", "last"),
            parts=("Block", "Attention"),
            halvings=lambda _: 0,
            self_attention=lambda model: of_class(model, "Attention"),
            seam=sdpa_seam,
            pairs=lambda model: {model.get_submodule("last.0"): model.get_submodule("last.2")},
        ),
    ),
)
