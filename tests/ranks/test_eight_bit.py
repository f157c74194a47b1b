"""The 8-bit transport: fewer bytes, and an error that is small and bounded."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parallel_core import Plan, parallelize
from parallel_core.comm.codecs import EightBitCodec
from parallel_core.plan import describe, is_exact
from support import tiny_models, unets
from support.tolerance import TOLERANCE, relative_error


def round_trip(heads):
    codec = EightBitCodec()
    return codec.decode(codec.encode(heads), heads.shape[-1], heads.dtype)


@given(
    shape=st.lists(st.integers(1, 5), min_size=2, max_size=4),
    exponent=st.integers(-3, 4),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
def test_a_value_returns_within_half_a_step_of_its_own_head(shape, exponent, dtype):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 10.0**exponent
    values = values.to(dtype).transpose(0, 1)
    values[0] = 0
    back = round_trip(values)
    step = values.float().abs().amax(-1, keepdim=True) * (1 / 254 + torch.finfo(dtype).eps)
    assert back.dtype == dtype and ((back.float() - values.float()).abs() <= step + 1e-7).all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_overflow_is_not_hidden(value):
    assert not round_trip(torch.tensor([[1.0, value]])).isfinite().any()


@torch.no_grad()
def check_transport(name, fields):
    whole, call = (
        (unets.build("comfy"), unets.prompt(2, 29, 9))
        if name == "unet"
        else tiny_models.EVEN[name]()
    )
    found = []
    for eight_bit in (False, True):
        part = parallelize(
            copy.deepcopy(whole), Plan(**fields, patch_mode="sync", eight_bit=eight_bit)
        )
        error = relative_error(call(part), call(whole))
        found.append((error, part.forward._mesh.traffic.blocking_bytes))
    (exact, all_bytes), (error, fewer) = found
    assert exact < TOLERANCE and 10 * exact < error < 0.02
    if name == "unet":
        assert fewer < 0.8 * all_bytes  # halos stay whole
    else:  # a head's 16 floats become 16 bytes and a scale, and the last gather stays whole
        size = Plan(**fields).world_size
        gather = 2 * 24 * 192 * 4 * (size - 1) // size
        assert (fewer - gather) * 64 == (all_bytes - gather) * 20


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("flux", {"ulysses": 3}),
        ("flux", {"ring": 3}),
        ("wan", {"ulysses": 2, "ring": 2}),
        ("flux", {"patch": 3}),
        ("unet", {"patch": 3}),
    ],
    ids=str,
)
@pytest.mark.quick_cases("{'ring': 3")
def test_it_moves_fewer_bytes_and_stays_close(ranks, name, fields):
    ranks(Plan(**fields).world_size, check_transport, name, fields)


def test_it_is_labelled_approximate_wherever_it_acts():
    plan = Plan(ring=2, eight_bit=True)
    assert not is_exact(plan) and "8bit compression (approximate)" in describe(plan)
    assert is_exact(Plan(tp=2, eight_bit=True))
    with pytest.raises(ValueError, match=r"eight_bit is 'yes'\. Use true or false"):
        Plan(eight_bit="yes")
