"""ComfyUI's Cosmos Predict2, and Anima, which adds an adapter for the text to it."""

from typing import Any

import torch
from torch import Tensor

from ..caching.signals import Signal
from ..layers.model_patches import Site
from ..layers.sequence.follow import along
from ..layers.sequence.stack import Stack
from ..layers.sequence.tokens import IMAGE, Tokens
from ..layers.tensor.sharding import Shard
from .policy import Policy, count_tokens, transformer_sites


def _by_token(tokens: Tokens, value: Tensor) -> Tensor:
    """Cut `[B, frames, channels]`. Under a split the block takes each token for a frame."""
    if value.shape[1] == 1:
        return value
    own, frame_tokens = tokens.image, tokens.lengths[IMAGE] // value.shape[1]
    return value[:, torch.arange(own.start, own.stop, device=value.device) // frame_tokens]


def _sites(model: Any) -> dict[str, Site]:
    """An attention's patches get its inputs before their projections, so they have no heads."""
    return {
        **transformer_sites(model),
        "attn1_patch": Site(banded=3, tokens=("q", "k", "v", "pe"), heads=model.num_heads),
        "attn2_patch": Site(banded=1, tokens=("q", "pe"), heads=model.num_heads),
        "mlp_patch": Site(tokens=("x",)),
    }


POLICIES = (
    Policy(
        classes=("comfy.ldm.cosmos.predict2.MiniTrainDIT", "comfy.ldm.anima.model.Anima"),
        # The rules name the block, because Anima's adapter has another class named Attention.
        shards=(
            *(
                Shard(
                    of="Block",
                    units=f"{layer}.n_heads",
                    columns=(f"{layer}.q_proj", f"{layer}.k_proj", f"{layer}.v_proj"),
                    rows=(f"{layer}.output_proj",),
                )
                for layer in ("self_attn", "cross_attn")
            ),
            Shard(of="GPT2FeedForward", columns=("layer1",), rows=("layer2",)),
        ),
        stacks=(
            Stack(
                blocks={"blocks": {"x_B_T_H_W_D": IMAGE}},
                token_axes=(1, 2, 3),
                follow={
                    "rope_emb_L_1_1_D": along(IMAGE, 1),
                    "emb_B_T_D": _by_token,
                    "adaln_lora_B_T_3D": _by_token,
                },
                whole=("crossattn_emb",),
                attention="self_attn",
            ),
        ),
        signal=Signal("blocks.0.self_attn"),
        sites=_sites,
        tokens=lambda model, shape: count_tokens(
            shape, (model.patch_temporal, model.patch_spatial, model.patch_spatial)
        ),
    ),
)
