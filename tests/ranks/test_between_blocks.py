"""Wan's variants, which run a second stack or layers that work by frame between their blocks."""

import copy

import pytest
import torch
import torch.distributed as dist

from parallel_core import Plan, parallelize
from parallel_core.engine.model_plan import ModelPlan
from parallel_core.plan import split
from support.tiny_models import TINY
from support.tolerance import TOLERANCE, relative_error

full = pytest.mark.full
VACE, S2V, ANIMATE = (f"comfy wan {name}" for name in ("vace", "s2v", "animate"))
# Each of these linears lies between the blocks, and reads the tokens.
LINEARS = {
    VACE: "vace_blocks.1.ffn.0",
    S2V: "audio_injector.injector.0.q",
    ANIMATE: "face_adapter.fuser_blocks.0.linear1_q",
}
CACHES = {
    "teacache": {"cache": "teacache", "cache_threshold": 0.3},
    "first_block": {"cache": "first_block", "cache_threshold": 0.3},
    "taylorseer": {"cache": "taylorseer"},
    "per block": {"cache": "taylorseer", "cache_per_block": True},
}


def tokens_read(model, path):
    """Return a list that gets, for each run of that linear, the tokens of one of two samples."""
    counts = []
    layer = model.get_submodule(path)
    layer.register_forward_pre_hook(lambda _, args: counts.append(args[0][..., 0].numel() // 2))
    return counts


@torch.no_grad()
def check_own_tokens(name, shares):
    whole, call = TINY[name]()
    part = parallelize(copy.deepcopy(whole), Plan(ulysses=3, shares=shares))
    counts = tokens_read(part, LINEARS[name])
    assert relative_error(call(part), call(whole)) < TOLERANCE
    return counts, part.forward._mesh.traffic.blocking_collectives


@pytest.mark.parametrize(
    ("name", "shares", "tokens", "attentions"),
    [
        # Both control streams are cut as the 30 tokens of the video are.
        (VACE, (), [[10, 10]] * 3, 4 + 2 * 2),
        # Five frames have 6 tokens each, and the ranks' tokens touch two, three and two of them.
        (ANIMATE, (), [[12], [18], [12]], 5),
        # Three frames of 35 tokens are followed by 80 more. The last rank has only some of those.
        (S2V, (), [[70], [70], []], 3),
        # Here the second rank lies within one frame, and the third begins in it.
        (S2V, (3, 1, 8), [[70], [35], [70]], 3),
    ],
)
def test_a_rank_computes_only_its_own_part_and_sends_nothing_more(
    ranks, name, shares, tokens, attentions
):
    # Ulysses takes two transfers for each self-attention, and the result one.
    expected = [(own, 2 * attentions + 1) for own in tokens]
    assert ranks(3, check_own_tokens, name, shares) == expected


@torch.no_grad()
def check_vace_after_the_last_block(fields):
    whole, call = TINY[VACE]()
    del whole.blocks[3]
    part = parallelize(copy.deepcopy(whole), Plan(**fields, patch_mode="sync"))
    counts = tokens_read(part, LINEARS[VACE])
    for step in range(7):
        assert relative_error(call(part, time=0.9 - 1e-7 * step), call(whole, time=0.9)) < TOLERANCE
    assert set(counts) == {len(split(30, 3)[dist.get_rank()])}
    return part.forward._engine.report()["skipped"]


@pytest.mark.parametrize(
    "fields",
    [
        {"ring": 3, **CACHES["taylorseer"]},
        *(pytest.param({name: 3}, marks=full) for name in ("ulysses", "patch")),
        *(pytest.param({"ulysses": 3, **cache}, marks=full) for cache in CACHES.values()),
    ],
    ids=str,
)
def test_a_second_stack_may_end_after_the_first(ranks, fields):
    skipped = ranks(3, check_vace_after_the_last_block, fields)
    assert [count > 0 for count in skipped] == ["cache" in fields] * 3


@pytest.mark.parametrize("name", LINEARS)
@torch.no_grad()
def test_a_skipped_step_leaves_out_what_lies_between_the_blocks(name):
    model, call = TINY[name]()
    part = parallelize(model, Plan(**CACHES["taylorseer"]))
    counts, ran = tokens_read(part, LINEARS[name]), []
    for step in range(7):
        counts.clear()
        call(part, time=0.9 - 1e-3 * step)
        ran.append(bool(counts))
    assert ran.count(False) == part.forward._engine.report()["skipped"] > 0


@torch.no_grad()
def test_each_control_stream_has_its_own_cached_layers():
    whole, call = TINY[VACE]()
    part = parallelize(copy.deepcopy(whole), Plan(**CACHES["per block"]))
    for step in range(7):
        assert relative_error(call(part, time=0.9 - 1e-7 * step), call(whole, time=0.9)) < TOLERANCE
    assert part.forward._engine.report()["skipped"] > 0


@pytest.mark.parametrize("name", LINEARS)
def test_offload_streams_what_lies_between_the_blocks(name):
    model, _ = TINY[name]()
    streamed = {
        layer for block in ModelPlan(model, Plan()).streamable() for layer in block.modules()
    }
    assert model.get_submodule(LINEARS[name]) in streamed


def test_sound_of_another_length_is_refused(ranks):
    ranks(3, check_other_length)


@torch.no_grad()
def check_other_length():
    model, call = TINY[S2V]()
    with pytest.raises(ValueError, match="got 2 frames for a video of 105 tokens"):
        call(parallelize(model, Plan(ulysses=3)), audio_embed=torch.randn(2, 25, 8, 8))


def test_a_layer_that_the_model_lacks_is_named():
    model, _ = TINY[ANIMATE]()
    del model.face_adapter
    with pytest.raises(ValueError, match=r"it has no face_adapter\.fuser_blocks, which its policy"):
        ModelPlan(model, Plan(ulysses=2))
