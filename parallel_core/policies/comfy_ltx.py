"""ComfyUI's LTXV, and LTX-AV, which carries a short stream of audio beside the video."""

import copy
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..caching.signals import Signal
from ..layers.model_patches import BLOCKS, Site
from ..layers.sequence.follow import along, along_unless_shared, frame_rows
from ..layers.sequence.stack import Stack
from ..layers.sequence.tokens import IMAGE, SIDE, RangeMask, Tokens
from ..layers.tensor.sharding import Shard
from .policy import COMFY_BLOCKS, Policy, count_tokens, transformer_sites


def _rope_axes(rope: object) -> tuple[int, int]:
    """Return the axes of RoPE's tokens and of its heads.

    It is a pair of `[B, tokens, heads, size / 2, 2, 2]` and a flag. In an older ComfyUI it is
    `[B, 1, tokens, heads * size / 2, 2, 2]` alone.
    """
    return (2, 3) if isinstance(rope, Tensor) else (1, 2)


def _rope(tokens: Tokens, rope: object) -> object:
    return along(IMAGE, _rope_axes(rope)[0])(tokens, rope)


def _compressed(tokens: Tokens, timestep: Any) -> object:
    """Cut a `CompressedTimestep`, which has one row in all, or one for each frame or token."""
    if timestep.num_frames * timestep.patches_per_frame == 1:
        return timestep
    rows = frame_rows(tokens.image, timestep.data, timestep.patches_per_frame)
    return type(timestep)(rows, len(tokens.image) // rows.shape[1], per_frame=True)


def _guide_masks(guides: Any) -> list[RangeMask]:
    """Read a `GuideAttentionMask`: the noisy tokens, the guides that it weighs, and any others."""
    start, stop = guides.guide_start, guides.guide_start + guides.tracked_count
    return [
        RangeMask(range(start), guides.noisy_mask),
        RangeMask(range(start, stop), guides.tracked_mask),
        RangeMask(range(stop, guides.noisy_mask.shape[3]), None),
    ]


def _one_unmasked_range(tokens: Tokens, guides: Any) -> object:
    """Have the block attend once, with no mask. The split then applies `_guide_masks` itself.

    None would do that too, but the block could then choose a kernel that mishandles masks.
    """
    own = copy.copy(guides)
    own.guide_start, own.tracked_count, own.tracked_mask = 0, len(tokens.image), None
    return own


_LTXV_STACK = Stack(
    blocks={"transformer_blocks": {"x": IMAGE}},
    follow={
        "pe": _rope,
        "timestep": along_unless_shared(IMAGE, 1),
        "self_attention_mask": _one_unmasked_range,
    },
    range_masks={"self_attention_mask": _guide_masks},
    whole=("context", "attention_mask", "prompt_timestep"),
    attention="attn1",
)
_LTXV = Policy(
    classes=("comfy.ldm.lightricks.model.LTXVModel",),
    shards=(
        Shard(
            of="CrossAttention",
            units="heads",
            columns=("to_q", "to_k", "to_v", "to_gate_logits?"),
            rows=("to_out.0",),
            norms=("q_norm", "k_norm"),  # These span all heads.
            by_head=dict.fromkeys(("pe", "k_pe"), lambda rope: _rope_axes(rope)[1]),
        ),
        Shard(of="FeedForward", columns=("net.0.proj",), rows=("net.2",)),
    ),
    stacks=(_LTXV_STACK,),
    signal=Signal("transformer_blocks.0.attn1"),
    tokens=lambda _, shape: count_tokens(shape, 1),
    replays_stack_only=True,  # The forward uploads tables, and reads its masks in Python.
)

_VIDEO_TIMESTEPS = ("v_timestep", "v_cross_scale_shift_timestep", "v_cross_gate_timestep")
_AV_STACK = replace(
    _LTXV_STACK,
    blocks={"transformer_blocks": {"x.0": IMAGE, "x.1": SIDE}},
    follow={
        **dict.fromkeys(("v_pe", "v_cross_pe"), _rope),
        **dict.fromkeys(_VIDEO_TIMESTEPS, _compressed),
        "self_attention_mask": _one_unmasked_range,
    },
    whole=(
        *("v_context", "a_context", "attention_mask", "v_prompt_timestep", "a_prompt_timestep"),
        *("a_pe", "a_cross_pe", "a_timestep", "a_cross_scale_shift_timestep"),
        "a_cross_gate_timestep",
    ),
    side_attention=("video_to_audio_attn",),
)
_AV_BLOCKS = replace(COMFY_BLOCKS, streams={IMAGE: "img.0", SIDE: "img.1"})

POLICIES = (
    _LTXV,
    replace(
        _LTXV,
        classes=("comfy.ldm.lightricks.av_model.LTXAVModel",),
        stacks=(_AV_STACK,),
        sites=lambda model: {**transformer_sites(model), BLOCKS: Site(blocks=_AV_BLOCKS)},
    ),
)
