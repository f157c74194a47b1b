"""Ulysses, ring and patch parallel take any codec, and know nothing of the ones that exist."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from parallel_core import Plan, parallelize
from parallel_core.comm import codecs
from parallel_core.comm.codecs import IDENTITY, Codec, EightBitCodec
from parallel_core.comm.mesh import build_mesh
from parallel_core.layers.attention import Attention
from parallel_core.layers.patch.ops import band_attention
from parallel_core.layers.patch.stale import Exchange, History, StaleMode
from parallel_core.layers.sequence.tokens import JOINT, TokenLayout, Tokens, select
from parallel_core.layers.sequence.ulysses_ring import SequenceAttention
from support import tiny_models
from support.attention import sdpa

HEAD_SIZE = 8


class Mirrored(Codec):
    """Sends each head backwards in float64, behind a NaN.

    It loses nothing, so results must be the same to the bit. But its dtype, size and order all
    differ, so whatever goes round `decode` or `wire_bytes` is wrong.
    """

    def __init__(self):
        self.decoded = 0

    def encode(self, heads):
        return F.pad(heads.flip(-1).double(), (1, 0), value=torch.nan)

    def decode(self, encoded, head_size, dtype):
        self.decoded += 1
        return encoded[..., -head_size:].flip(-1).to(dtype)

    def wire_bytes(self, values, itemsize, head_size=None):
        return 8 * (values + (values // head_size if head_size else 0))


@pytest.mark.parametrize(
    "codec", [IDENTITY, EightBitCodec(), Mirrored()], ids=["identity", "8-bit", "mirrored"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wire_bytes_is_the_size_of_what_is_encoded(codec, dtype):
    heads = torch.randn(2, 5, 3, 7).to(dtype)
    assert codec.wire_bytes(heads.numel(), dtype.itemsize, 7) == codec.encode(heads).nbytes


def test_the_identity_copies_nothing():
    heads = torch.randn(2, 3)
    assert IDENTITY.decode(IDENTITY.encode(heads), 3, heads.dtype) is heads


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
