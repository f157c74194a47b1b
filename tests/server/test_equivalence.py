"""Through a real ComfyUI's API, every exact split gives the stock loader's and sampler's latent."""

import itertools

import pytest
import torch

import random_models
from comfy_server import PromptFailed
from support.tolerance import TOLERANCE, relative_error
from support.workflows import CFG, Workflow, devices, patch, patch_sampler

pytestmark = pytest.mark.keeps_models
full = pytest.mark.full
SD15, SDXL = Workflow(), Workflow("sdxl-small", shape=(1, 4, 19, 5))
TINY = SD15.but(shape=(1, 4, 17, 3))
SPLITS = {
    "one worker": (1, [patch_sampler(1)]),
    "patch 2": (2, [patch_sampler(2)]),
    "patch 3": (3, [patch_sampler(3)]),
    "patch 4": (4, [patch(4)]),
    "cfg": (2, [CFG]),
    "cfg and patch 2": (4, [CFG, patch_sampler(2)]),
}


def matrix():
    """The subset takes each split but patch 4 once, and turns between the models and LoRA."""
    cases = list(itertools.product([SD15, SDXL], [None, 0.8]))
    for index, name in enumerate(SPLITS):
        for workflow, lora in cases:
            marks = [] if name != "patch 4" and (workflow, lora) == cases[index % 4] else [full]
            yield pytest.param(
                name, workflow, lora, marks=marks, id=f"{name}-{workflow.family}-{lora}"
            )


@pytest.mark.parametrize(("name", "workflow", "lora"), list(matrix()))
@pytest.mark.quick_cases("[patch 2-sd15-small-0.8")
def test_split_equals_stock(server, name, workflow, lora):
    workers, split = SPLITS[name]
    assert server.error(workflow.but(lora=lora), *split) < TOLERANCE

    reports = server.state()["reports"]
    assert [report["exact"] for report in reports] == [2] * workers
    for report in reports:
        assert (report["traffic"]["exact"]["blocking_bytes"] > 0) == ("patch" in name)
    if lora:
        assert relative_error(server.stock(workflow.but(lora=lora)), server.stock(workflow)) > 0.01


def test_changes_keep_the_processes_and_leave_no_trace(server):
    server.sample(SD15, patch(2))
    pids = server.state()["pids"]
    for workflow in (
        SD15.but(lora=0.8),
        SD15.but(lora=-0.3),
        SD15,
        SDXL,
        SD15.but(shape=(3, 4, 17, 3)),
    ):
        assert server.error(workflow, patch(2)) < TOLERANCE
    server.sample(SD15, patch(2, "distrifusion", warmup=0))
    assert server.error(SD15, patch(2)) < TOLERANCE
    assert server.state()["pids"] == pids


def three_conditionings(graph, inputs):
    middle = graph.add("SeededConditioning", seed=3, tokens=77, width=768, pooled=0)
    guider = graph.add(
        "DualCFGGuider",
        **{"model": inputs["model"], "cond1": inputs["positive"], "cond2": middle},
        **{"negative": inputs["negative"], "cfg_conds": 3.0, "cfg_cond2_negative": 2.0},
        style="regular",
    )
    sigmas = graph.add(
        "BasicScheduler", model=inputs["model"], scheduler="karras", steps=2, denoise=1
    )
    return graph.add(
        "SamplerCustomAdvanced",
        noise=graph.add("RandomNoise", noise_seed=7),
        sampler=graph.add("KSamplerSelect", sampler_name="euler"),
        **{"guider": guider, "sigmas": sigmas, "latent_image": inputs["latent_image"]},
    )


@pytest.mark.parametrize("degree", [pytest.param(1, marks=full), 2])
@pytest.mark.parametrize(
    ("workflow", "calls_by_half"),
    [
        (TINY.but(sampler=(("cfg", 1.0),)), (2, 0)),
        (TINY.but(custom=three_conditionings), (2, 2)),
        (TINY.but(negative_tokens=385), (2, 2)),
        (TINY.but(negative_tokens=385, custom=three_conditionings), (2, 2)),
        (SD15.but(shape=(3, 4, 17, 3)), (2, 2)),
    ],
    ids=["cfg 1", "three conditionings", "unbatched", "one of three unbatched", "three images"],
)
def test_cfg_parallel_when_the_halves_are_not_a_pair(server, workflow, calls_by_half, degree):
    assert server.error(workflow, CFG, patch(degree)) < TOLERANCE
    assert server.calls() == [(calls, 0) for calls in calls_by_half for _ in range(degree)]


@pytest.mark.quick
def test_cfg_parallel_serves_a_family_without_a_policy(server):
    for words in (77, 30):
        workflow = Workflow(
            "wan-humo-small", shape=(1, 16, 3, 6, 4), lora=0.8, negative_tokens=words
        )
        assert server.error(workflow, CFG) < TOLERANCE
        assert server.calls() == [(2, 0)] * 2


def v_prediction(graph, model):
    return graph.add("ModelSamplingDiscrete", model=model, sampling="v_prediction", zsnr=False)


def with_area(graph, prompt):
    other = graph.add("SeededConditioning", seed=5, tokens=77, width=768, pooled=0)
    area = {"width": 64, "height": 160, "x": 0, "y": 64, "strength": 1.0}
    other = graph.add("ConditioningSetArea", conditioning=other, **area)
    return graph.add("ConditioningCombine", conditioning_1=prompt, conditioning_2=other)


@pytest.mark.parametrize(
    "change",
    [
        {"model": v_prediction},
        pytest.param({"positive": with_area}, marks=full),
        pytest.param({"sampler": (("sampler_name", "heun"),)}, marks=full),
    ],
    ids=["model sampling", "area", "heun"],
)
def test_what_the_host_does_around_the_denoiser_still_works(server, change):
    base = SD15.but(shape=(1, 4, 35, 9))
    workflow = base.but(**change)
    assert server.error(workflow, patch(2)) < TOLERANCE
    assert relative_error(server.stock(workflow), server.stock(base)) > 0.001


@full
def test_v_prediction_marker_of_a_checkpoint(server):
    name, markers = "checkpoints/sub folder/v.safetensors", {"v_pred": torch.tensor([])}
    random_models.write_model(server.models / name, "sdxl-small", extras=markers)
    workflow = SDXL.but(file=name)
    assert server.error(workflow, patch(2)) < TOLERANCE
    assert relative_error(server.stock(workflow), server.stock(SDXL)) > 0.01
    saved_on_windows = workflow.but(file=name.replace("/", "\\"))
    assert (
        relative_error(server.sample(saved_on_windows, patch(2)), server.stock(workflow))
        < TOLERANCE
    )


@full
def test_diffusion_model_in_each_weight_dtype(server):
    name = "diffusion_models/unet.safetensors"
    random_models.write_model(server.models / name, "sd15-small")
    plain = SD15.but(file=name, lora=0.8)
    for weight_dtype in ("default", "fp8_e4m3fn"):
        assert server.error(plain.but(weight_dtype=weight_dtype), patch(2)) < TOLERANCE
    fp8 = server.stock(plain.but(weight_dtype="fp8_e4m3fn"))
    assert relative_error(fp8, server.stock(plain)) > 0.001


def test_listed_devices(server):
    assert server.error(SD15, devices("CPU; cpu,"), patch(2)) < TOLERANCE
    # Two CPU workers are also what `auto` gives. Only the list can forbid a third.
    with pytest.raises(PromptFailed, match="Set Devices lists 2"):
        server.sample(SD15, devices("CPU; cpu,"), patch(3))


def test_a_prompt_that_reaches_no_worker_shows_no_reports(server):
    """Otherwise the previous run's reports could pass for evidence that a run was split."""
    server.sample(SD15, patch(2))
    assert len(server.last_reports()) == 2
    server.latent(server.graph(SD15))
    assert server.last_reports() == server.state()["reports"] == []


LONGER = SD15.but(sampler=(("steps", 5),), shape=(1, 4, 25, 3))


@pytest.mark.parametrize("mode", ["displaced", pytest.param("distrifusion", marks=full)])
def test_stale_modes_warm_up_and_start_afresh(server, mode):
    first = server.sample(LONGER, patch(3, mode, warmup=2))
    assert server.calls() == [(3, 2)] * 3
    assert relative_error(first, server.stock(LONGER)) > TOLERANCE

    server.sample(LONGER.but(sampler=(("steps", 4), ("seed", 8))), patch(3, mode, warmup=2))
    assert torch.equal(server.sample(LONGER, patch(3, mode, warmup=2)), first)
    assert server.error(LONGER, patch(3, mode, warmup=4)) < TOLERANCE


@full
def test_each_branch_reads_its_own_history(server):
    """A prompt repeated five times means the same, but is not batched with the other one."""

    def five_times(graph, prompt):
        longer = prompt
        for _ in range(4):
            longer = graph.add(
                "ConditioningConcat", conditioning_to=longer, conditioning_from=prompt
            )
        return longer

    stale = patch(2, "displaced", warmup=1)
    batched = server.sample(LONGER, stale)
    assert server.calls() == [(2, 3)] * 2
    assert (
        relative_error(server.sample(LONGER.but(positive=five_times), stale), batched) < TOLERANCE
    )
    assert server.calls() == [(4, 6)] * 2
    assert relative_error(server.sample(LONGER, CFG, stale), batched) < TOLERANCE
    assert server.calls() == [(2, 3)] * 4


@full
def test_warm_up_counts_steps_and_not_calls(server):
    workflow = LONGER.but(sampler=(("steps", 4), ("sampler_name", "dpm_2")))
    server.sample(workflow, patch(2, "displaced", warmup=1))
    assert server.calls() == [(4, 3)] * 2
