"""Ulysses, ring and patch parallel take any codec, and know nothing of the ones that exist."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from parallel_core import Plan, parallelize
from parallel_core.comm import codecs
from parallel_core.comm.codecs import IDENTITY
from parallel_core.comm.codecs.codec import StatelessCodec
from parallel_core.comm.mesh import build_mesh
from parallel_core.layers.attention import Attention
from parallel_core.layers.patch.ops import band_attention
from parallel_core.layers.patch.stale import Exchange, History, StaleMode
from parallel_core.layers.sequence.tokens import JOINT, TokenLayout, Tokens, select
from parallel_core.layers.sequence.ulysses_ring import SequenceAttention
from support import tiny_models
from support.attention import sdpa
from support.tolerance import relative_error

HEAD_SIZE = 8


class Mirrored(StatelessCodec):
    """Sends each head backwards in float64, behind a NaN.

    It loses nothing, so results must be the same to the bit. But its dtype, size and order all
    differ, so whatever goes round `decode` or `wire_bytes` is wrong.
    """

    def __init__(self):
        self.decoded = 0

    def row_bytes(self, width, itemsize):
        return 8 * (width + 1)

    def encode(self, values, out):
        out.view(torch.float64).copy_(F.pad(values.flip(-1), (1, 0), value=torch.nan))

    def decode(self, encoded, out):
        self.decoded += 1
        out.copy_(encoded.view(torch.float64)[:, 1:].flip(-1))


def attend_by_sequence(ulysses, mesh, codec, calls):
    attend = SequenceAttention(mesh.tokens, ulysses, codec=codec)
    return [attend(*call) for call in calls]


def attend_by_bands(mesh, codec, calls):
    """The first call is fresh, and the later ones read stale keys and values from its history."""
    history, outputs = History(None), []
    for index, call in enumerate(calls):
        mode = StaleMode(history, stale=index > 0)
        exchange = Exchange(mesh.tokens, mesh.background, mode, torch.device("cpu"), codec)
        outputs.append(band_attention(exchange, mesh.tokens.rank, *call))
        exchange.finish()
    return outputs


def check_layers(size, attend):
    torch.manual_seed(0)
    mesh = build_mesh(Plan(patch=size))
    owned = Tokens(11, 2, True, size, mesh.tokens.rank).owned(JOINT)
    calls = []
    for qkv in torch.randn(3, 3, 2, 13, 5, HEAD_SIZE):
        own = (select(tensor, 1, owned[mesh.tokens.rank]) for tensor in qkv)
        calls.append((Attention(*own, None, None, sdpa), TokenLayout(owned, None)))

    plain = attend(mesh, IDENTITY, calls)
    before = mesh.traffic.snapshot()
    mirrored = attend(mesh, Mirrored(), calls)
    assert torch.equal(torch.stack(mirrored), torch.stack(plain))
    expected = Mirrored().wire_bytes(before.blocking_bytes // 4, 4, HEAD_SIZE)
    assert mesh.traffic.since(before).blocking_bytes == expected > 0


@pytest.mark.parametrize(
    ("size", "attend"),
    [
        pytest.param(3, partial(attend_by_sequence, 3), id="ulysses"),
        pytest.param(3, partial(attend_by_sequence, 1), id="ring"),
        pytest.param(4, partial(attend_by_sequence, 2), id="ulysses and ring"),
        pytest.param(3, attend_by_bands, id="patch"),
    ],
)
def test_a_new_codec_gives_the_same_result_in_its_own_bytes(ranks, size, attend):
    ranks(size, check_layers, size, attend)


@torch.no_grad()
def check_model(fields):
    whole, call = tiny_models.EVEN["flux"]()
    plain = call(parallelize(copy.deepcopy(whole), Plan(**fields)))
    codec = Mirrored()
    with mock.patch.object(codecs, "EightBitCodec", lambda: codec):
        mirrored = call(parallelize(whole, Plan(**fields, eight_bit=True)))
    assert codec.decoded and torch.equal(mirrored, plain)


@pytest.mark.parametrize("technique", ["ulysses", "ring", "patch"])
def test_a_model_uses_whichever_codec_is_chosen_for_its_plan(ranks, technique):
    ranks(3, check_model, {technique: 3})


def check_messages(name):
    """Rank r sends rank p some values that say who sent them to whom. No count fills a group."""
    group = build_mesh(Plan(ring=3)).tokens
    codec, rank, ranks = codecs.codec_for(Plan(ring=3, compression=name)), group.rank, range(3)

    def values(sender, receiver):
        generator = torch.Generator().manual_seed(3 * sender + receiver)
        return torch.randn(7 * (5 + 13 * sender + receiver), generator=generator)

    def check(received, expected):
        for sender, piece in enumerate(received.split([len(piece) for piece in expected])):
            error = relative_error(piece, expected[sender])
            assert error == 0 if sender == rank or name == "none" else 0 < error < 0.15

    each, same = ([values(sender, to) for sender in ranks] for to in (rank, 0))
    sent = [values(rank, receiver) for receiver in ranks]
    to, due, due_same = (dict(enumerate(map(len, row))) for row in (sent, each, same))
    first = codec.all_to_all(group, 7, torch.cat(sent), to, due)
    second = codec.all_to_all(group, 7, sent[0], dict.fromkeys(ranks, to[0]), due_same)
    check(second.wait(), same)
    check(first.wait(), each)


@pytest.mark.parametrize("name", ["none", "8bit", "4bit"])
def test_a_ranks_own_part_loses_nothing_and_one_part_can_go_to_all(ranks, name):
    ranks(3, check_messages, name)
