"""A comparison repeats any workflow's work, and leaves its next result the same, bit for bit."""

import shutil

import pytest
import torch

from comfy_server import PromptFailed
from support import features
from support.audio_video import AV_WORKFLOWS
from support.comparing import compare, order, wait_for_call
from support.feature_caches import FLUX as SLOW_FLUX
from support.feature_caches import METHODS
from support.features import SD3, SD15, WAN, with_node
from support.gguf_models import gguf_pair
from support.processes import eventually
from support.server import TELLS_FILES
from support.tolerance import TOLERANCE
from support.workflows import (
    CFG,
    FALLS_BACK,
    LAST,
    STOCK,
    auto,
    batch,
    offload,
    patch,
    patch_sampler,
    sequence,
    tp,
    workflow_of,
)

full = pytest.mark.full
WATCHED = WAN.but(model=with_node("Watched"))


def sampled(workflow, steps, name="euler", **more):
    return workflow.but(sampler=(("steps", steps), ("sampler_name", name), *more.items()))


def check(server, workflow, *split):
    """Return the result, after which the same run must give the same latent."""
    before = server.sample(workflow, *split)
    plan, result = server.status()["run"]["plan"], compare(server)
    assert result["plan"] == plan and result["gain"] > 0
    assert server.request("/testing/fallback")["counted_bytes"] == 0
    torch.testing.assert_close(server.sample(workflow, *split), before, rtol=0, atol=0)
    return result


def places(server):
    return [call["place"] for call in order(server) if call["place"] != "run"]


EXACT = {
    "inpainting a batch": (features.from_picture(SD15.but(shape=(3, 4, 9, 5)), True), [batch(3)]),
    "the sampler node": (SD15, [STOCK, patch_sampler(2)]),
    "three ranks and a lora": (sampled(WAN.but(lora=0.8), 7, "heun"), [STOCK, tp(3)]),
    "ancestral": (sampled(WAN, 5, "euler_ancestral"), [CFG]),
    "with a noise tree": (sampled(WAN, 5, "dpmpp_2m_sde"), [sequence(ring=3)]),
    "uni_pc": (sampled(WAN, 6, "uni_pc"), [sequence(2)]),
    "one streamed worker": (WAN, [offload(0)]),
    "momentum": (
        sampled(WAN.but(model=with_node("APG", eta=1.0, norm_threshold=5.0, momentum=0.5)), 6),
        [sequence(2)],
    ),
    **{
        name: (features.UNET[name], [patch(2)])
        for name in ("controlnet", "control-lora", "t2i adapter", "hook lora", "merge", "pag")
    },
    "hook keyframes": (features.UNET["hook keyframes, unbatched"], [STOCK, patch(2)]),
    **{
        name: (features.TRANSFORMER[name], [sequence(2)])
        for name in ("perp-neg guider", "flux controlnet", "context windows", "easy cache")
    },
    **{
        name: (AV_WORKFLOWS[name], [sequence(2)])
        for name in ("minimax, keyframes", "ltx 2.3, image")
    },
    **{
        f"{name}, before ours": (workflow.but(lora=0.8), [STOCK, LAST, sequence(2)])
        for name, workflow in {
            "guidance": WAN.but(model=with_node("AttentionGuidance", guidance=3.0, how="loaded")),
            "chunks": WAN.but(model=with_node("ChunkedFeedForward")),
        }.items()
    },
    "inferred policy": (workflow_of("wan-humo-small", shape=WAN.shape), [sequence(2)]),
}


@full
@pytest.mark.parametrize("name", EXACT)
def test_an_exact_plan_gives_stocks_result(server, name):
    workflow, split = EXACT[name]
    features.provide_files(server)
    server.needs_nodes_of(workflow)
    assert check(server, workflow, *split)["difference"] < TOLERANCE


@full
def test_gguf_stays_quantised_on_both_sides(server):
    quantised, _ = gguf_pair(server, WAN.but(lora=0.8), "Q8_0")
    result = check(server, quantised, sequence(2))
    assert result["stock_is"] == "resident" and result["difference"] < TOLERANCE


@full
@pytest.mark.parametrize(("steps", "calls", "timed"), [(1, 4, 2), (2, 6, 2), (3, 6, 2), (4, 4, 2)])
def test_a_short_run_is_repeated_to_warm_it_up(server, steps, calls, timed):
    result = check(server, sampled(WATCHED, steps), sequence(2))
    assert places(server) == ["stock"] * calls + ["plan"] * calls
    assert result["steps"] == timed and result["difference"] < TOLERANCE


@full
@pytest.mark.parametrize("method", ["teacache", "taylorseer"])
def test_a_caches_error_shows_and_its_skipped_steps_are_not_timed(server, method):
    result = check(server, SLOW_FLUX, METHODS[method], sequence(2))
    assert result["difference"] > 10 * TOLERANCE
    assert "The feature cache skipped step" in " ".join(result["notes"])


@full
def test_a_lossy_codec_differs(server):
    result = check(server, sampled(WAN, 7), sequence(2, compression="residual"))
    assert result["difference"] > 10 * TOLERANCE


def test_auto_is_timed_under_the_plan_that_it_had(server, hardware):
    hardware(1, 1)
    workflow = sampled(WATCHED, 4)
    server.sample(workflow, auto())
    assert server.status()["run"]["plan"] == "CFG parallel"
    hardware(1, 0.01)  # Auto would now leave the second card out.
    assert compare(server)["plan"] == "CFG parallel"
    assert server.log().count("Auto chose") == 1
    server.sample(workflow, auto())  # This fails if the comparison has left a limit behind.
    assert server.status()["run"]["split"]


@full
def test_a_run_that_has_fallen_back_to_one_worker(server, hardware):
    hardware(1, 1)
    failing = with_node("FailsAtSecondStep", how="beside a peer", marker="")
    workflow = WAN.but(model=failing, sampler=(("cfg", 1.0),))
    server.sample(workflow, FALLS_BACK, auto())  # Its first step still has the other plan.
    assert check(server, workflow, FALLS_BACK, auto())["difference"] < TOLERANCE
    run = server.status()["run"]
    assert run["plan"] == "no split" and "no such device" in run["reason"]


@full
def test_a_cancelled_run_and_stopped_workers(server):
    prompt = server.submit(server.graph(sampled(WATCHED, 5000), [sequence(2)]))
    eventually(lambda: len(server.request("/testing/watched")) > 2)
    server.interrupt(prompt)
    with pytest.raises(PromptFailed, match="interrupted"):
        server.wait(prompt)
    assert not server.request("/distri/stop", {})["workers"]
    order(server)
    assert compare(server)["difference"] < TOLERANCE
    assert places(server) == ["stock"] * 5 + ["plan"] * 5
    assert server.status()["run"]["outcome"] == "cancelled"


@full
def test_stopping_the_workers_ends_it(server):
    server.sample(sampled(WATCHED, 6), sequence(2))
    order(server, hold="plan")
    server.request("/distri/compare", {})
    wait_for_call(server, "plan")
    server.request("/distri/stop", {})
    order(server)
    eventually(lambda: server.status()["comparison"]["state"] == "failed")
    assert "stopped" in server.status()["comparison"]["message"]
    assert server.status()["last_error"] is None
    assert compare(server)["difference"] < TOLERANCE


@full
def test_of_two_samplers_the_last_is_compared(server):
    file = server.file("wan-small", name="low-noise", seed=1)

    def sample(graph, inputs):
        second = graph.add("DistriLoadModel", model_name=file, weight_dtype="default")
        second = graph.add(sequence(ring=2)[0], model=second, **sequence(ring=2)[1])
        latent = graph.add("KSampler", **inputs)
        return graph.add("KSampler", **inputs | {"model": second, "latent_image": latent})

    result = check(server, WAN.but(custom=sample), sequence(2))
    assert result["plan"] == "ring 2" and result["difference"] < TOLERANCE


@full
@pytest.mark.skipif(not TELLS_FILES, reason="this ComfyUI has no DualModelGuider")
def test_both_models_of_a_guider_change_sides(server):
    file = server.file("sd3-small", name="negative", seed=1)

    def negative_model(graph):
        model = graph.add("DistriLoadModel", model_name=file, weight_dtype="default")
        return graph.add("Watched", model=graph.add(patch(2)[0], model=model, **patch(2)[1]))

    links = {"positive": "positive", "negative": "negative", "model_negative": negative_model}
    workflow = features.guided("DualModelGuider", cfg=2.0, **links).but(model=WATCHED.model)
    assert check(server, workflow, patch(2))["difference"] < TOLERANCE
    assert places(server) == ["stock"] * 12 + ["plan"] * 12


@full
def test_a_model_above_the_limit_on_memory_is_too_large_for_one_card(server, limit):
    limit(45e6)
    server.sample(WATCHED, tp(2))
    result = compare(server)
    assert (result["stock_is"], result["gain"]) == ("too large", None)
    assert "DISTRI_MEMORY_GB" in " ".join(result["notes"])
    assert set(places(server)) == {"plan"}


@full
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_it_says_that_only_the_plan_is_compiled(server):
    compiled = sampled(SD3.but(model=with_node("TorchCompileModel", backend="inductor")), 6)
    result = check(server, compiled, sequence(2))
    assert result["difference"] < TOLERANCE and "steps 4, 5 and 6" in result["notes"][0]
    assert "Only the plan was compiled" in " ".join(result["notes"])
