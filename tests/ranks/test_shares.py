"""Unequal shares on real ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from parallel_core import Plan, parallelize
from support.tiny_models import TINY, TRANSFORMERS
from support.tolerance import TOLERANCE, relative_error

full = pytest.mark.full
UNETS = ["comfy unet, two heads", "diffusers conditional unet"]
SHARES = (1, 4, 2, 3)


@torch.no_grad()
def flop_of_an_exact_share(name, fields):
    whole, call = TINY[name]()
    plan = Plan(patch_mode="sync", shares=SHARES[: dist.get_world_size()], **fields)
    part = parallelize(copy.deepcopy(whole), plan)
    with FlopCounterMode(display=False) as flop:
        output = call(part)
    assert relative_error(output, call(whole)) < TOLERANCE
    return flop.get_total_flops()


SOME = ["comfy flux, everything", "comfy wan, time by frame"]
SPLITS = [{"ulysses": 3}, {"ring": 3}, {"patch": 3}, {"tp": 3}]
HYBRIDS = [{"ulysses": 2, "ring": 2}, {"ulysses": 2, "tp": 2}]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        *((name, fields) for name in SOME for fields in SPLITS),
        *((name, {"tp": 3}) for name in UNETS),
        *(pytest.param(n, f, marks=full) for n in TRANSFORMERS if n not in SOME for f in SPLITS),
        *(pytest.param(name, fields, marks=full) for name in SOME for fields in HYBRIDS),
    ],
    ids=str,
)
def test_weighted_splits_are_exact_and_weighted(ranks, name, fields):
    flop = ranks(Plan(**fields).world_size, flop_of_an_exact_share, name, fields)
    assert flop[1] > flop[0]
