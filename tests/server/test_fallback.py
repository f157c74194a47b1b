"""Auto finishes every run that stock would: with a smaller plan, or in ComfyUI, and says why."""

import re

import pytest
import torch

from comfy_server import PromptFailed
from support import features
from support.features import SD15, with_node
from support.server import TELLS_FILES
from support.tolerance import TOLERANCE, relative_error
from support.workflows import (
    FALLS_BACK,
    LAST,
    STOCK,
    auto,
    cache,
    devices,
    offload,
    sequence,
    workflow_of,
)

full = pytest.mark.full
IN_COMFYUI = "stock ComfyUI"
WAN = workflow_of("wan-small", lora=0.8)
NO_CFG = (("cfg", 1.0),)
# This sampler keeps earlier predictions, and draws noise of its own.
WITH_STATE = (("steps", 4), ("sampler_name", "dpmpp_2m_sde"))


@pytest.fixture(autouse=True)
def two_cards(hardware):
    hardware(1, 1)


def host(server):
    return server.request("/testing/fallback")


def check_fallback(server, workflow, split, cause, plan=IN_COMFYUI):
    """Check that the result is stock's, and that the log, the line and the status tell why."""
    stock, earlier = server.stock(workflow), len(server.log())
    assert relative_error(server.sample(workflow, FALLS_BACK, *split), stock) < TOLERANCE
    status, line = server.status(), host(server)["line"]
    run = status["run"]
    assert (run["plan"], run["exact"], run["running"]) == (plan, True, False)
    assert status["last_error"] is None
    assert re.search(cause, run["reason"]) and re.search(cause, run["warning"])
    assert run["warning"] in server.log()[earlier:]
    assert line["text"].startswith(plan) and re.search(cause, line["text"])
    steps = dict(workflow.sampler).get("steps", 2)
    assert [step["step"] for step in run["steps"]] == [*range(steps)]
    return run


def check_plain_run(server, workflow, *split):
    assert server.error(workflow, *split, auto()) < TOLERANCE
    run = server.status()["run"]
    assert len(server.last_reports()) == len(run["split"]) == 2
    assert run["warning"] is None
    assert (host(server)["private_bytes"], host(server)["counted_bytes"]) == (0, 0)


def check_changes_stock(server, workflow):
    plain = server.stock(workflow.but(model=WAN.model))
    assert relative_error(server.stock(workflow), plain) > 10 * TOLERANCE


@pytest.mark.older
def test_a_run_goes_on_in_comfyui_and_the_next_plain_one_is_split(server):
    plain = WAN.but(sampler=WITH_STATE)
    workflow = plain.but(model=with_node("LateNoise", start=2, prompt=-1))
    check_changes_stock(server, workflow)
    for _ in range(2):
        check_fallback(server, workflow, [auto()], "LateNoise.*random numbers")
    assert server.log().count("Auto chose") == 1  # The second run has not tried the workers.
    assert host(server)["counted_bytes"] >= host(server)["private_bytes"] > 0
    assert not any(server.state(server.graph(workflow, [auto()]))["workers_hold"])
    check_plain_run(server, plain)
    with pytest.raises(PromptFailed, match=r"does not support .*LateNoise"):
        server.sample(workflow, sequence(2))


@pytest.mark.older
def test_a_model_that_cannot_be_taken_over_is_passed_on(server):
    def unknown(graph, _):
        file = server.file(WAN.family).partition("/")[2]
        loaded = graph.add("UNETLoader", unet_name=file, weight_dtype="default")
        return graph.add("OfUnknownOrigin", model=loaded) if TELLS_FILES else loaded

    workflow = WAN.but(model=unknown, lora=None)
    split = [LAST, devices("cpu, cpu"), auto(), offload(50), cache("taylorseer")]
    run = check_fallback(server, workflow, split, "which file")
    for title in ("Set Devices", "Set Offload", "Set Feature Cache"):
        assert f"{title} has no effect." in run["warning"]
    assert len(host(server)["line"]["nodes"]) == 4
    for without_auto in (split[:2], [*split[:2], sequence(2)], [*split[:3], sequence(2)]):
        with pytest.raises(PromptFailed, match="which file"):
            server.sample(workflow, *without_auto)


def test_a_cancel_and_an_error_of_stock_still_end_the_run(server):
    with pytest.raises(PromptFailed, match="interrupted"):
        server.sample(WAN.but(model=with_node("CancelsInTheHost")), auto())
    assert "fallen back" not in server.log()

    def broken(graph, model):
        model = graph.add("LateNoise", model=model, start=0, prompt=-1)
        return graph.add(
            "RunInEachAttention",
            model=model,
            code="assert 'server' not in __import__('sys').modules, 'of stock'",
        )

    with pytest.raises(PromptFailed, match="of stock"):
        server.sample(WAN.but(model=broken), auto())


@full
@pytest.mark.parametrize("order", [[STOCK], [STOCK, LAST], [], [LAST]], ids=str)
@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        ("ActsOnTheNetwork", {"kind": "weight wrapper"}),
        ("ActsOnTheNetwork", {"kind": "injection"}),
        ("HoldsALayer", {}),
    ],
)
def test_a_node_that_acts_on_the_network_itself(server, node, inputs, order):
    workflow = WAN.but(model=with_node(node, **inputs))
    check_changes_stock(server, workflow)
    check_fallback(server, workflow, [*order, auto()], node)
    check_plain_run(server, WAN, *(entry for entry in order if entry == STOCK))


@full
@pytest.mark.skipif(not TELLS_FILES, reason="an older ComfyUI makes no such copies")
def test_a_node_that_needs_a_copy_of_the_model(server):
    workflow = WAN.but(model=with_node("ActsOnTheNetwork", kind="copy"))
    check_fallback(server, workflow, [auto()], "A copy of the model for ActsOnTheNetwork")


@full
@pytest.mark.older
def test_a_node_that_reads_merged_weights_leaves_the_run_to_the_workers(server):
    workflow = WAN.but(model=with_node("ReadsMergedWeights"))
    check_changes_stock(server, workflow)
    check_plain_run(server, workflow, FALLS_BACK)
    assert re.search("fallen back.*ReadsMergedWeights", server.log())


@full
@pytest.mark.parametrize("prompt", [-1, 1])
@pytest.mark.parametrize("hooks", [False, True])
def test_prompts_that_cfg_parallel_has_paired_run_in_stocks_order(server, prompt, hooks):
    workflow = (features.hooked(WAN) if hooks else WAN).but(negative_tokens=5, sampler=WITH_STATE)
    workflow = workflow.but(model=with_node("LateNoise", start=1, prompt=prompt))
    check_changes_stock(server, workflow)
    check_fallback(server, workflow, [auto()], "LateNoise")
    assert "Auto chose CFG parallel" in server.log()
    check_plain_run(server, WAN)


@full
def test_hook_loras_do_not_write_into_the_file(server):
    workflow = features.hooked(WAN, keyframes=True).but(lora=None)
    server.lora(WAN.family)
    check_fallback(server, workflow.but(model=with_node("HoldsALayer")), [auto()], "HoldsALayer")
    check_plain_run(server, workflow.but(sampler=NO_CFG))


@full
@pytest.mark.parametrize(
    "workflow",
    [
        features.controlled(SD15, ("unet", 0, 1), ("unet", 0, 0.8), steps=3),
        features.controlled(SD15, ("lora", 0, 1), ("unet", 0, 1), steps=3).but(lora=0.8),
        features.controlled(features.SD3, ("sd35", 0, 1), steps=3).but(lora=0.8),
    ],
    ids=["two", "control-lora first", "sd3.5"],
)
def test_controlnets_follow_the_model_into_comfyui(server, workflow):
    is_unet = workflow.family == SD15.family
    noise = (
        with_node("LateNoiseInUNet", start=1)
        if is_unet
        else with_node("LateNoise", start=1, prompt=-1)
    )
    check_fallback(server, workflow.but(model=noise), [auto()], "LateNoise")
    assert server.log().count("fallen back") == 1
    assert server.error(workflow, auto()) < TOLERANCE
    assert len(server.last_reports()) == 2


@full
@pytest.mark.parametrize("dtype", ["fp8_e4m3fn", "fp8_e5m2"])
def test_the_host_takes_the_dtypes_that_stock_would(server, dtype):
    plain = WAN.but(weight_dtype=dtype)
    workflow = plain.but(model=with_node("LateNoise", start=1, prompt=-1))
    check_fallback(server, workflow, [auto()], "LateNoise")
    check_plain_run(server, plain)


@full
def test_cfg_parallel_comes_before_one_worker(server, hardware):
    hardware(1, 1, 1, 1)
    workflow = WAN.but(model=with_node("NeedsAllHeads"), shape=(1, 16, 3, 12, 12))
    check_changes_stock(server, workflow)
    split = [devices("cpu, cpu, cpu, cpu"), auto()]
    for _ in range(2):
        check_fallback(server, workflow, split, "Distri worker", plan="CFG parallel")
        assert len(server.last_reports()) == 2
    assert server.log().count("Auto chose") == 3


def failing(how, marker=""):
    return WAN.but(model=with_node("FailsAtSecondStep", how=how, marker=marker), sampler=NO_CFG)


def test_what_fails_only_beside_other_workers_runs_on_one(server):
    check_fallback(server, failing("beside a peer"), [auto()], "no such device", plan="no split")
    assert len(server.last_reports()) == 1


@full
@pytest.mark.parametrize(
    ("how", "cause"),
    [("in a worker", "no such device"), ("memory", "out of memory"), ("death", "worker 0")],
)
def test_what_fails_in_every_worker_is_paid_for_once(server, how, cause):
    workflow = failing(how)
    check_fallback(server, workflow, [auto()], cause)
    attempts = server.log().count("Auto chose")
    check_fallback(server, workflow, [auto()], cause)
    assert server.log().count("Auto chose") == attempts > 1
    check_plain_run(server, WAN.but(sampler=NO_CFG))


@full
@pytest.mark.parametrize("how", ["death", "memory"])
def test_a_failure_that_does_not_recur_leaves_the_run_split(server, how, tmp_path):
    stock = server.stock(failing(how))
    latent = server.sample(failing(how, str(tmp_path / "has failed")), FALLS_BACK, auto())
    assert relative_error(latent, stock) < TOLERANCE
    status = server.status()
    assert len(status["run"]["split"]) == len(server.last_reports()) == 2
    assert "gone on with new workers" in status["run"]["warning"]
    assert status["last_error"] is None


@full
def test_where_stock_fails_too_its_error_shows_and_nothing_is_remembered(server):
    for attempts in (1, 2):
        with pytest.raises(PromptFailed, match="a fault in ComfyUI"):
            server.sample(failing("everywhere"), auto())
        assert len(re.findall("Auto chose (Ulysses|ring|tensor)", server.log())) == attempts


@full
def test_workers_that_cannot_start(server):
    server.request("/distri/stop", {})
    server.set_variable("PYTHONHOME", "no such folder")
    check_fallback(server, WAN, [auto()], "worker")


@full
def test_a_run_that_began_with_a_cache_stays_approximate(server):
    workflow = WAN.but(model=with_node("LatePatch", start=5), sampler=(("steps", 7),))
    latent = server.sample(workflow, FALLS_BACK, auto(), cache("taylorseer"))
    run = server.status()["run"]
    assert torch.isfinite(latent).all() and any(step["skipped"] for step in run["steps"])
    assert (run["plan"], run["exact"], len(run["steps"])) == (IN_COMFYUI, False, 7)
    assert "Set Feature Cache has no effect" in run["warning"]
