"""`parallelize` on real ranks, against the unsplit model."""

import copy
import inspect

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from parallel_core import Plan, parallelize
from parallel_core.comm.mesh import build_mesh
from parallel_core.library.world import first_ranks_inputs
from support import unets
from support.tolerance import TOLERANCE, relative_error

KINDS = ["comfy", "conditional", "unconditional"]


def pair(kind, plan, **changes):
    whole = unets.build(kind, **changes)
    return whole, parallelize(copy.deepcopy(whole), plan)


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def check_exact(kind, plan):
    whole, split = pair(kind, plan)
    shapes = [(2, 16, 8), (3, 28, 4), (1, 20, 12)]
    if kind != "unconditional":  # which itself takes only multiples of four
        shapes += [(2, 17, 7), (1, 23, 1), (3, 30, 5)]
    for shape in shapes:
        prompt = unets.prompt(*shape)
        assert relative_error(prompt(split), prompt(whole)) < TOLERANCE, shape
    prompt = unets.prompt(2, 48, 8)
    whole_part = 0.1 if plan.tp == 1 else 0.4  # TP leaves resampling and shortcuts whole
    share = flops(lambda: prompt(split)) / flops(lambda: prompt(whole))
    assert share < (1 + whole_part) / plan.world_size


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "degrees",
    [
        *({"patch": 3}, {"patch": 2, "cfg": 2}, {"patch": 2, "tp": 2}),
        *(
            pytest.param(degrees, marks=pytest.mark.full)
            for degrees in ({"patch": 2}, {"patch": 4}, {"cfg": 2}, {"tp": 2, "cfg": 2})
        ),
    ],
    ids=str,
)
@pytest.mark.quick_cases("{'patch': 3}-comfy")
def test_exact_plans_equal_the_model_for_a_share_of_the_work(ranks, kind, degrees):
    plan = Plan(**degrees, patch_mode="sync")
    ranks(plan.world_size, check_exact, kind, plan)


def check_variant(kind, changes):
    whole, split = pair(kind, Plan(patch=3, patch_mode="sync"), **changes)
    prompt = unets.prompt(2, 16, 8)
    assert relative_error(prompt(split), prompt(whole)) < TOLERANCE


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("conditional", {"conv_in_kernel": 1, "conv_out_kernel": 5}),
        ("conditional", {"conv_in_kernel": 7, "center_input_sample": True}),
        ("conditional", {"use_linear_projection": True, "resnet_time_scale_shift": "scale_shift"}),
        ("conditional", {"only_cross_attention": (True, False, False), "mid_block_type": None}),
        ("conditional", {"downsample_padding": 0}),
        ("unconditional", {"downsample_type": "resnet", "upsample_type": "resnet"}),
        ("comfy", {"use_scale_shift_norm": True, "disable_self_attentions": [True, False, False]}),
    ],
)
def test_other_configurations(ranks, kind, changes):
    ranks(3, check_variant, kind, changes)


def check_residuals():
    whole, split = pair("conditional", Plan(patch=2, cfg=2, patch_mode="sync"))
    generator = torch.Generator().manual_seed(0)
    levels = [(16, 19, 6)] * 2 + [(16, 10, 3), (32, 10, 3)] + [(32, 5, 2)] * 3
    *down, middle = [torch.randn(2, *shape, generator=generator) for shape in levels]
    control = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
    prompt = unets.prompt(2, 19, 6)
    assert relative_error(prompt(split, **control), prompt(whole, **control)) < TOLERANCE
    assert relative_error(prompt(whole, **control), prompt(whole)) > 0.01


def test_controlnet_residuals_follow_their_band_and_half(ranks):
    ranks(4, check_residuals)


def check_later_changes():
    from peft import LoraConfig

    whole, split = pair("conditional", Plan(patch=2, patch_mode="sync"), downsample_padding=0)
    prompt = unets.prompt()
    before = prompt(split)
    targets = ["to_k", "to_v", "conv1", "conv_in", "downsamplers.0.conv"]
    for model in (whole, split):
        torch.manual_seed(0)
        model.add_adapter(LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    with torch.no_grad():
        assert relative_error(prompt(split), prompt(whole)) < TOLERANCE
    assert relative_error(prompt(split), before) > 0.01

    whole, split = pair("conditional", Plan(patch=2, patch_mode="sync"))
    split.fuse_qkv_projections()
    assert relative_error(prompt(split), prompt(whole)) < TOLERANCE


def test_lora_and_fusion_after_parallelize(ranks):
    ranks(2, check_later_changes)


def check_first_ranks_inputs():
    whole, split = pair("conditional", Plan(patch=3, patch_mode="sync"))
    rank = dist.get_rank()
    own = unets.prompt(height=16 + 4 * rank, seed=rank)
    assert relative_error(own(split, 500 - rank), unets.prompt()(whole, 500)) < TOLERANCE
    assert inspect.signature(split.forward) == inspect.signature(whole.forward)
    assert split.state_dict().keys() == whole.state_dict().keys()

    assert parallelize(split, Plan()) is split
    assert torch.equal(own(split), own(whole))


def test_every_call_uses_rank_zeros_inputs_until_the_plan_is_replaced(ranks):
    ranks(3, check_first_ranks_inputs)


def check_equal_inputs_stay():
    mesh, cpu = build_mesh(Plan(ulysses=3)), torch.device("cpu")
    sent, broadcast = [], mesh.world.broadcast
    mesh.world.broadcast = lambda tensor: (sent.append(tensor.shape), broadcast(tensor))
    first = {"x": torch.ones(5, 7), "context": torch.arange(9.0).bfloat16(), "scale": 2.0}
    torch.testing.assert_close(first_ranks_inputs(first, mesh, cpu), first)
    assert sent == []
    own = first | {"x": first["x"].clone()}
    own["x"][4, 6] += 1e-6 * (dist.get_rank() == 2)
    assert first_ranks_inputs(own, mesh, cpu)["x"].equal(first["x"])


def test_cpu_ranks_send_their_inputs_only_if_one_has_others(ranks):
    ranks(3, check_equal_inputs_stay)


def trajectory(model, prompt, steps=5):
    return [prompt.moved(0.05 * step)(model, 900 - 100 * step) for step in range(steps)]


def check_stale(kind, mode):
    whole, split = pair(kind, Plan(patch=3, patch_mode=mode, warmup_steps=1))
    prompt = unets.prompt(height=20)
    first, exact = trajectory(split, prompt), trajectory(whole, prompt)
    errors = list(map(relative_error, first, exact))
    assert max(errors[:2]) < TOLERANCE < min(errors[2:]), errors

    trajectory(split, unets.prompt(height=20, seed=1), steps=3)
    assert all(map(torch.equal, trajectory(split, prompt), first))

    # Where nothing moves, what is stale is also right.
    for step in range(4):
        still = prompt(split, 700 - step * 1e-4)
    assert relative_error(still, prompt(whole, 700 - 3e-4)) < TOLERANCE


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", ["displaced", "distrifusion"])
@pytest.mark.quick_cases("displaced-conditional")
def test_stale_modes_are_exact_in_warm_up_and_at_rest_and_forget_each_run(ranks, kind, mode):
    ranks(3, check_stale, kind, mode)


def check_branches():
    plan = Plan(patch=2, patch_mode="distrifusion", warmup_steps=0)
    together, apart = pair("conditional", plan)[1], pair("conditional", plan)[1]
    for step in range(4):
        both = unets.prompt().moved(0.05 * step)
        order = [0, 1] if step % 2 else [1, 0]
        halves = {
            i: unets.Prompt(both.x[i : i + 1], both.context[i : i + 1])(apart, 900 - step)
            for i in order
        }
        joined = torch.cat([halves[0], halves[1]])
        assert relative_error(joined, both(together, 900 - step)) < TOLERANCE


def test_two_models_and_separate_branches_keep_their_own_state(ranks):
    ranks(2, check_branches)


def check_thin_bands(mode):
    _, split = pair("conditional", Plan(patch=4, patch_mode=mode, warmup_steps=0))
    split.half()
    for step in range(12):
        prompt = unets.prompt(1, 16, 1, seed=0, dtype=torch.float16)
        prompt.x[:, :, 4 * (step % 4) :] *= 30 * (-1) ** step
        assert prompt(split, 990 - 80 * step).abs().max() < 100


@pytest.mark.parametrize("mode", ["sync", "displaced", "distrifusion"])
def test_bands_of_one_position_stay_bounded_in_fp16(ranks, mode):
    ranks(4, check_thin_bands, mode)


class Mixer(torch.nn.Linear):
    def forward(self, *inputs, table):
        return {"y": super().forward(inputs[0]) + inputs[1][:, None] + table.sum(0)}


def check_any_module():
    torch.manual_seed(0)
    whole = Mixer(3, 3)
    split = parallelize(copy.deepcopy(whole), Plan(cfg=2))
    for batch in (1, 2, 5):
        inputs, table = (torch.randn(batch, 3), torch.randn(batch)), torch.randn(7, 3)
        torch.testing.assert_close(split(*inputs, table=table), whole(*inputs, table=table))


def test_cfg_parallel_needs_no_policy(ranks):
    ranks(2, check_any_module)


def check_refusals():
    from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0

    plan = Plan(patch=2, patch_mode="sync")
    whole, split = pair("conditional", plan)
    prompt = unets.prompt()
    with pytest.raises(ValueError, match=r"height of 7 .* largest degree that fits is 1"):
        unets.prompt(height=7)(split)
    with pytest.raises(ValueError, match="attention_mask"):
        prompt(split, attention_mask=torch.ones(2, 128))
    split.enable_freeu(0.9, 0.2, 1.2, 1.4)
    with pytest.raises(ValueError, match="FreeU"):
        prompt(split)
    split.disable_freeu()
    split.set_attn_processor(AttnProcessor())
    with pytest.raises(ValueError, match="saw only its own band"):
        prompt(split)
    split.set_attn_processor(type("Regional", (AttnProcessor2_0,), {})())
    with pytest.raises(ValueError, match="attention processor Regional"):
        prompt(split)
    split.set_attn_processor(AttnProcessor2_0())
    assert relative_error(prompt(split), prompt(whole)) < TOLERANCE

    with pytest.raises(ValueError, match="multiples of 4, and the latent's is 18"):
        unets.prompt(height=18)(pair("conditional", plan, downsample_padding=0)[1])
    with pytest.raises(ValueError, match="takes 3 ranks, but there are 2"):
        parallelize(whole, Plan(patch=3))


def test_refusals_reach_every_rank_and_the_next_call_works(ranks):
    ranks(2, check_refusals)


def test_models_that_no_policy_covers_are_refused_before_any_process_group():
    plan, unet = Plan(patch=2), unets.build("conditional")
    with pytest.raises(ValueError, match="no policy for Linear"):
        parallelize(torch.nn.Linear(2, 2), plan)
    with pytest.raises(ValueError, match="no policy for Subclass"):
        parallelize(type("Subclass", (type(unet),), {}).from_config(unet.config), plan)
    with pytest.raises(ValueError, match="no policy for AttnSkipDownBlock2D"):
        blocks = ("DownBlock2D", "AttnSkipDownBlock2D", "DownBlock2D")
        parallelize(unets.build("unconditional", down_block_types=blocks), plan)
    with pytest.raises(ValueError, match="torchrun --nproc-per-node 2"):
        parallelize(unet, plan)
    unet.conv_out.padding_mode = "circular"
    with pytest.raises(ValueError, match=r"circular padding \(conv_out\)"):
        parallelize(unet, plan)
