"""ComfyUI's Flux 1 and 2."""

from typing import Any

from ..caching.signals import Signal, flux_curve
from ..layers.sequence.stack import Stack, along, boundaries, boundaries_past_text
from ..layers.sequence.tokens import IMAGE, JOINT, TEXT
from ..layers.tensor.sharding import Shard
from .policy import Policy


def _single_outputs(block: Any) -> list[int]:
    """q, k and v, then the MLP's input, which in Flux 2 is value and gate."""
    halves = block.mlp_hidden_dim_first // block.mlp_hidden_dim
    return [block.hidden_size] * 3 + [block.mlp_hidden_dim] * halves


_SHARDS = (
    Shard(
        of="DoubleStreamBlock",
        units="num_heads",
        columns=("img_attn.qkv", "txt_attn.qkv"),
        rows=("img_attn.proj", "txt_attn.proj"),
        segments={"img_attn.qkv": 3, "txt_attn.qkv": 3},
    ),
    Shard(of="DoubleStreamBlock", columns=("img_mlp.0",), rows=("img_mlp.2",)),
    Shard(of="DoubleStreamBlock", columns=("txt_mlp.0",), rows=("txt_mlp.2",)),
    Shard(
        of="SingleStreamBlock?",  # HunyuanVideo 1.5 has none
        units="num_heads",
        columns=("linear1",),
        rows=("linear2",),
        segments={
            "linear1": _single_outputs,
            "linear2": lambda b: [b.hidden_size, b.mlp_hidden_dim],
        },
        counts=("hidden_size", "mlp_hidden_dim_first"),
    ),
    Shard(of="Modulation", gathered=("lin",)),
)
STACK = Stack(
    blocks={"double_blocks": {"img": IMAGE, "txt": TEXT}, "single_blocks": {"x": JOINT}},
    follow={
        "pe": along(JOINT, 2),
        "modulation_dims": boundaries_past_text,
        "modulation_dims_img": boundaries(IMAGE),
    },
    whole=("vec", "attn_mask"),
)
POLICY = Policy(
    classes=("comfy.ldm.flux.model.Flux",),
    shards=_SHARDS,
    stacks=(STACK,),
    signal=Signal("double_blocks.0.img_attn.qkv", flux_curve),
    residuals=("control",),
)

POLICIES = (POLICY,)
