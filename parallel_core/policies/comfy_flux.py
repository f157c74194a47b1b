"""ComfyUI's Flux 1 and 2.

The fit for Flux dev is TeaCache's (Liu et al., CVPR 2025). The fit and the threshold for Kontext
are from the ComfyUI-TeaCache pack.
"""

from typing import Any

from ..caching.signals import PLAIN, Curve, Signal
from ..layers.sequence.follow import along, boundaries, boundaries_past_text
from ..layers.sequence.stack import Stack
from ..layers.sequence.tokens import IMAGE, JOINT, TEXT
from ..layers.tensor.sharding import Shard
from ..nested import Inputs
from .policy import Policy

FLUX_FIT = Curve(
    "the fit for Flux dev",
    (498.651651, -283.781631, 55.8554382, -3.82021401, 0.264230861),
    threshold=0.25,
)
KONTEXT_FIT = Curve(
    "the fit for Flux Kontext",
    (-1046.55119, 312.563399, -16.9500694, 0.410995971, 0.0374537863),
    threshold=0.22,
    first_steps=5,
)


def _curve(model: Any, inputs: Inputs) -> Curve:
    if model.params.global_modulation:  # This is Flux 2, which has no fit.
        return PLAIN
    return KONTEXT_FIT if inputs.get("ref_latents") else FLUX_FIT


def _single_outputs(block: Any) -> list[int]:
    """Return the widths of q, k and v, and of the MLP's input: in Flux 2, value and gate."""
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
        of="SingleStreamBlock?",  # HunyuanVideo 1.5 has no single blocks.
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
    signal=Signal("double_blocks.0.img_attn.qkv", _curve),
    residuals=("control",),
    references=("ref_latents",),
)

POLICIES = (POLICY,)
