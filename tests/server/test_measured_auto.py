"""Stored comparisons, through the real server. The tests write the figures, and so need no time."""

import json

import pytest

from support.comparing import compare
from support.features import UNET
from support.server import Server
from support.tolerance import TOLERANCE
from support.workflows import CFG, auto, sequence, tp, workflow_of

WAN = workflow_of("wan-small", sampler=(("cfg", 1.0), ("steps", 3)))


def compared(server):
    """Press the button, and return the status when the comparison has finished."""
    compare(server)
    return server.status()


def set_gain(server, gain):
    """Give the one stored comparison that gain."""
    path = server.base / "user" / "distri" / "comparisons.json"
    ((key, (entry,)),) = json.loads(path.read_text()).items()
    path.write_text(json.dumps({key: [entry | {"seconds": 1.0, "stock_seconds": gain}]}))


def run_of(server, workflow, *split):
    server.sample(workflow, *split)
    return server.status()["run"]


def test_auto_takes_what_a_set_node_has_measured_as_fast_and_drops_what_is_slow(server, hardware):
    hardware(1, 1)
    predicted = run_of(server, WAN, tp(2, micro_batches=1))["predicted_speedup"]
    status = compared(server)
    gain = pytest.approx(status["comparison"]["result"]["gain"])
    assert status["run"]["measured_speedup"] == status["runs"][-1]["measured_speedup"] == gain
    report = status["comparison"]["report"]
    for fact in ("Card 2:", "shared memory, 10 GB/s", "WAN21_T2V, weights in float32", "Distri 0."):
        assert fact in report
    assert "latent 1 x 16 x 3 x 6 x 4, 1 prompt" in report and "tensor parallel 2" in report
    for private in ("wan-small", "base dir", "my-distri"):
        assert private not in report

    set_gain(server, 3.0)
    # Neither the seed, the number of steps nor a LoRA makes the time of a step.
    alike = WAN.but(lora=0.5, sampler=(("cfg", 1.0), ("seed", 8), ("steps", 2)))
    assert server.error(alike, auto()) < TOLERANCE
    run = server.status()["run"]
    assert (run["plan"], run["measured_speedup"]) == ("tensor parallel 2", 3.0)
    assert "measured at 1 s: 3.00 times" in run["reason"]
    assert run["predicted_speedup"] == pytest.approx(predicted)

    set_gain(server, 0.5)
    run = run_of(server, WAN, auto())
    assert run["degrees"]["tp"] == 1 and run["measured_speedup"] is None
    assert "measured tensor parallel 2 at 0.50 times" in run["reason"]
    assert "was measured at 0.50 times" in run_of(server, WAN, tp(2, micro_batches=1))["warning"]


@pytest.mark.full
def test_autos_own_choice_is_kept_or_given_up_for_one_worker(server, hardware):
    hardware(1, 1)
    plan = run_of(server, WAN, auto())["plan"]
    compared(server)
    set_gain(server, 1.2)
    run = run_of(server, WAN, auto())
    assert (run["plan"], run["measured_speedup"]) == (plan, 1.2) and run["predicted_speedup"] > 1.4
    set_gain(server, 0.9)
    assert run_of(server, WAN, auto())["plan"] == "no split" != plan


@pytest.mark.full
def test_a_figure_holds_for_its_work_alone(server):
    """CFG parallel on equal cards is a plan that the planner never sees."""
    guided = workflow_of("wan-small")
    server.sample(guided, CFG)
    compared(server)
    set_gain(server, 1.9)
    other_file = server.file("wan-small", "another wan", seed=1)
    for alike in (guided, guided.but(negative_tokens=154), guided.but(file=other_file)):
        assert run_of(server, alike, CFG)["measured_speedup"] == 1.9
    others = [
        guided.but(shape=(1, 16, 3, 6, 6)),
        guided.but(shape=(2, 16, 3, 6, 4)),
        guided.but(weight_dtype="fp8_e4m3fn"),
        workflow_of("hunyuan-small"),
        WAN,
    ]
    for other in others:
        assert run_of(server, other, CFG)["measured_speedup"] is None
    assert run_of(server, guided, sequence(2))["measured_speedup"] is None


@pytest.mark.full
def test_a_controlnet_is_a_part_of_the_work(server):
    controlled = UNET["controlnet"]
    server.sample(controlled, CFG)
    assert "2 prompts, 1 ControlNet\n" in compared(server)["comparison"]["report"]
    set_gain(server, 1.9)
    assert run_of(server, controlled, CFG)["measured_speedup"] == 1.9
    assert run_of(server, workflow_of("sd15-small"), CFG)["measured_speedup"] is None


@pytest.mark.full
def test_a_figure_outlasts_a_restart_but_not_another_attention(tmp_path):
    def gain_after_a_start(*flags, compares=False):
        with Server(tmp_path, ["--cpu", *flags]) as server:
            server.sample(WAN, sequence(2, micro_batches=1))
            return (compared(server) if compares else server.status())["run"]["measured_speedup"]

    gain = gain_after_a_start(compares=True)
    assert gain > 0 and gain_after_a_start() == pytest.approx(gain)
    assert gain_after_a_start("--use-split-cross-attention") is None
