"""A comparison stays true whatever has come before it, and whatever happens while it runs."""

import psutil
import pytest
import torch

from comfy_server import Graph, PromptFailed
from support.comparing import compare, order, outcome, refusal, start, wait_for_call
from support.features import with_node
from support.processes import eventually
from support.tolerance import TOLERANCE
from support.workflows import CFG, STOCK, cache, devices, sequence, tp, workflow_of

full = pytest.mark.full
SPLIT = sequence(2)


def wan(steps, *nodes):
    def add_all(graph, model):
        for add in (with_node("Watched"), *nodes):
            model = add(graph, model)
        return model

    return workflow_of("wan-small", model=add_all, sampler=(("steps", steps), ("cfg", 1.0)))


def cancel_in_second_step(server, hold, *nodes, split=(SPLIT,)):
    holding = with_node("ActsInRun", where="in the preview", step=2, marker=str(hold))
    prompt = server.submit(server.graph(wan(20, holding, *nodes), split))
    eventually(hold.exists, 120)
    server.request("/interrupt", {})
    with pytest.raises(PromptFailed, match="interrupted"):
        server.wait(prompt)


def test_steps_that_a_cache_skips_only_after_the_cancel_are_not_timed(server, hold):
    cancel_in_second_step(server, hold, split=(SPLIT, cache("taylorseer")))
    assert "conds" not in server.request("/testing/recorded_guider")
    result = compare(server)
    assert result["steps"] == 1 and "those of step 6," in result["notes"][0]
    assert "The feature cache skipped steps 4 and 5." in result["notes"][1]


@full
def test_no_gain_is_given_if_every_timed_step_was_skipped(server, hold):
    window = {"start_percent": 0.0, "end_percent": 1.0, "verbose": False}
    cancel_in_second_step(server, hold, with_node("EasyCache", reuse_threshold=3.0, **window))
    start(server)
    comparison = outcome(server)
    assert comparison["state"] == "failed" and "skipped all the steps" in comparison["message"]
    assert server.status()["run"]["measured_speedup"] is None


@pytest.mark.keeps_models
def test_a_mistake_counts_though_nobody_has_asked_for_the_status(server):
    with pytest.raises(PromptFailed, match="nonsense"):
        server.sample(wan(2), devices("cpu, nonsense"))
    assert "last run failed" in refusal(server)


@pytest.mark.keeps_models
@pytest.mark.older
def test_a_node_that_calls_the_model_itself_is_not_said_to_be_unloaded(server):
    def calling(graph, inputs):
        links = {"model": inputs["model"], "prompt": inputs["positive"]}
        return graph.add("CallsWithoutSampler", **links, latent=inputs["latent_image"], how="loads")

    server.sample(wan(2).but(custom=calling), SPLIT)
    assert "a loop of its own" in refusal(server)


@full
def test_nothing_of_a_failed_run_is_kept(server):
    order(server, bug="run")
    with pytest.raises(PromptFailed, match="no such layer"):
        server.sample(wan(2), SPLIT)
    assert server.request("/testing/recorded_guider") is None


@full
def test_another_packs_prompt_promises_no_run(server, hold):
    hold.touch()
    graph = Graph()
    latent = graph.add("DistributedElsewhere", latent=graph.add("ZeroLatent", shape="1 4", nonce=0))
    latent = graph.add("HoldsBeforeSampling", latent=latent, path=str(hold))
    graph.add("SaveLatent", samples=latent, filename_prefix="latent")
    server.submit(graph)
    assert "no run to compare yet" in refusal(server)


@full
def test_it_shows_its_own_warnings_and_leaves_the_prompts(server):
    graph = server.graph(wan(4, with_node("WarnsInComparison")), [SPLIT])
    sampler = next(key for key, node in graph.nodes.items() if node["class_type"] == "KSampler")
    graph.add("WarnsOutsideARun", after=[sampler, 0])
    server.run(graph)
    assert compare(server)["notes"].count("Only the repeat has met this.") == 1
    order(server, bug="plan")
    start(server)
    assert outcome(server)["state"] == "failed"
    status = server.status()
    assert status["warnings"] == ["This belongs to no run."]
    assert "Only the repeat" not in (status["run"]["warning"] or "")


@full
@pytest.mark.parametrize("place", ["stock", "plan"])
@pytest.mark.parametrize("event", ["stop", "kill", "free", "interrupt", "interrupt another"])
def test_what_happens_while_it_runs(server, place, event):
    workflow = wan(5).but(lora=0.8)
    latent = server.sample(workflow, STOCK, SPLIT)
    runs = [run["id"] for run in server.status()["runs"]]
    order(server, hold=place)
    start(server)
    wait_for_call(server, place)
    (item,) = server.request("/queue")["queue_running"]
    if event == "kill":
        psutil.Process(server.status()["workers"][1]["pid"]).kill()
    else:
        route, body = {
            "stop": ("/distri/stop", {}),
            "free": ("/free", {"unload_models": True, "free_memory": True}),
            "interrupt": ("/interrupt", {"prompt_id": item[1]}),
            "interrupt another": ("/interrupt", {"prompt_id": "another"}),
        }[event]
        server.request(route, body)
    order(server)
    comparison, status = outcome(server), server.status()

    # While one card is timed the workers are idle, so a dead one is replaced as between runs.
    fails = event == "stop" or (event, place) == ("kill", "plan")
    expected = "failed" if fails else "cancelled" if event == "interrupt" else "finished"
    assert comparison["state"] == expected, comparison
    assert (status["last_error"], [run["id"] for run in status["runs"]]) == (None, runs)
    if event == "stop":
        assert "stopped" in comparison["message"] and status["workers"] == []
    if event == "free":
        eventually(lambda: server.request("/testing/recorded_guider") is None)
    assert torch.equal(server.sample(workflow, STOCK, SPLIT), latent)


@full
def test_it_follows_changes_of_lora_size_and_plan(server):
    first = workflow_of("wan-small", lora=0.8, sampler=(("steps", 4),))
    larger = first.but(shape=(*first.shape[:-1], first.shape[-1] + 6))
    latents = []
    for workflow, split in [(first, SPLIT), (first.but(lora=0.3), tp(3)), (larger, SPLIT)]:
        latents.append(server.sample(workflow, split))
        assert server.status()["run"]["measured_speedup"] is None
        result = compare(server)
        assert result["difference"] < TOLERANCE
        assert len(result["peak_memory"]) == len(server.status()["run"]["devices"])
    assert torch.equal(server.sample(first, SPLIT), latents[0])
    assert server.status()["run"]["measured_speedup"]
    assert "leak" not in server.log()


@full
def test_two_workflows_in_turn_for_more_runs_than_are_kept(server):
    other = workflow_of("sd15-small", sampler=(("steps", 2),))
    for _ in range(11):
        server.sample(other, CFG)
        server.sample(wan(2), SPLIT)
    assert compare(server)["plan"] == "Ulysses 2"
    status = server.status()
    assert [run["id"] for run in status["runs"]] == [*range(3, 23)]
    assert [bool(run["measured_speedup"]) for run in status["runs"]] == [False, True] * 10
    assert status["comparison"]["run_id"] == 22

    server.latent(server.graph(other))
    assert "model has been unloaded" in refusal(server)
    status = server.status()
    assert status["last_prompt"]["distri"] == "unused" and status["comparison"]["run_id"] == 22
