"""The memory model against the real layers, and the planner's use of it against the loader's."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import random_models
from families import FAMILIES
from parallel_core import Plan, nested
from parallel_core.cli.models import SMALL
from parallel_core.engine.model_plan import ModelPlan, sharding_for
from parallel_core.planning.memory import RankMemory, WeightBytes, check_state_fits, footprint_of
from parallel_core.planning.trace import trace
from support.buffers import lasting_buffers
from workload import Case, as_one_rank, busiest_rank, guessing_for, pack_module

full = pytest.mark.full
META, HALF = torch.device("meta"), torch.float16
SIZES = {
    "sdxl-small": (68, 44),  # Its levels have odd sizes, and its bands are unequal.
    "flux-small": (64, 48),
    "sd35-small": (64, 48),  # Some of its blocks have a second attention layer.
    "wan-small": (4, 32, 24),
    "wan-vace-small": (4, 32, 24),  # It has a second stack.
    "minimax-small": (8, 64, 48),  # Its heads together are wider than its stream.
}
MORE_SIZES = {
    **dict.fromkeys(["sd15-small", "pixart-sigma-small", "flux2-small"], (64, 48)),
    **dict.fromkeys(["lumina-small", "zimage-small"], (96, 96)),
    "hunyuan-small": (4, 32, 24),
    **dict.fromkeys(["qwen-small", "anima-small"], (1, 64, 48)),
    "krea2-small": (1, 96, 96),
    "chroma-small": (64, 48),
    **dict.fromkeys(["wan-s2v-small", "wan-animate-small"], (4, 32, 24)),
    "ltx23-small": (4, 8, 6),
}
CASES = [*SIZES.items(), *(pytest.param(*case, marks=full) for case in MORE_SIZES.items())]
PLANS = [Plan(patch=2), Plan(patch=3, eight_bit=True), Plan(patch=2, shares=(2, 1))]


def one_prompt(name, size, device=META):
    network = random_models.build(name, HALF).to(META)
    case = Case(replace(FAMILIES[name], guided=False), size)
    return network, case.inputs(network, HALF, device)


def state_of(network, inputs, plan):
    shape, text = nested.tensors(inputs)[0].shape, inputs["context"].shape[1]
    footprint = footprint_of(ModelPlan(network, plan), shape, HALF.itemsize, text_tokens=text)
    return RankMemory(footprint, plan).state()


def allocated(network, inputs, plan):
    """Return the bytes of the buffers that outlast two calls of the real layers."""
    mesh = busiest_rank(network, plan, nested.tensors(inputs)[0].shape[-2])
    sharding_for(network, plan, 0).cut_weights()
    seam = getattr(network, "_forward", network.forward)
    model = SimpleNamespace(network=network, forward=lambda named: seam(**named))
    with (
        pytest.MonkeyPatch.context() as patch,
        lasting_buffers() as nbytes,
        guessing_for(network),
        as_one_rank(model, replace(plan, warmup_steps=0), mesh, inputs) as (call, _),
    ):
        patch.setattr("comfy.model_management.get_free_memory", lambda *_: (1 << 40, 0))
        call()
        call()
        return nbytes()


@pytest.mark.parametrize(("name", "size"), CASES)
@torch.inference_mode()
def test_stale_bytes_are_what_the_layers_allocate(name, size):
    if not FAMILIES[name].is_in_comfyui():
        pytest.skip(f"this ComfyUI has no {name}")
    # The text of these models is in the image's stream, where the estimate does not see it.
    has_text = name in ("lumina-small", "zimage-small", "krea2-small", "minimax-small")
    tolerance = 0.05 if has_text else 0.01
    for plan in PLANS:
        network, inputs = one_prompt(name, size)
        expected = state_of(network, inputs, plan).stale
        assert expected == pytest.approx(allocated(network, inputs, plan), rel=tolerance), plan


@torch.inference_mode()
def test_tensor_parallel_divides_stale_bytes_and_exact_plans_keep_none():
    for plan in (Plan(patch=2, tp=2), Plan(patch=2, patch_mode="sync"), Plan(ulysses=2)):
        network, inputs = one_prompt("wan-small", SIZES["wan-small"])
        expected = state_of(network, inputs, plan).stale
        assert expected == pytest.approx(allocated(network, inputs, plan), rel=0.01), plan


@pytest.mark.parametrize(("name", "text_tokens"), [("sdxl-small", 77), ("flux-small", 512)])
@torch.inference_mode()
def test_the_keys_of_diffusers_models_are_those_that_a_trace_finds(name, text_tokens):
    network = SMALL[name].empty(HALF)
    inputs = SMALL[name].inputs(network, 1, (512, 384, None), HALF, "cpu")
    model_plan, latent = ModelPlan(network, Plan(patch=2)), next(iter(inputs.values()))
    traced = Counter()
    work = trace(network, model_plan, lambda named: network(**named), inputs)
    for layer, count in work.attention.items():
        traced[layer.head_size] += count * layer.nbytes // HALF.itemsize
    assert traced
    assert footprint_of(model_plan, latent.shape, 2, text_tokens=text_tokens).keys == traced


def test_a_run_that_fits_only_in_eight_bits_is_not_refused():
    network, inputs = one_prompt("flux", (128, 128))
    plain, eight_bit = Plan(patch=2), Plan(patch=2, eight_bit=True)
    check_state_fits(ModelPlan(network, eight_bit), state_of(network, inputs, eight_bit), 2e9)
    with pytest.raises(ValueError, match="keeps every layer's keys and values"):
        check_state_fits(ModelPlan(network, plain), state_of(network, inputs, plain), 2e9)


def test_offload_leaves_two_buffers_of_the_largest_block():
    assert WeightBytes.of(100, 0, [10, 30, 20, 20]).min_resident == 20 + 2 * 30
    assert WeightBytes.of(100, 0, [10, 80]).min_resident == 100  # Streaming would gain nothing.


class HostModel:
    """As much of ComfyUI's `BaseModel` as the loader and the planner read."""

    manual_cast_dtype = None

    def __init__(self, network):
        self.diffusion_model = network

    def get_dtype(self):
        return HALF

    def memory_required(self, shape, cond_shapes=None):
        return 1e4 * shape[0] * shape[-2] * shape[-1]

    def extra_conds_shapes(self, **_):
        return {}


@pytest.mark.parametrize(
    ("name", "fields", "controlnets"),
    [
        ("sdxl-small", {"patch": 2}, 0),
        ("sdxl-small", {"patch": 3, "eight_bit": True}, 2),
        ("sdxl-small", {"tp": 2}, 1),
        ("flux-small", {"patch": 2, "cfg": 2, "eight_bit": True}, 0),
        ("flux-small", {"patch": 2, "cache": "teacache"}, 0),
        ("wan-small", {"ulysses": 2, "cache": "taylorseer", "cache_per_block": True}, 0),
    ],
)
@torch.inference_mode()
def test_the_planner_offloads_exactly_what_the_loader_would_lack(name, fields, controlnets):
    network, inputs = one_prompt(name, SIZES[name], "cpu")
    auto_plan, jobs, machines, comfy_trace = map(
        pack_module,
        (
            "nodes.remote_model.auto_plan",
            "parallel_core.runtime.job",
            "parallel_core.planning.machine",
            "parallel_core.comfyui.trace",
        ),
    )
    plan, shape = pack_module("parallel_core").Plan(**fields), inputs["x"].shape
    model, model_plans = HostModel(network), comfy_trace.model_plans_of(network)
    specs = tuple(jobs.ControlNetSpec(n, {}, {}, 3_000_000) for n in range(controlnets))
    source = jobs.Source("diffusion_models", "model.safetensors")
    job = jobs.Job(0, source, 0, {}, plan, ("cpu",) * plan.world_size, None, specs)
    conds = {side: [{"cross_attn": inputs["context"]}] for side in ("positive", "negative")}
    budget = auto_plan.Budget(model, model_plans.checked(plan), job, shape, conds)
    state = budget.record_call((2, *shape[1:]), SimpleNamespace(branch=0, time=1.0), chunks=2)

    memory = RankMemory(budget.footprint(model_plans.checked(plan), shape), plan)
    weights, _ = memory.weights(comfy_trace.placed_weight_bytes(network, {}, model_plans))
    needed = weights + budget.need(state.total).min_bytes
    host = SimpleNamespace(session=SimpleNamespace(devices=()), profiler=None)
    planner = auto_plan.AutoPlanner(model, {}, host, model_plans)
    for lacking in (0, 1000):
        device = machines.Device("cpu", machines.Speed(*[1e9] * 7), needed - lacking)
        machine = machines.Machine((device,) * plan.world_size, machines.Link(1e9, 0))
        advice = planner.advise(
            job,
            None,
            machine,
            budget,
            pack_module("nodes.remote_model.capture_inputs").Step(inputs, 2, {}),
        )
        prediction = advice.option.prediction
        assert prediction.streamed + prediction.lacking == pytest.approx(lacking, abs=1)


@pytest.mark.skipif(not FAMILIES["minimax-small"].is_in_comfyui(), reason="an older ComfyUI")
def test_minimaxs_references_count_as_tokens():
    network, shape = random_models.build("minimax-small", HALF), (1, 24, 4, 8, 8)
    budgets, jobs = map(pack_module, ("nodes.remote_model.budget", "parallel_core.runtime.job"))
    plan = pack_module("parallel_core").Plan(cache="teacache")
    model_plan = pack_module("parallel_core.engine.model_plan").ModelPlan(network, plan)
    model, job = HostModel(network), jobs.Job(0, None, 0, {}, plan, ("cpu",), None, ())

    def need(**cond):
        budget = budgets.Budget(model, model_plan, job, shape, {"positive": [cond]})
        return budget.need(budget.state_bytes().total).min_bytes

    assert need(minimax_refs=[{"kind": "video", "latent": torch.zeros(shape)}]) == 2 * need()
