"""Compression in the library: fewer bytes, and an error that is small and bounded."""

import copy
import unittest
from dataclasses import replace

import pytest
import torch

from parallel_core import Plan, parallelize
from parallel_core.cli.options import parse_plan
from parallel_core.plan import COMPRESSIONS, compression_of, describe, is_exact, with_compression
from support import tiny_models, unets
from support.tolerance import TOLERANCE, relative_error


@torch.no_grad()
def check_transport(name, fields):
    whole, call = (
        (unets.build("comfy"), unets.prompt(2, 29, 9))
        if name == "unet"
        else tiny_models.EVEN[name]()
    )
    expected, found = call(whole), []
    for option in ({}, {"eight_bit": True}, {"compression": "4bit"}):
        part = parallelize(copy.deepcopy(whole), Plan(**fields, patch_mode="sync", **option))
        error = relative_error(call(part), expected)
        found.append((error, part.forward._mesh.traffic.blocking_bytes))
    (exact, all_bytes), (error, fewer), (coarse_error, fewest) = found
    assert exact < TOLERANCE and 10 * exact < error < 0.02 and error < coarse_error < 0.2
    if name == "unet":
        assert fewest < fewer < 0.8 * all_bytes  # Halos stay whole.
    else:  # A head's 16 floats become 16 bytes and a scale, and the last gather stays whole.
        size = Plan(**fields).world_size
        gather = 2 * 24 * 192 * 4 * (size - 1) // size
        assert (fewer - gather) * 64 == (all_bytes - gather) * 20
        assert (fewest - gather) / (all_bytes - gather) == pytest.approx(8.5 / 64, rel=0.01)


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


@pytest.mark.parametrize("name", COMPRESSIONS[1:])
def test_it_is_labelled_approximate_wherever_it_acts(name):
    plan = parse_plan(f"ring=2,compression={name.upper()}")
    assert not is_exact(plan) and f"{name} compression (approximate)" in describe(plan)
    for other in ("tp", "cfg", "batch"):
        plan = Plan(**{other: 2}, compression=name)
        assert is_exact(plan) and "compression" not in describe(plan)


def test_eight_bit_means_8bit():
    plan = Plan(ring=2, eight_bit=True)
    assert compression_of(plan) == compression_of(replace(plan, compression="8bit")) == "8bit"
    assert compression_of(replace(plan, ring=3)) == "8bit"
    assert is_exact(replace(plan, eight_bit=False)) and is_exact(with_compression(plan, "none"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"eight_bit": "yes"}, r"eight_bit is 'yes'\. Use true or false"),
        ({"compression": "2bit"}, r"is '2bit'\. Use one of: none, 8bit, 4bit, residual"),
        ({"compression": ["4bit"]}, r"is \['4bit'\]"),
        *(({"compression": x}, f"is {x!r} .did you mean '4bit'") for x in ("4-bit", "4Bit", 4)),
        ({"compression": None}, "is None .did you mean 'none'"),
        ({"compression": "4bit", "eight_bit": True}, "is '4bit'. Turn eight_bit off to use 4bit"),
    ],
    ids=str,
)
def test_bad_input_names_the_value_and_the_remedy(fields, message):
    with pytest.raises(ValueError, match=message):
        Plan(ring=2, **fields)


@torch.no_grad()
def check_no_effect(fields):
    whole, call = tiny_models.EVEN["flux"]()
    with unittest.TestCase().assertLogs("distri") as logged:
        part = parallelize(copy.deepcopy(whole), Plan(**fields))
    assert relative_error(call(part), call(whole)) < TOLERANCE
    return logged.output[0]


@pytest.mark.parametrize("split", ["cfg", "batch", "tp"])
def test_without_a_split_of_the_tokens_it_says_that_it_has_no_effect(ranks, split):
    text, _ = ranks(2, check_no_effect, {split: 2, "compression": "residual"})
    assert "compression residual has no effect" in text
