"""Auto, shares and the status, through the real server. Hardware is described in its cache."""

import re
import signal

import psutil
import pytest

from comfy_server import PromptFailed
from support.audio_video import AV_WORKFLOWS
from support.features import TRANSFORMER, UNET
from support.processes import eventually, gone
from support.tolerance import TOLERANCE
from support.workflows import (
    CFG,
    FALLS_BACK,
    Workflow,
    auto,
    cache,
    devices,
    offload,
    patch,
    sequence,
    tp,
    workflow_of,
)

full = pytest.mark.full
FEATURES = UNET | TRANSFORMER
WAN, NO_CFG = workflow_of("wan-small"), (("cfg", 1.0),)
FLUX = workflow_of("flux-small", sampler=NO_CFG, shape=(1, 16, 24, 24))
SLOW_LINK = 1e5  # On the described cards, its keys and values then take most of a rank's compute.


def degrees(server):
    return {name: n for name, n in server.status()["run"]["degrees"].items() if n > 1}


@pytest.mark.older
@pytest.mark.quick
def test_auto_follows_the_run_and_the_link(server, hardware):
    hardware(1, 1)
    assert server.error(WAN, auto()) < TOLERANCE
    run = server.status()["run"]
    assert degrees(server) == {"cfg": 2}
    assert 1.5 < run["predicted_speedup"] <= 2
    assert f"Auto chose CFG parallel on cpu, cpu. {run['reason']}" in server.log()
    assert [report["exact"] for report in server.last_reports()] == [2, 2]

    assert server.error(WAN.but(sampler=NO_CFG), auto()) < TOLERANCE
    assert degrees(server).keys() in ({"ulysses"}, {"tp"})
    hardware(1, 1, link=1e3)
    assert server.error(WAN.but(sampler=NO_CFG), auto()) < TOLERANCE
    assert degrees(server) == {}
    assert "waiting on a link" in server.status()["run"]["reason"]


@full
@pytest.mark.parametrize(
    "family",
    ["sd15-small", "sdxl-small", "pixart-alpha-small", "sd35-small", "flux-small", "hunyuan-small"],
)
def test_auto_splits_each_family_on_three_unequal_cards(server, hardware, family):
    hardware(1, 2, 1.5)
    workflow = workflow_of(family, sampler=NO_CFG, lora=0.7)
    assert server.error(workflow, devices("cpu, cpu, cpu"), auto()) < TOLERANCE
    assert len(server.last_reports()) > 1
    assert "shares" in server.status()["run"]["plan"]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name == "ltx 2.3, image" else [full]) for name in AV_WORKFLOWS],
)
def test_auto_splits_audio_and_video_without_cfg(server, hardware, name):
    hardware(1, 1)
    assert server.error(AV_WORKFLOWS[name], auto()) < TOLERANCE
    assert list(degrees(server).values()) == [2] and "cfg" not in degrees(server)
    assert "can only be guessed" not in server.log()


@full
@pytest.mark.parametrize("weight_dtype", ["default", "fp8_e4m3fn"])
@pytest.mark.parametrize(
    "family", ["hunyuan15-small", "hunyuan-i2v-small", "wan22-small", "flux2-small"]
)
def test_a_hand_made_plan_is_predicted(server, family, weight_dtype):
    server.sample(workflow_of(family, weight_dtype=weight_dtype), sequence(2))
    assert server.status()["run"]["predicted_speedup"] > 0


@full
def test_auto_is_approximate_only_if_allowed(server, hardware):
    workflow = workflow_of("sdxl-small", sampler=NO_CFG, shape=(1, 4, 32, 16))
    hardware(1, 1, link=1e4)
    assert server.error(workflow, auto()) < TOLERANCE
    assert server.status()["run"]["exact"]
    server.sample(workflow, auto(approximate=True))
    assert not server.status()["run"]["exact"]
    assert degrees(server) == {"patch": 2}


@full
def test_auto_without_a_policy_and_beside_a_cache_or_an_override(server, hardware):
    hardware(1, 1)
    assert server.error(workflow_of("wan-humo-small", shape=WAN.shape), auto()) < TOLERANCE
    assert degrees(server) == {"cfg": 2}
    steps = WAN.but(sampler=(*NO_CFG, ("steps", 6)))
    server.sample(steps, cache("taylorseer"), auto())
    assert [step["skipped"] for step in server.status()["run"]["steps"]].count(True) == 2

    def nearby(graph, model):
        return graph.add("NearbyAttention", model=model, locked=False)

    hardware(1, 1, 1)
    workflow = workflow_of("flux-small", sampler=NO_CFG, model=nearby)
    assert server.error(workflow, devices("cpu, cpu, cpu"), auto()) < TOLERANCE
    assert degrees(server) in ({"ulysses": 3}, {"tp": 3})
    # Batch parallel would be faster, but an override may mix the pictures.
    server.sample(workflow.but(shape=(3, *workflow.shape[1:])), devices("cpu, cpu, cpu"), auto())
    assert "batch" not in degrees(server)


@full
@pytest.mark.parametrize(
    "name",
    [
        *("controlnet", "area", "hook keyframes, unbatched", "pag", "deep shrink", "gligen"),
        *("nested guider", "basic guider", "flux nag", "easy cache", "context windows"),
    ],
)
def test_auto_runs_what_the_set_nodes_run(server, hardware, name):
    hardware(2, 1)
    workflow = FEATURES[name]
    server.needs_nodes_of(workflow)
    assert server.error(workflow, auto()) < TOLERANCE


def test_when_nothing_fits_it_says_by_how_much_and_what_would(server, hardware, limit):
    hardware(1, 1)
    limit(1e6)
    assert server.error(WAN, FALLS_BACK, auto()) < TOLERANCE
    run = server.status()["run"]
    assert run["plan"] == "stock ComfyUI"
    assert re.search(r"No plan fits.*lacks [\d.]+ GB on cpu.*would fit with", run["warning"])
    limit(1e12)
    assert server.error(WAN, auto()) < TOLERANCE
    assert degrees(server) == {"cfg": 2}


@full
def test_with_one_device_auto_says_what_a_second_would_gain(server):
    assert server.error(WAN, devices("cpu", shares="1"), auto()) < TOLERANCE
    assert "There is one device. A second like it" in server.status()["run"]["reason"]


@full
def test_a_slow_hand_made_plan_gets_a_warning(server, hardware):
    hardware(1, 1, link=1e3)
    server.sample(WAN, sequence(2))
    warning = server.status()["run"]["warning"]
    assert "slower than one worker" in warning
    assert warning in server.log()
    hardware(1, 1)
    server.sample(WAN, sequence(2))
    assert server.status()["run"]["warning"] is None


def test_micro_batches_left_open_follow_the_link(server, hardware):
    def plan_of(*nodes):
        assert server.error(FLUX, *nodes) < TOLERANCE
        run = server.status()["run"]
        assert run["verified"]
        return run["plan"], server.last_reports()[0]["traffic"]["exact"]["blocking_collectives"]

    hardware(1, 1)
    plan, collectives = plan_of(sequence(ring=2))
    assert plan == "ring 2"
    hardware(1, 1, link=SLOW_LINK)
    for _ in range(2):  # The second run begins with the first one's number.
        plan, more = plan_of(sequence(ring=2))
        assert re.fullmatch(r"ring 2 with [234] micro-batches", plan) and more > collectives
    assert "micro-batches hide the link" in server.status()["run"]["reason"]
    assert plan_of(sequence(ring=2, micro_batches=1)) == ("ring 2", collectives)
    hardware(1, 1)
    assert plan_of(sequence(ring=2, micro_batches=0)) == ("ring 2", collectives)


@full
def test_micro_batches_of_two_nodes_and_of_models_that_can_have_none(server, hardware):
    hardware(1, 1, 1, 1)
    for nodes in ([tp(2, micro_batches=3), sequence(2)], [tp(2), sequence(2, micro_batches=3)]):
        assert server.error(FLUX, *nodes) < TOLERANCE
        assert server.status()["run"]["plan"].endswith("3 micro-batches")
    hardware(1, 1, link=SLOW_LINK)
    assert server.error(FLUX, tp(2)) < TOLERANCE
    assert "micro-batches" in server.status()["run"]["plan"]
    assert server.error(Workflow(), tp(2)) < TOLERANCE
    assert server.status()["run"]["plan"] == "tensor parallel 2"
    server.sample(FLUX, tp(1, micro_batches=2))
    assert "micro_batches has no effect" in server.status()["run"]["warning"]


def test_auto_shares_out_a_batch_and_names_a_slow_link(server, hardware):
    hardware(1, 1, link=SLOW_LINK / 3)
    assert server.error(FLUX.but(shape=(2, *FLUX.shape[1:])), auto()) < TOLERANCE
    assert degrees(server) == {"batch": 2}
    assert server.error(FLUX, auto()) < TOLERANCE
    reason = server.status()["run"]["reason"]
    assert "holds this run back" in reason and "turn on allow_approximate" in reason
    server.sample(FLUX, auto(approximate=True))
    assert f"With {server.status()['run']['plan']} a step would take" in reason
    assert "compression" in server.status()["run"]["plan"]


def test_unequal_cards_get_unequal_shares_by_themselves(server, hardware):
    hardware(1, 2)
    assert server.error(WAN, sequence(2)) < TOLERANCE
    first, second = (part["tokens"] for part in server.status()["run"]["split"])
    assert first == [0, pytest.approx(1 / 3, abs=0.01)]
    assert second == [first[1], 1]


@pytest.mark.parametrize(
    ("workflow", "split", "shares"),
    [
        (WAN, [tp(2)], "1:3"),
        *(
            pytest.param(*case, marks=full)
            for case in [
                (Workflow(lora=0.5), [tp(3)], "1, 4, 2"),
                (Workflow(), [patch(3)], "1, 1, 3"),
                (UNET["controlnet"], [patch(2)], "25% 75%"),
                (WAN, [CFG, sequence(2)], "3 1 3 1"),
                (WAN, [tp(2), offload(0)], "1 3"),
            ]
        ),
    ],
)
@pytest.mark.quick
def test_given_shares_equal_stock(server, workflow, split, shares):
    assert server.error(workflow, devices("auto", shares=shares), *split) < TOLERANCE
    assert "in shares of" in server.status()["run"]["plan"]
    if split == [tp(2)]:
        light, heavy = (report["memory"]["held"] for report in server.last_reports())
        assert heavy > 1.5 * light
        server.sample(workflow, *split)
        light, heavy = (report["memory"]["held"] for report in server.last_reports())
        assert heavy == light


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ([devices("cpu, cpu", shares="1, -2")], r"A share is -2.0.*above zero"),
        ([devices("cpu, cpu", shares="1, 2, 3")], "3 shares for 2 devices"),
        ([devices("auto", shares="1, 2, 3"), tp(2)], "3 shares, and the plan.*takes 2"),
        (
            [devices("cpu", shares="2,1"), sequence(3)],
            r"2 shares, and the plan \(Ulysses 3\) takes 3",
        ),
        ([devices("auto", shares="1"), tp(2)], "is 1 share, and the plan.*takes 2"),
        ([devices("auto", shares="fast, slow")], "not numbers"),
        ([auto(), tp(2)], "chooses the split, and another node sets tensor parallel 2"),
        ([CFG, auto()], "chooses the split"),
    ],
)
@pytest.mark.quick
def test_bad_settings(server, split, message):
    with pytest.raises(PromptFailed, match=message):
        server.sample(WAN, *split)


@full
@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda _: "[1]",
        lambda text: text.replace('"matmul": ', '"matmul": -'),
        lambda text: text.replace('"rate"', '"other"'),
    ],
)
def test_measurements_are_kept_and_damaged_ones_are_made_again(server, measured, damage):
    def times_measured():
        server.sample(WAN, sequence(2))
        return server.log().count("measuring cpu, cpu, once")

    before = times_measured()
    assert times_measured() == before
    measured.write_text(damage(measured.read_text()))
    assert times_measured() == before + 1
    assert times_measured() == before + 1
    assert "is damaged, so the devices are measured again" in server.log()


def test_status_and_stop(server):
    server.sample(WAN, sequence(2))
    status = server.status()
    run = status["run"]
    assert (run["model"], run["plan"]) == ("wan-small.safetensors", "Ulysses 2")
    assert (run["running"], run["fast_path"], run["waiting_is"]) == (False, False, "measured")
    assert run["eager_because"] == "the workers are on the CPU"
    assert [step["step"] for step in run["steps"]] == [0, 1]
    assert all(0 < step["waiting"] < step["seconds"] for step in run["steps"])
    assert {worker["state"] for worker in status["workers"]} == {"idle"}
    workers = [psutil.Process(worker["pid"]) for worker in status["workers"]]
    assert server.request("/api/distri/stop", {})["workers"] == []
    assert len(workers) >= 2 and all(map(gone, workers))


@full
def test_stop_ends_a_run_whose_worker_is_stuck_and_status_answers_meanwhile(server):
    server.sample(WAN, sequence(2))
    psutil.Process(server.status()["workers"][1]["pid"]).send_signal(signal.SIGSTOP)
    prompt = server.submit(server.graph(WAN, [sequence(2)]))
    eventually(lambda: server.status()["workers"][0]["state"] != "idle")
    server.request("/distri/stop", {})
    with pytest.raises(PromptFailed, match="The workers were stopped"):
        server.wait(prompt)
    assert server.error(WAN, sequence(2)) < TOLERANCE
