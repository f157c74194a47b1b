"""Ulysses and ring on their own: any sizes, any mask, and what overlaps with what."""

import itertools
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parallel_core import Plan
from parallel_core.comm.group import TransferHandle
from parallel_core.comm.mesh import build_mesh
from parallel_core.layers.attention import Attention
from parallel_core.layers.sequence import partial_attention, ulysses_ring
from parallel_core.layers.sequence.follow import boundaries, per_frame
from parallel_core.layers.sequence.partial_attention import aligned, attend_to_part, merge
from parallel_core.layers.sequence.tokens import JOINT, TokenLayout, Tokens, select
from parallel_core.layers.sequence.ulysses_ring import SequenceAttention
from support.attention import random_mask, sdpa
from support.tolerance import relative_error


def spread(group, ulysses, qkv, tokens, mask, kernel=sdpa, scale=None):
    own = tokens.owned(JOINT)[group.rank]
    attention = Attention(*(select(tensor, 1, own) for tensor in qkv), mask, scale, kernel)
    return SequenceAttention(group, ulysses)(attention, TokenLayout(tokens.owned(JOINT), mask)), own


def check_any_sizes(size, ulysses):
    group, draw = build_mesh(Plan(ring=size)).tokens, random.Random(0)
    torch.manual_seed(0)
    for kind, _ in itertools.product([None, "keys", "pairs", "heads", "additive"], range(6)):
        batch, heads, image, text = (
            draw.randint(*r) for r in ((1, 3), (1, 13), (size, 17), (0, 6))
        )
        tokens = Tokens(image, text, draw.random() < 0.5, size, group.rank)
        qkv = 2 * torch.randn(3, batch, image + text, heads, 8)
        mask = random_mask(kind, batch, heads, image + text)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ulysses_ring, "QUERIES_OF_ONE_STAGE", draw.choice([1, 160, 10**6]))
            output, own = spread(group, ulysses, qkv, tokens, mask, lambda *a: sdpa(*a, 0.2), 0.2)
        assert relative_error(output, select(sdpa(*qkv, mask, 0.2), 1, own)) < 1e-5


@pytest.mark.parametrize(("size", "ulysses"), [(3, 3), (3, 1), (4, 2), (4, 4), (2, 1)])
def test_any_tokens_heads_and_masks(ranks, size, ulysses):
    ranks(size, check_any_sizes, size, ulysses)


def check_order(ulysses, size=3, unit=None):
    group, events = build_mesh(Plan(ring=size)).tokens, []

    def logged(event, function):
        return lambda *args, **named: (events.append(event), function(*args, **named))[1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ulysses_ring, "QUERIES_OF_ONE_STAGE", unit or (1 if ulysses > 1 else 10**6))
        patch.setattr(group, "all_to_all", logged("send", group.all_to_all))
        patch.setattr(TransferHandle, "wait", logged("wait", TransferHandle.wait))
        patch.setattr(ulysses_ring, "attend_to_part", logged("attend", attend_to_part))
        qkv, tokens = torch.randn(3, 1, 7, 9, 8), Tokens(7, 0, True, size, group.rank)
        spread(group, ulysses, qkv, tokens, None, logged("attend", sdpa))
    assert group.traffic.blocking_collectives == events.count("send")  # no sizes travel
    return " ".join(events)


def test_ring_sends_the_next_chunk_before_it_attends(ranks):
    assert set(ranks(3, check_order, 1)) == {"send attend wait send attend wait attend"}


def test_rings_next_heads_travel_while_it_attends_to_these(ranks):
    stages = "send  send attend wait attend  send attend wait attend  attend wait attend"
    assert set(ranks(2, check_order, 1, 2, 60)) == {" ".join(stages.split())}


def test_ulysses_attends_to_some_heads_while_others_travel(ranks):
    stages = "send  send wait attend send  send wait attend send  wait attend send  wait wait wait"
    assert set(ranks(3, check_order, 3)) == {" ".join(stages.split())}


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_many_parts_merge_with_one_rounding(dtype, plain, monkeypatch):
    if plain:
        monkeypatch.setattr(partial_attention, "_on_cpu", partial_attention._in_plain_maths)
        monkeypatch.setattr(partial_attention, "_QUERIES_AT_ONCE", 5)
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 64, 2, 8).to(dtype)
    mask, total = torch.rand(1, 1, 64, 64) > 0.5, None
    for part in (slice(start, start + 2) for start in range(0, 64, 2)):
        total = merge(
            total, attend_to_part(query, key[:, part], value[:, part], mask[..., part], None)
        )
    exact = sdpa(query.double(), key.double(), value.double(), mask)
    assert total.output.dtype == torch.float32
    assert relative_error(total.output, exact) < torch.finfo(dtype).eps / 2


def test_bias_for_the_efficient_kernel():
    bias = torch.randn(2, 1, 3, 21)
    assert torch.equal(aligned(bias), bias)
    assert aligned(bias).stride(2) == 32


@given(st.data(), st.integers(1, 5), st.integers(5, 40), st.integers(0, 9), st.booleans())
def test_every_token_has_one_owner_and_its_modulation(data, degree, image, text, text_first):
    start = data.draw(st.integers(0, image + text))
    end = data.draw(st.none() | st.integers(start, image + text))
    marked = torch.zeros(image + text)
    marked[start:end] = 1
    frames = data.draw(st.integers(2, image))
    times = torch.arange(frames).view(1, -1, 1, 1)
    stretched = times.repeat_interleave(-(-image // frames), 1)[:, :image]
    for rank in range(degree):
        tokens = Tokens(image, text, text_first, degree, rank)
        owned = [i for own in tokens.owned(JOINT) for span in own for i in span]
        assert sorted(owned) == list(range(image + text))
        ((own_start, own_end, _),) = boundaries(JOINT)(tokens, [(start, end, 0)])
        own = torch.zeros(sum(map(len, tokens.held(JOINT))))
        own[own_start:own_end] = 1
        assert torch.equal(own, tokens.cut(marked, JOINT, 0))
        runs = per_frame(tokens, times)
        own_times = runs.repeat_interleave(len(tokens.image) // runs.shape[1], 1)
        assert torch.equal(own_times, select(stretched, 1, [tokens.image]))
