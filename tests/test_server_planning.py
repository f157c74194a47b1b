"""Auto, shares and the status, through the real server. Hardware is described in its cache."""

import json
import signal

import psutil
import pytest

from comfy_server import PromptFailed
from features import TRANSFORMER, UNET
from studio import (
    CFG,
    TOLERANCE,
    Scene,
    auto,
    cache,
    devices,
    eventually,
    gone,
    offload,
    patch,
    scene_of,
    sequence,
    tp,
)

full = pytest.mark.full
FEATURES = UNET | TRANSFORMER
WAN, NO_CFG = scene_of("wan-small"), (("cfg", 1.0),)
SLOW = {"matmul": 1e8, "convolution": 1e8, "attention": 1e8, "memory": 1e9, "upload": 1e6}


@pytest.fixture
def measured(studio):
    return studio.server.base / "user" / "distri" / "measured.json"


@pytest.fixture
def hardware(studio, measured):
    """`hardware(*speeds)` describes so many CPU workers, until the test ends."""
    earlier = []

    def describe(*speeds, link=1e10):
        def find():
            kept = json.loads(measured.read_text()) if measured.exists() else {}
            return kept, [key for key in kept if len(kept[key]["speeds"]) == len(speeds)]

        if not find()[1]:
            studio.sample(WAN, sequence(len(speeds)))
        kept, (key,) = find()
        earlier.append(measured.read_text())
        cards = [
            {k: v * s for k, v in SLOW.items()} | {"kernel": 1e-9, "launch": 1e-9} for s in speeds
        ]
        kept[key] = {"speeds": cards, "link": {"rate": link, "latency": 1e-6}, "alone": None}
        measured.write_text(json.dumps(kept))

    yield describe
    if earlier:
        measured.write_text(earlier[0])


def degrees(studio):
    return {name: n for name, n in studio.status()["run"]["degrees"].items() if n > 1}


@pytest.mark.older
def test_auto_follows_the_run_and_the_link(studio, hardware):
    hardware(1, 1)
    assert studio.error(WAN, auto()) < TOLERANCE
    run = studio.status()["run"]
    assert degrees(studio) == {"cfg": 2}
    assert 1.5 < run["predicted_speedup"] <= 2
    assert f"Auto chose CFG parallel on cpu, cpu. {run['reason']}" in studio.server.log()
    assert [report["exact"] for report in studio.last_reports()] == [2, 2]

    assert studio.error(WAN.but(sampler=NO_CFG), auto()) < TOLERANCE
    assert degrees(studio).keys() in ({"ulysses"}, {"tp"})
    hardware(1, 1, link=1e3)
    assert studio.error(WAN.but(sampler=NO_CFG), auto()) < TOLERANCE
    assert degrees(studio) == {}
    assert "waiting on a link" in studio.status()["run"]["reason"]


@full
@pytest.mark.parametrize(
    "family",
    ["sd15-small", "sdxl-small", "pixart-alpha-small", "sd35-small", "flux-small", "hunyuan-small"],
)
def test_auto_splits_each_family_on_three_unequal_cards(studio, hardware, family):
    hardware(1, 2, 1.5)
    scene = scene_of(family, sampler=NO_CFG, lora=0.7)
    assert studio.error(scene, devices("cpu, cpu, cpu"), auto()) < TOLERANCE
    assert len(studio.last_reports()) > 1
    assert "shares" in studio.status()["run"]["plan"]


@full
@pytest.mark.parametrize("weight_dtype", ["default", "fp8_e4m3fn"])
@pytest.mark.parametrize(
    "family", ["hunyuan15-small", "hunyuan-i2v-small", "wan22-small", "flux2-small"]
)
def test_a_hand_made_plan_is_predicted(studio, family, weight_dtype):
    studio.sample(scene_of(family, weight_dtype=weight_dtype), sequence(2))
    assert studio.status()["run"]["predicted_speedup"] > 0


@full
def test_auto_is_approximate_only_if_allowed(studio, hardware):
    scene = scene_of("sdxl-small", sampler=NO_CFG, shape=(1, 4, 32, 16))
    hardware(1, 1, link=1e4)
    assert studio.error(scene, auto()) < TOLERANCE
    assert studio.status()["run"]["exact"]
    studio.sample(scene, auto(approximate=True))
    assert not studio.status()["run"]["exact"]
    assert degrees(studio) == {"patch": 2}


@full
def test_auto_without_a_policy_and_beside_a_cache_or_an_override(studio, hardware):
    hardware(1, 1)
    assert studio.error(scene_of("wan-vace-small", shape=WAN.shape), auto()) < TOLERANCE
    assert degrees(studio) == {"cfg": 2}
    steps = WAN.but(sampler=(*NO_CFG, ("steps", 6)))
    studio.sample(steps, cache("taylorseer"), auto())
    assert [step["skipped"] for step in studio.status()["run"]["steps"]].count(True) == 2

    def nearby(graph, model):
        return graph.add("NearbyAttention", model=model, locked=False)

    hardware(1, 1, 1)
    scene = scene_of("flux-small", sampler=NO_CFG, model=nearby)
    assert studio.error(scene, devices("cpu, cpu, cpu"), auto()) < TOLERANCE
    assert degrees(studio) in ({"ulysses": 3}, {"tp": 3})


@full
@pytest.mark.parametrize(
    "name",
    [
        *("controlnet", "area", "hook keyframes, unbatched", "pag", "deep shrink", "gligen"),
        *("nested guider", "basic guider", "flux nag", "easy cache", "context windows"),
    ],
)
def test_auto_runs_what_the_set_nodes_run(studio, hardware, name):
    hardware(2, 1)
    scene = FEATURES[name]
    studio.needs_nodes_of(scene)
    assert studio.error(scene, auto()) < TOLERANCE


def test_when_nothing_fits_it_says_by_how_much_and_what_would(studio, hardware, limit):
    hardware(1, 1)
    limit(1e6)
    with pytest.raises(PromptFailed, match=r"No plan fits.*lacks [\d.]+ GB on cpu.*would fit with"):
        studio.sample(WAN, auto())
    assert "No plan fits" in studio.status()["last_error"]["message"]


@full
def test_with_one_device_auto_says_what_a_second_would_gain(studio):
    assert studio.error(WAN, devices("cpu", shares="1"), auto()) < TOLERANCE
    assert "There is one device. A second like it" in studio.status()["run"]["reason"]


@full
def test_a_slow_hand_made_plan_gets_a_warning(studio, hardware):
    hardware(1, 1, link=1e3)
    studio.sample(WAN, sequence(2))
    warning = studio.status()["run"]["warning"]
    assert "slower than one worker" in warning
    assert warning in studio.server.log()
    hardware(1, 1)
    studio.sample(WAN, sequence(2))
    assert studio.status()["run"]["warning"] is None


def test_unequal_cards_get_unequal_shares_by_themselves(studio, hardware):
    hardware(1, 2)
    assert studio.error(WAN, sequence(2)) < TOLERANCE
    first, second = (part["tokens"] for part in studio.status()["run"]["split"])
    assert first == [0, pytest.approx(1 / 3, abs=0.01)]
    assert second == [first[1], 1]


@pytest.mark.parametrize(
    ("scene", "split", "shares"),
    [
        (WAN, [tp(2)], "1:3"),
        *(
            pytest.param(*case, marks=full)
            for case in [
                (Scene(lora=0.5), [tp(3)], "1, 4, 2"),
                (Scene(), [patch(3)], "1, 1, 3"),
                (UNET["controlnet"], [patch(2)], "25% 75%"),
                (WAN, [CFG, sequence(2)], "3 1 3 1"),
                (WAN, [tp(2), offload(0)], "1 3"),
            ]
        ),
    ],
)
def test_given_shares_equal_stock(studio, scene, split, shares):
    assert studio.error(scene, devices("auto", shares=shares), *split) < TOLERANCE
    assert "in shares of" in studio.status()["run"]["plan"]
    if split == [tp(2)]:
        light, heavy = (report["memory"]["held"] for report in studio.last_reports())
        assert heavy > 1.5 * light
        studio.sample(scene, *split)
        light, heavy = (report["memory"]["held"] for report in studio.last_reports())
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
def test_bad_settings(studio, split, message):
    with pytest.raises(PromptFailed, match=message):
        studio.sample(WAN, *split)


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
def test_measurements_are_kept_and_damaged_ones_are_made_again(studio, measured, damage):
    def times_measured():
        studio.sample(WAN, sequence(2))
        return studio.server.log().count("measuring cpu, cpu, once")

    before = times_measured()
    assert times_measured() == before
    measured.write_text(damage(measured.read_text()))
    assert times_measured() == before + 1
    assert times_measured() == before + 1
    assert "is damaged, so the devices are measured again" in studio.server.log()


def test_status_and_stop(studio):
    studio.sample(WAN, sequence(2))
    status = studio.status()
    run = status["run"]
    assert (run["model"], run["plan"]) == ("wan-small.safetensors", "Ulysses 2")
    assert (run["running"], run["fast_path"], run["waiting_is"]) == (False, False, "measured")
    assert run["eager_because"] == "the workers are on the CPU"
    assert [step["step"] for step in run["steps"]] == [0, 1]
    assert all(0 < step["waiting"] < step["seconds"] for step in run["steps"])
    assert {worker["state"] for worker in status["workers"]} == {"idle"}
    workers = [psutil.Process(worker["pid"]) for worker in status["workers"]]
    assert studio.server.request("/api/distri/stop", {})["workers"] == []
    assert len(workers) >= 2 and all(map(gone, workers))


@full
def test_stop_ends_a_run_whose_worker_is_stuck_and_status_answers_meanwhile(studio):
    studio.sample(WAN, sequence(2))
    psutil.Process(studio.status()["workers"][1]["pid"]).send_signal(signal.SIGSTOP)
    prompt = studio.server.submit(studio.graph(WAN, [sequence(2)]))
    eventually(lambda: studio.status()["workers"][0]["state"] != "idle")
    studio.server.request("/distri/stop", {})
    with pytest.raises(PromptFailed, match="The workers were stopped"):
        studio.server.wait(prompt)
    assert studio.error(WAN, sequence(2)) < TOLERANCE
