"""The status tells the truth about each run and prompt, however it ends."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
from safetensors.torch import save_file

from comfy_server import Graph, PromptFailed
from environment import ROOT
from support.decoding import SHAPES, decoded
from support.features import TRANSFORMER, UNET, with_node
from support.processes import eventually
from support.releases import RELEASES, breaches, keys_of, recorded
from support.workflows import (
    CFG,
    FALLS_BACK,
    auto,
    batch,
    cache,
    devices,
    patch,
    patch_sampler,
    sequence,
    workflow_of,
)

pytestmark = pytest.mark.keeps_models
full = pytest.mark.full
WAN = workflow_of("wan-small")
NAG = TRANSFORMER["flux nag"]  # Its patch needs all tokens.
SPLIT = sequence(2)
MISTAKE = devices("cpu, nonsense")
WINDOW = {"start_percent": 0.0, "end_percent": 1.0, "verbose": False}


def wan(steps, model=WAN.model, **sampler):
    return WAN.but(sampler=(("steps", steps), *sampler.items()), model=model)


def graph_of(server, workflow, *split):
    return server.graph(workflow, split, reports=False)


def run_of(server, workflow, *split):
    server.run(graph_of(server, workflow, *split))
    return server.status()["run"]


def fail(server, graph, message):
    with pytest.raises(PromptFailed, match=message):
        server.run(graph)
    return server.status()


def where(run):
    assert run["running"] == (run["outcome"] == "running")
    return run["outcome"], run["step"], run["total_steps"]


def use(status):
    return status["last_prompt"]["distri"]


def bypassed(graph, class_type):
    """Leave a node out as the page does, so that all others keep their ids."""
    (key,) = [key for key, node in graph.nodes.items() if node["class_type"] == class_type]
    text = json.dumps({other: node for other, node in graph.nodes.items() if other != key})
    without, model = Graph(), graph.nodes[key]["inputs"]["model"]
    without.nodes = json.loads(text.replace(json.dumps([key, 0]), json.dumps(model)))
    return without


def with_stock_loader(server, workflow, *split):
    """In such a graph the Set nodes are Distri's only ones."""
    graph = graph_of(server, workflow, *split)
    file = graph.nodes["1"]["inputs"]["model_name"].partition("/")[2]
    inputs = {"unet_name": file, "weight_dtype": "default"}
    graph.nodes["1"] = {"class_type": "UNETLoader", "inputs": inputs}
    return graph


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "is held"


@pytest.fixture
def held(server, marker):
    """Within `held(graph, message)` a node holds the prompt, which must then end so."""

    @contextmanager
    def holding(graph, message):
        prompt = server.submit(graph)
        eventually(marker.exists, 120)
        yield prompt
        marker.unlink()
        with pytest.raises(PromptFailed, match=message):
            server.wait(prompt)

    return holding


def acting(place, step, marker=""):
    return with_node("ActsInRun", where=place, step=step, marker=str(marker))


def test_a_finished_run_keeps_the_released_keys_and_their_meaning(server):
    fail(server, graph_of(server, WAN, MISTAKE), "nonsense")
    error, before = server.status()["last_error"], time.time()
    assert "nonsense" in error["message"] and error["time"] <= before

    prompt = server.submit(graph_of(server, wan(3), SPLIT))
    server.wait(prompt)
    status = server.status()
    for release in RELEASES:
        released = recorded(release, "interface")["routes"]["GET /distri/status"]
        assert not [*breaches(released, keys_of(status | {"last_error": error}))]
    run = status["run"]
    assert where(run) == ("finished", 3, 3) and run["error"] is None
    assert (run["model"], run["plan"]) == ("wan-small.safetensors", "Ulysses 2")
    assert run["exact"] and run["verified"] and not run["fast_path"]
    assert run["unsplit_fraction"] == 0
    assert (run["eager_because"], run["waiting_is"]) == ("the workers are on the CPU", "measured")
    assert {name: n for name, n in run["degrees"].items() if n > 1} == {"ulysses": 2}
    assert [part["tokens"] for part in run["split"]] == [[0, 0.5], [0.5, 1]]
    assert [(step["step"], step["skipped"]) for step in run["steps"]] == [
        (index, False) for index in range(3)
    ]
    assert all(0 <= step["waiting"] <= step["seconds"] for step in run["steps"])
    assert {worker["state"] for worker in status["workers"]} == {"idle"} and status["transport"]

    assert (run["working_cards"], run["devices"]) == (2, ["cpu", "cpu"])
    assert (run["approximations"], run["skipped_elsewhere"]) == ([], 0)
    assert before <= run["started"] and 0 < 2 * run["seconds_per_step"] < run["seconds"]
    assert status["last_prompt"] == {"prompt_id": prompt, "distri": "ran"}
    assert status["runs"][-1] == {key: run[key] for key in run.keys() - {"steps", "split"}}
    assert server.status()["run"] == run  # Its clock has stopped.
    line = server.request("/testing/fallback")["line"]
    assert (line["prompt_id"], line["run_id"], run["prompt_id"]) == (prompt, run["id"], prompt)


@pytest.mark.parametrize(
    ("place", "step"),
    [("before the load", 0), ("before a call", 3), ("in the preview", 3)],
)
@pytest.mark.older
def test_a_cancel_shows_with_its_step_and_is_no_error(server, held, marker, place, step):
    with held(graph_of(server, wan(200, acting(place, step, marker)), SPLIT), "interrupted"):
        status = server.status()
        assert where(status["run"]) == ("running", step, 200) and use(status) == "ran"
        server.request("/interrupt", {})
    status = server.status()
    assert where(status["run"]) == ("cancelled", step, 200) and len(status["runs"]) == 1
    assert status["last_error"] is None and status["run"]["error"] is None
    assert status["run"]["working_cards"] == (2 if step else 0)


@full
def test_a_cancel_while_the_workers_start(server):
    server.request("/distri/stop", {})
    prompt = server.submit(graph_of(server, wan(200), SPLIT))
    eventually(lambda: server.status()["run"])
    server.request("/interrupt", {})
    with pytest.raises(PromptFailed, match="interrupted"):
        server.wait(prompt)
    status = server.status()
    assert where(status["run"]) == ("cancelled", 0, 200) and status["last_error"] is None


def test_another_packs_error_within_sampling_fails_the_run(server):
    status = fail(server, graph_of(server, wan(5, acting("before a call", 2)), SPLIT), "fault")
    assert where(status["run"]) == ("failed", 2, 5) and len(status["runs"]) == 1
    assert status["run"]["error"] == status["last_error"]["message"] == '"another pack\'s fault"'


@full
@pytest.mark.parametrize("how", ["in a worker", "death"])
def test_a_workers_failure_fails_the_run(server, how):
    workflow = wan(5, with_node("FailsAtSecondStep", how=how, marker=""))
    status = fail(server, graph_of(server, workflow, SPLIT), "orker")
    assert where(status["run"]) == ("failed", 2, 5)
    assert status["run"]["error"] == status["last_error"]["message"]


@full
@pytest.mark.parametrize("how", ["stopped", "died"])
def test_losing_the_workers_in_mid_run_fails_it(server, held, marker, how):
    with held(graph_of(server, wan(9, acting("before a call", 3, marker)), SPLIT), how):
        if how == "stopped":
            server.request("/distri/stop", {})
        else:
            psutil.Process(server.status()["workers"][1]["pid"]).kill()
    run = server.status()["run"]
    assert where(run) == ("failed", 3, 9) and how in run["error"]


@pytest.mark.older
def test_mistakes_stay_among_the_runs_and_a_good_run_ends_the_error(server):
    run_of(server, WAN, SPLIT)
    status = fail(server, graph_of(server, WAN, MISTAKE), "nonsense")
    assert (*where(status["run"]), use(status)) == ("failed", 0, None, "not_reached")
    assert (status["run"]["plan"], status["run"]["split"]) == ("no plan", [])
    assert status["run"]["error"] == status["last_error"]["message"]

    # Nobody asks for the status between these, and the sampler refuses the second.
    for mistake in ([MISTAKE], [devices("cpu, cpu"), sequence(3)]):
        with pytest.raises(PromptFailed):
            server.run(graph_of(server, WAN, *mistake))
    run_of(server, WAN, SPLIT)
    status = server.status()
    assert status["last_error"] is None
    assert [(run["id"], run["outcome"], run["plan"]) for run in status["runs"]] == [
        (1, "finished", "Ulysses 2"),
        *[(number, "failed", "no plan") for number in (2, 3, 4)],
        (5, "finished", "Ulysses 2"),
    ]
    assert "lists 2" in status["runs"][3]["error"]


@full
def test_a_bad_file_or_lora_is_a_failed_run(server):
    (server.models / "diffusion_models").mkdir(exist_ok=True)
    (broken := server.models / "diffusion_models" / "half written.safetensors").write_text("none")
    try:
        graph = graph_of(server, WAN.but(file=f"diffusion_models/{broken.name}"), SPLIT)
        status = fail(server, graph, "DistriLoadModel")
    finally:
        broken.unlink()
    assert status["run"]["outcome"] == "failed" and status["last_error"]

    (server.models / "loras").mkdir(exist_ok=True)
    save_file({}, server.models / "loras" / "empty.safetensors")
    lora = with_node("LoraLoaderModelOnly", lora_name="empty.safetensors", strength_model=1.0)
    status = fail(server, graph_of(server, WAN.but(model=lora), SPLIT), "LoraLoaderModelOnly")
    assert len(status["runs"]) == 2 and "LoRA" in status["run"]["error"]


def test_bypassing_the_node_shows_and_mends_its_mistake(server):
    graph = with_stock_loader(server, WAN, MISTAKE)
    fail(server, graph, "nonsense")
    server.probe("WorkerState", keeping=graph)  # Here the node leads to no output.
    status = server.status()
    assert use(status) == "unused" and status["last_error"]

    server.run(bypassed(graph, MISTAKE[0]))
    status = server.status()
    assert use(status) == "unused" and status["last_error"] is None
    assert status["run"]["outcome"] == "failed"


def test_a_prompt_from_the_cache_is_not_one_without_distri(server):
    graph = graph_of(server, WAN, SPLIT)
    server.run(graph)
    server.run(graph)
    status = server.status()
    assert use(status) == "cached" and len(status["runs"]) == 1


def test_a_prompt_that_ends_before_its_sampler(server, held, marker):
    def before_sampler(path):
        def add(graph, latent):
            return graph.add("ActsOnLatent", latent=latent, marker=str(path))

        return graph_of(server, WAN.but(latent=add), SPLIT)

    with held(before_sampler(marker), "interrupted"):
        assert use(server.status()) == "pending"
        server.request("/interrupt", {})
    for status in (server.status(), fail(server, before_sampler(""), "fault")):
        assert (use(status), status["runs"], status["last_error"]) == ("not_reached", [], None)


def test_a_prompt_with_only_parallel_vae_decode(server):
    with pytest.raises(PromptFailed, match="too few"):
        decoded(server, "sd", (1, 4, 1, 3), "DistriVAEDecode", degree=2)
    assert "too few" in server.status()["last_error"]["message"]
    decoded(server, "sd", SHAPES["sd"], "DistriVAEDecode", degree=2)
    status = server.status()
    assert (use(status), status["runs"], status["last_error"]) == ("decoded", [], None)


def test_a_cleared_history_does_not_leave_the_earlier_prompt_standing(server):
    run_of(server, WAN, SPLIT)
    server.probe("WorkerState")
    server.request("/history", {"clear": True})
    assert use(server.status()) == "unused"


def test_a_sampler_without_steps_makes_no_run(server):
    server.run(graph_of(server, wan(4, denoise=0.0), SPLIT))
    status = server.status()
    assert (use(status), status["run"]) == ("unused", None)


def test_two_samplers_make_two_runs_of_their_own_steps(server):
    def in_two_parts(graph, inputs):
        inputs = {key: inputs[key] for key in inputs.keys() - {"seed", "denoise"}}
        inputs |= {"noise_seed": 1, "add_noise": "enable", "return_with_leftover_noise": "enable"}
        first = graph.add("KSamplerAdvanced", **inputs, start_at_step=0, end_at_step=2)
        inputs |= {"latent_image": first}
        return graph.add("KSamplerAdvanced", **inputs, start_at_step=2, end_at_step=99)

    run_of(server, wan(5, sampler_name="heun").but(custom=in_two_parts), SPLIT)
    assert [*map(where, server.status()["runs"])] == [("finished", 2, 2), ("finished", 3, 3)]


@full
@pytest.mark.parametrize("sampler", ["dpm_2", "dpm_fast", "dpm_adaptive", "uni_pc", "heunpp2"])
def test_a_step_is_a_sigma_however_the_sampler_calls(server, sampler):
    run = run_of(server, wan(6, sampler_name=sampler), SPLIT)
    assert where(run) == ("finished", 6, 6) and run["skipped_elsewhere"] == 0


@full
def test_a_run_of_over_a_thousand_steps_whose_sigmas_repeat(server, held, marker):
    workflow = wan(1500, acting("in the preview", 1100, marker), scheduler="simple", cfg=1.0)
    with held(graph_of(server, workflow, devices("cpu")), "interrupted"):
        server.request("/interrupt", {})
    run = server.status()["run"]
    assert where(run) == ("cancelled", 1100, 1500) and run["skipped_elsewhere"] == 0


@full
def test_the_patch_parallel_sampler(server):
    assert where(run_of(server, wan(3), patch_sampler(2))) == ("finished", 3, 3)
    status = fail(server, graph_of(server, WAN, SPLIT, patch_sampler(2)), "do not combine")
    assert [run["outcome"] for run in status["runs"]] == ["finished", "failed"]


@full
def test_autos_fallback_is_one_run(server, hardware):
    hardware(1, 1)
    server.sample(wan(4, with_node("LateNoise", start=1, prompt=-1)), FALLS_BACK, auto())
    (run,) = server.status()["runs"]
    assert (*where(run), run["plan"]) == ("finished", 4, 4, "stock ComfyUI")
    assert (run["working_cards"], run["devices"], run["skipped_elsewhere"]) == (1, ["cpu"], 0)


def without_sampler(how):
    def calling(graph, inputs):
        links = {"model": inputs["model"], "prompt": inputs["positive"]}
        return graph.add("CallsWithoutSampler", **links, latent=inputs["latent_image"], how=how)

    return WAN.but(custom=calling)


@pytest.mark.parametrize(
    "how", ["loads", *(pytest.param(how, marks=full) for how in ("prepares", "prepares, fails"))]
)
def test_a_node_that_calls_the_model_itself_has_a_run_of_its_own(server, how):
    earlier, graph = run_of(server, WAN, SPLIT), graph_of(server, without_sampler(how), SPLIT)
    if "fails" in how:
        assert "fault" in fail(server, graph, "fault")["last_error"]["message"]
    else:
        server.run(graph)
    first, own = server.status()["runs"]
    assert first.items() <= earlier.items()
    assert where(own) == ("failed" if "fails" in how else "finished", 1, None)
    assert (own["plan"], own["working_cards"]) == ("Ulysses 2", 2)


def test_a_node_that_never_cleans_up_does_not_narrow_autos_next_choice(server, hardware):
    hardware(1, 1)
    server.run(graph_of(server, without_sampler("loads"), SPLIT))
    assert run_of(server, workflow_of("sd15-small"), auto())["plan"] == "CFG parallel"


@full
@pytest.mark.parametrize("split_one", ["model", "model_negative"])
def test_a_guider_with_two_models_makes_one_run(server, held, marker, split_one):
    if "DualModelGuider" not in server.nodes:
        pytest.skip("this ComfyUI has no DualModelGuider")

    def guided(graph, inputs):
        stock = graph.add("UNETLoader", unet_name="wan-small.safetensors", weight_dtype="default")
        models = {"model": stock, "model_negative": stock, split_one: inputs["model"]}
        models["model"] = acting("in the preview", 2, marker)(graph, models["model"])
        prompts = {name: inputs[name] for name in ("positive", "negative", "cfg")}
        return graph.add(
            "SamplerCustomAdvanced",
            guider=graph.add("DualModelGuider", **models, **prompts),
            noise=graph.add("RandomNoise", noise_seed=1),
            sampler=graph.add("KSamplerSelect", sampler_name="euler"),
            sigmas=graph.add("BasicScheduler", model=stock, scheduler="simple", steps=5, denoise=1),
            latent_image=inputs["latent_image"],
        )

    with held(graph_of(server, WAN.but(custom=guided), SPLIT), "interrupted"):
        server.request("/interrupt", {})
    (run,) = server.status()["runs"]
    assert (*where(run), run["plan"]) == ("cancelled", 2, 5, "Ulysses 2")


@pytest.mark.parametrize("node", ["EasyCache", pytest.param("LazyCache", marks=full)])
def test_the_steps_that_a_stock_cache_skips_are_counted(server, node):
    run = run_of(server, wan(8, with_node(node, reuse_threshold=2.0, **WINDOW)), SPLIT)
    assert f"{node} - skipped {run['skipped_elsewhere']}/8 steps" in server.log()
    assert run["skipped_elsewhere"] == 8 - len(run["steps"]) > 0
    assert where(run) == ("finished", 8, 8) and run["exact"] and not run["approximations"]


@full
@pytest.mark.parametrize("plan", ["Ulysses 2", "stock ComfyUI"])
@pytest.mark.parametrize(
    "level", ["predict_noise", "model_function_wrapper", "apply_model", "diffusion_model"]
)
def test_so_are_those_of_any_node_wherever_the_model_runs(server, level, plan):
    def reusing(graph, model):
        if plan == "stock ComfyUI":
            model = graph.add("ActsOnTheNetwork", model=model, kind="weight wrapper")
        return graph.add("ReusesAtSteps", model=model, level=level, steps="2 3 5")

    run = run_of(server, wan(5, reusing, cfg=1.0), SPLIT if plan == "Ulysses 2" else auto())
    assert (run["plan"], run["skipped_elsewhere"]) == (plan, 3)


SKIPPED = "The feature cache skipped 2 of 7 steps."
STALE = "In 5 of 7 steps, each card saw the rest of the picture as it was a step earlier."
COMPRESSED = "In 7 of 7 steps, the cards sent each other compressed values."


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ([SPLIT, cache("teacache", threshold=0)], []),
        ([SPLIT, cache("taylorseer")], [SKIPPED]),
        ([patch(2, "displaced", warmup=6)], []),
        ([patch(2, "displaced", warmup=1)], [STALE]),
        ([sequence(2, compression="8bit")], [COMPRESSED]),
    ],
)
def test_an_approximate_plan_tells_what_it_really_did(server, split, expected):
    run = run_of(server, wan(7, cfg=1.0), *split)
    assert run["approximations"] == expected
    assert sum(step["skipped"] for step in run["steps"]) == (2 if SKIPPED in expected else 0)
    assert not run["exact"] and run["skipped_elsewhere"] == 0


def test_calls_that_are_not_split_are_counted_and_compress_nothing(server):
    run = run_of(server, NAG, sequence(2, compression="8bit"))
    assert not run["exact"] and run["approximations"] == []
    assert run["unsplit_fraction"] == 1


@full
def test_a_patch_that_acts_in_the_first_step_leaves_only_that_one_unsplit(server):
    shrunk = UNET["deep shrink"].but(sampler=(("steps", 2),))
    assert run_of(server, shrunk, patch(2))["unsplit_fraction"] == 0.5


@pytest.mark.parametrize("split", [CFG, pytest.param(batch(2), marks=full)])
def test_a_card_without_work_does_not_count(server, split):
    run = run_of(server, wan(2, cfg=1.0), split)
    assert run["working_cards"] == 1 and [part["idle"] for part in run["split"]] == [False, True]


@full
def test_the_scripts_plan_line_tells_of_its_own_prompt(server, tmp_path):
    def printed(graph):
        (tmp_path / "workflow.json").write_text(json.dumps(graph.nodes))
        script = [sys.executable, ROOT / "scripts/run_workflow.py", tmp_path / "workflow.json"]
        options = ["--server", server.url, "--out", tmp_path]
        return subprocess.check_output([*script, *options], text=True, timeout=600)

    graph = graph_of(server, wan(7), SPLIT, cache("taylorseer"))
    assert f"on cpu, cpu (approximate)\n{SKIPPED}\n" in printed(graph)
    assert "Plan: none, as ComfyUI answered from its cache" in printed(graph)
    assert "Plan: none, as no sampler used Distri" in printed(with_stock_loader(server, WAN))
    assert "(exact in this run, " in printed(graph_of(server, WAN, SPLIT, cache("teacache", 0)))
    reusing = with_node("ReusesAtSteps", level="predict_noise", steps="2")
    text = printed(graph_of(server, wan(3, reusing), SPLIT))
    assert "(exact in the steps that were computed)" in text and "skipped 1 of 3 steps" in text
