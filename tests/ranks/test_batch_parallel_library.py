"""`Plan(batch=)` in the library, on real ranks."""

import copy
import os
import subprocess
import sys
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist

from environment import ROOT
from parallel_core import Plan, parallelize
from parallel_core.cli.options import parse_plan
from parallel_core.library import batch_parallel
from support import unets
from support.pipelines import build, call, denoiser
from support.tolerance import TOLERANCE, relative_error

full = pytest.mark.full


def batches_seen_by(layer):
    seen = []
    layer.register_forward_hook(lambda _, given, __: seen.append(len(given[0])))
    return seen


def check_parts(plan, samples_by_batch):
    whole = unets.build("conditional")
    split = parallelize(copy.deepcopy(whole), parse_plan(plan))
    seen = batches_seen_by(split.conv_in)
    for batch, expected in samples_by_batch.items():
        prompt = unets.prompt(batch, 17, 7)
        assert relative_error(prompt(split), prompt(whole)) < TOLERANCE
        assert seen[-1] == expected[dist.get_rank()]
        seen.clear()
        prompt(split)
        assert len(seen) == 1  # The proof is made once.


@pytest.mark.parametrize(
    ("plan", "samples_by_batch"),
    [
        ("batch=3", {5: [2, 2, 1], 2: [1, 1, 1]}),  # The idle rank repeats a sample.
        ("batch=3,shares=1:3:2", {6: [1, 3, 2]}),
        pytest.param("batch=2,cfg=2", {7: [2, 2, 2, 1], 3: [1] * 4, 1: [1] * 4}, marks=full),
        pytest.param("batch=2,tp=2", {3: [2, 2, 1, 1]}, marks=full),
        pytest.param("batch=2,patch=2,patch_mode=sync", {3: [2, 2, 1, 1]}, marks=full),
    ],
)
def test_each_rank_computes_only_its_samples(ranks, plan, samples_by_batch):
    ranks(parse_plan(plan).world_size, check_parts, plan, samples_by_batch)


def check_warning():
    split = parallelize(unets.build("unconditional"), Plan(batch=3))
    with mock.patch.object(batch_parallel, "log") as log:
        unets.prompt(3)(split)
        assert not log.warning.called
        for _ in range(2):
            unets.prompt(2)(split)
    assert log.warning.call_count == (dist.get_rank() == 0)


def test_too_few_samples_are_warned_of_once(ranks):
    ranks(3, check_warning)


def check_pipeline(name, plan):
    count = {"num_images_per_prompt": 3}
    pipe, whole = build(name), build(name)
    parallelize(denoiser(pipe), parse_plan(plan), resident_percent=50)
    expected = call(whole, **count)
    assert len(expected) == 3 and relative_error(call(pipe, **count), expected) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "plan"),
    [
        ("sd", "batch=3"),  # Its scheduler is ancestral.
        pytest.param("sdxl", "batch=2,cfg=2", marks=full),
        pytest.param("pixart", "batch=2,ulysses=2", marks=full),
        pytest.param("pixart", "batch=2,tp=2", marks=full),
        pytest.param("flux", "batch=2,ring=2", marks=full),
    ],
)
def test_a_pipeline_gives_its_own_pictures(ranks, name, plan):
    ranks(parse_plan(plan).world_size, check_pipeline, name, plan)


@torch.no_grad()
def check_fused_weights():
    whole = unets.build("conditional")
    split = parallelize(copy.deepcopy(whole), Plan(batch=2), resident_percent=0)
    unets.prompt(2)(split)  # This leaves the next call's first block on the device.
    for weight in (*whole.parameters(), *split.parameters()):
        weight.mul_(1.5)
    path, are_new = "down_blocks.0.resnets.0.conv1", []
    fused = whole.get_submodule(path).weight
    split.get_submodule(path).register_forward_pre_hook(
        lambda layer, _: are_new.append(layer.weight.equal(fused))
    )
    prompt = unets.prompt(3)  # Another size of batch takes another proof.
    assert relative_error(prompt(split), prompt(whole)) < TOLERANCE
    assert len(are_new) > 1 and all(are_new)


def test_a_proof_after_fusing_a_lora_sees_no_old_streamed_weights(ranks):
    ranks(2, check_fused_weights)


def check_cache(plan):
    """The last sample leaps at every other step, and then no rank may skip."""
    alone, split = (denoiser(build("pixart")) for _ in range(2))
    cached = "cache=first_block,cache_threshold=0.2"
    parallelize(alone, parse_plan(cached))
    parallelize(split, parse_plan(f"{plan},{cached}"))
    seen = batches_seen_by(split.transformer_blocks[-1].ff)
    generator = torch.Generator().manual_seed(0)
    x, text = (torch.randn(2, *shape, generator=generator) for shape in ((4, 8, 8), (7, 12)))
    sizes, computed = {"resolution": None, "aspect_ratio": None}, []
    for step in range(6):
        x = x + 1e-3
        if step % 2 == 0:
            x[-1] = torch.randn(x.shape[1:], generator=generator)
        inputs = (x, text, torch.full((2,), 900.0 - step), sizes)
        seen.clear()
        assert relative_error(split(*inputs).sample, alone(*inputs).sample) < TOLERANCE
        computed.append(bool(seen))
    assert computed == [True, False] * 3


@pytest.mark.parametrize("plan", ["batch=3", pytest.param("batch=2,cfg=2", marks=full)])
def test_a_cache_decides_as_on_one_rank(ranks, plan):
    ranks(parse_plan(plan).world_size, check_cache, plan)


def check_mixing_model():
    model = unets.build("conditional")
    model.mid_block.register_forward_hook(lambda _, __, x: x + x.roll(1, 0) / 2)
    prompt = unets.prompt(4)
    split = parallelize(copy.deepcopy(model), Plan(batch=3))
    message = "Batch parallel 3 on UNet2DConditionModel has failed its proof: .* differs"
    with pytest.raises(ValueError, match=message):
        prompt(split)
    with mock.patch.dict(os.environ, DISTRI_IGNORE_PROOF="1"):
        assert relative_error(prompt(split), prompt(model)) > 100 * TOLERANCE


def test_a_model_that_mixes_samples_is_refused_on_every_rank(ranks):
    ranks(3, check_mixing_model)


def check_motion_modules():
    torch.manual_seed(0)
    blocks = {"block_out_channels": (16, 16), "layers_per_block": 1, "norm_num_groups": 4}
    model = diffusers.UNetMotionModel(
        down_block_types=("CrossAttnDownBlockMotion", "DownBlockMotion"),
        up_block_types=("UpBlockMotion", "CrossAttnUpBlockMotion"),
        **{"cross_attention_dim": 12, "num_attention_heads": 2, "motion_num_attention_heads": 2},
        **blocks,
    ).eval()
    # Its text has an entry for each frame of each video, so a cut by videos would not reach it.
    inputs = (torch.randn(2, 4, 3, 8, 8), 500, torch.randn(2 * 3, 5, 12))
    model(*inputs)
    with pytest.raises(ValueError, match="on UNetMotionModel has failed its proof"):
        parallelize(model, Plan(batch=2))(*inputs)


@full
def test_diffusers_motion_model_is_refused_by_name(ranks):
    ranks(2, check_motion_modules)


SCRIPT = """
import torch
from parallel_core import Plan, parallelize

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.GroupNorm(2, 8))
x, seen = torch.randn(5, 3, 9, 7), []
expected = model(x)
model[0].register_forward_hook(lambda _, given, __: seen.append(len(given[0])))
torch.testing.assert_close(parallelize(model, Plan(batch=3))(x), expected, atol=1e-5, rtol=0)
print(f"rank {torch.distributed.get_rank()} had {seen[-1]}.")
"""


@full
def test_a_script_under_torchrun(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *torchrun, "--nproc-per-node=3", tmp_path / "script.py"]
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    run = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    for rank, count in enumerate([2, 2, 1]):
        assert f"rank {rank} had {count}." in run.stdout, run.stderr
