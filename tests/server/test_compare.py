"""Compare with one card: its figures, its turn in the queue, and every way in which it can end."""

import json
import subprocess
import sys

import pytest
import torch

from comfy_server import PromptFailed
from environment import ROOT
from support.comparing import compare, order, outcome, refusal, start, wait_for_call
from support.features import with_node
from support.processes import eventually
from support.server import Server
from support.tolerance import TOLERANCE
from support.workflows import FALLS_BACK, STOCK, auto, patch, sequence, unchanged, workflow_of

full = pytest.mark.full
WAN = workflow_of("wan-small", model=with_node("Watched"), sampler=(("steps", 6),))
SHORT = WAN.but(sampler=(("steps", 4),))
OF_RUNS = ("run", "runs", "last_error", "last_prompt")


def pids(server):
    return [worker["pid"] for worker in server.status()["workers"]]


def host_bytes(server):
    host = server.request("/testing/fallback")
    return host["private_bytes"] + host["counted_bytes"]


def of_runs(server):
    """Return what the status says of the user's runs, but for the gain that a comparison adds."""
    status = server.status()
    for run in (status["run"], *status["runs"]):
        del run["measured_speedup"]
    return [status[key] for key in OF_RUNS]


@pytest.mark.older
@pytest.mark.quick
def test_one_side_runs_in_comfyui_and_the_other_in_the_workers(server):
    workflow = WAN.but(lora=0.8)
    latent = server.sample(workflow, sequence(2))
    before, workers, history = of_runs(server), pids(server), server.request("/history")
    (threads,) = {call["threads"] for call in order(server)}
    assert server.status()["cannot_compare"] is server.status()["comparison"] is None

    result, status = compare(server), server.status()
    calls = order(server)
    assert [(call["place"], call["round_trips"]) for call in calls] == [
        *[("stock", 0)] * 5,
        *[("plan", 1)] * 5,
    ]
    assert {(call["held"], call["threads"]) for call in calls[:5]} == {(0, threads)}
    assert (result["plan"], result["steps"], result["stock_is"]) == ("Ulysses 2", 3, "resident")
    assert "steps 3, 4 and 5" in result["notes"][0]
    seconds = result["seconds_per_step"]
    assert result["gain"] == seconds["stock"] / seconds["plan"] == status["run"]["measured_speedup"]
    assert result["difference"] < TOLERANCE
    first, second = result["peak_memory"]
    assert min(first["plan"], first["stock"], second["plan"]) > 50e6 and second["stock"] is None
    comparison = status["comparison"]
    assert (comparison["run_id"], comparison["progress"]) == (status["run"]["id"], 1)
    assert "Ulysses 2" in comparison["report"]

    assert (of_runs(server), pids(server), host_bytes(server)) == (before, workers, 0)
    eventually(lambda: server.request("/history").keys() == history.keys())
    assert "fallen back" not in server.log()
    assert torch.equal(server.sample(workflow, sequence(2)), latent)
    assert server.log().count("Distri: opened") == 1  # The loader's output has stayed cached.


def test_an_approximate_plan_differs_and_is_timed_after_its_exact_steps(server):
    server.sample(WAN, patch(2, "displaced", warmup=0))
    result = compare(server)
    assert result["difference"] > 10 * TOLERANCE
    assert "steps 4, 5 and 6" in result["notes"][0]
    assert any("exact up to step 1," in note for note in result["notes"])


def test_nodes_variables_and_the_generators_are_put_back(server):
    def after_a_run(compares):
        model = with_node("Restless", nonce=int(compares))
        workflow = WAN.but(model=model, sampler=(("steps", 4), ("sampler_name", "euler_ancestral")))
        graph = server.graph(workflow, [sequence(2)])
        server.probe("SeedEverything", graph)
        server.latent(graph)
        if compares:
            assert compare(server)["difference"] < TOLERANCE
        drawn = server.probe("DrawEverything", graph)["drawn"]
        return drawn, server.sample(workflow, sequence(2))

    (drawn, latent), (drawn_after, latent_after) = after_a_run(False), after_a_run(True)
    assert drawn == drawn_after and torch.equal(latent, latent_after)


@pytest.mark.older
def test_it_waits_its_turn_and_compares_the_run_that_is_then_the_last(server):
    assert "no run to compare yet" in refusal(server)
    order(server, hold="run")
    server.submit(server.graph(SHORT, [sequence(2)]))
    wait_for_call(server, "run")
    server.submit(server.graph(SHORT, [sequence(ring=2)]))

    def is_queued():
        comparison = start(server)
        assert "already queued" in refusal(server)
        return (comparison["state"], comparison["progress"]) == ("queued", 0)

    assert is_queued()
    assert server.request("/distri/compare/cancel", {})["comparison"]["state"] == "cancelled"
    assert len(server.request("/queue")["queue_pending"]) == 1
    assert is_queued()
    server.request("/queue", {"delete": [max(server.request("/queue")["queue_pending"])[1]]})
    comparison = server.status()["comparison"]
    assert comparison["state"] == "cancelled" and "queue" in comparison["message"]
    assert is_queued()
    later = server.submit(server.graph(SHORT, [sequence(2)]))

    order(server)
    comparison, runs = outcome(server), server.status()["runs"]
    assert [run["outcome"] for run in runs] == ["finished"] * 3
    assert (comparison["run_id"], comparison["result"]["plan"]) == (runs[1]["id"], "ring 2")
    assert server.wait(later)["latents"]


@pytest.mark.older
def test_a_cancel_or_a_failure_on_either_side_leaves_all_as_it_was(server):
    latent = server.sample(SHORT, sequence(2))
    before, workers = of_runs(server), pids(server)
    for place, route, progress in [
        ("stock", "/distri/compare/cancel", 0),
        ("plan", "/interrupt", 0.5),
    ]:
        order(server, hold=place)
        start(server)
        wait_for_call(server, place)
        comparison = server.status()["comparison"]
        assert (comparison["state"], comparison["progress"]) == ("running", progress)
        assert "already running" in refusal(server)
        server.request(route, {})
        comparison = outcome(server)
        assert (comparison["state"], comparison["result"]) == ("cancelled", None)
        assert host_bytes(server) == 0
    for place in ("stock", "plan"):
        order(server, bug=place)
        start(server)
        comparison = outcome(server)
        assert comparison["state"] == "failed"
        assert comparison["message"] == "KeyError: '<b>no such layer</b>'"
        assert host_bytes(server) == 0
    order(server)
    server.request("/distri/compare/cancel", {})  # With no comparison open, this cancels nothing.
    assert (of_runs(server), pids(server)) == (before, workers)
    assert torch.equal(server.sample(SHORT, sequence(2)), latent)


def test_a_model_that_does_not_fit_one_card(server):
    def streaming(graph, model):
        return graph.add("Streams", model=graph.add("Watched", model=model))

    server.sample(SHORT.but(model=streaming, lora=0.8), STOCK, sequence(2))
    workers, result = pids(server), compare(server)
    assert result["stock_is"] == "streamed" and result["gain"] and result["difference"] < TOLERANCE
    assert any("streamed the rest" in note for note in result["notes"])

    order(server, memory="stock")
    result = compare(server)
    assert result["stock_is"] == "too large" and result["seconds_per_step"]["plan"]
    assert result["gain"] is result["difference"] is result["seconds_per_step"]["stock"] is None
    assert [card["stock"] for card in result["peak_memory"]] == [None, None]
    assert (pids(server), host_bytes(server)) == (workers, 0)


@pytest.mark.older
def test_it_keeps_no_model_that_comfyui_lets_go_of(server):
    def living_models():
        return server.request("/testing/living_models")

    server.sample(SHORT, sequence(2))
    server.request("/free", {"unload_models": True})
    assert "model has been unloaded" in refusal(server)
    server.sample(SHORT, sequence(2))
    assert server.status()["cannot_compare"] is None and living_models() >= 1
    server.request("/free", {"free_memory": True})
    eventually(lambda: living_models() == 0)
    assert "model has been unloaded" in refusal(server)

    server.sample(SHORT, sequence(2))
    server.latent(server.graph(workflow_of("wan-small")))
    assert "model has been unloaded" in refusal(server)
    assert "leak" not in server.log()


def test_runs_that_cannot_be_compared(server, hardware):
    order(server, bug="run")
    with pytest.raises(PromptFailed, match="no such layer"):
        server.sample(SHORT, sequence(2))
    assert "last run failed" in refusal(server)

    order(server, hold="run")
    prompt = server.submit(server.graph(SHORT, [sequence(2)]))
    wait_for_call(server, "run")
    assert start(server)["state"] == "queued"
    server.interrupt(prompt)
    comparison = outcome(server)
    assert comparison["state"] == "failed" and comparison["message"] == refusal(server)
    assert "before it had made a step" in comparison["message"]

    order(server)
    name = server.file("wan-small", name="rewritten")
    server.sample(SHORT.but(file=name), sequence(2))
    (server.models / name).touch()
    assert "rewritten.safetensors has changed on disk" in refusal(server)

    hardware(1, 1)
    random = with_node("LateNoise", start=0, prompt=-1)
    server.sample(workflow_of("wan-small", model=random), FALLS_BACK, auto())
    assert "already ran on one card" in refusal(server)


@pytest.mark.parametrize("route", ["/distri/compare", "/distri/compare/cancel"])
def test_the_routes_take_no_input(server, route):
    for query, body in [("?steps=9", {}), ("", {"path": "model.safetensors"}), ("", "print(1)")]:
        assert "takes no input" in refusal(server, route + query, body, code=400)
    assert server.status()["comparison"] is None


@full
@pytest.mark.parametrize("flag", ["--cache-classic", "--cache-none", "--disable-smart-memory"])
def test_other_ways_to_keep_models(tmp_path, flag):
    with Server(tmp_path, ["--cpu", flag]) as server:
        graph = server.graph(SHORT, [sequence(2)])
        server.latent(graph)
        if flag == "--cache-none":
            assert "without --cache-none" in refusal(server)
            eventually(lambda: server.request("/testing/living_models") == 0)
            return
        assert compare(server)["difference"] < TOLERANCE
        server.latent(graph)
        assert server.status()["last_prompt"]["distri"] == "cached"
        assert compare(server)["difference"] < TOLERANCE
        server.latent(server.graph(workflow_of("wan-small")))
        eventually(lambda: server.request("/testing/living_models") == 0)
        assert "leak" not in server.log()


@full
def test_the_script_prints_the_report_or_why_there_is_none(server, tmp_path):
    def run_script(split):
        (tmp_path / "api.json").write_text(
            json.dumps(server.graph(SHORT.but(model=unchanged), split).nodes)
        )
        options = ["--server", server.url, "--out", tmp_path, "--compare"]
        command = [sys.executable, "-S", ROOT / "scripts/run_workflow.py", tmp_path / "api.json"]
        return subprocess.run([*command, *options], capture_output=True, text=True, timeout=600)

    done = run_script([sequence(2)])
    comparison = server.status()["comparison"]
    assert done.returncode == 0, done.stderr
    assert comparison["report"] in done.stdout and comparison["result"]["notes"][0] in done.stdout
    done = run_script(None)
    assert (done.returncode, done.stderr) == (1, f"No comparison: {refusal(server)}\n")
