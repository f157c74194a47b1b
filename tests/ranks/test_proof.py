"""A proof tells a fault from rounding: on real ranks, in each dtype, and for every family."""

import copy
from itertools import product

import pytest
import torch

from parallel_core import Plan
from parallel_core.comm.mesh import build_mesh
from parallel_core.policies import policy_for
from support.proofs import FAULTS, deep_wan, inputs_of, prove
from support.tiny_models import TINY, TRANSFORMERS

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FAMILIES = ["comfy unet, two heads", *(name for name in TRANSFORMERS if name.startswith("comfy"))]
IN_CI = {("comfy flux, everything", "bf16"), ("comfy unet, two heads", "fp16")}


def _with_and_without(fault, dtype, gate):
    plant, plan = FAULTS[fault]
    model, inputs = deep_wan(gate)
    sound = prove(model, inputs, dtype, **plan)
    with plant(model):
        return sound, prove(model, inputs, dtype, **plan)


@pytest.mark.quick_cases("bf16")
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_proof(ranks, fault, dtype):
    for sound, faulty in ranks(2, _with_and_without, fault, DTYPES[dtype], 1):
        assert (sound.outcome, faulty.outcome) == ("verified", "failed"), (sound, faulty)


def test_a_fault_behind_small_gates_shows_in_its_layer(ranks):
    fault = "a wrong cut of the rotary table"
    for sound, faulty in ranks(2, _with_and_without, fault, torch.bfloat16, 0.002):
        assert sound.outcome == "verified"
        assert faulty.outcome == "failed" and "its layer blocks.0.self_attn.o" in faulty.text


def _every_split(name, dtype):
    meshes = {axis: build_mesh(Plan(**{axis: 2})) for axis in ("patch", "tp")}
    model, call = TINY[name]()
    for path in (path for stack in policy_for(model).stacks for path in stack.blocks):
        while 0 < len(blocks := model.get_submodule(path)) < 4:  # The proof must leave some out.
            blocks.insert(0, copy.deepcopy(blocks[0]))
    inputs = inputs_of(model, call)
    splits = ["tp", "patch", *["ulysses", "ring"] * bool(policy_for(model).stacks)]
    return {
        s: prove(model, inputs, dtype, meshes.get(s, meshes["patch"]), **{s: 2}) for s in splits
    }


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(*case, marks=() if case in IN_CI else pytest.mark.full)
        for case in product(FAMILIES, DTYPES)
    ],
)
def test_no_family_raises_a_false_alarm(ranks, name, dtype):
    verdicts, _ = ranks(2, _every_split, name, DTYPES[dtype])
    assert {verdict.outcome for verdict in verdicts.values()} == {"verified"}, verdicts
