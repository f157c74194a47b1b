"""Where the weights are, and what happens to workers between and during runs."""

import re
import sys
from pathlib import Path

import psutil
import pytest

from comfy_server import PromptFailed
from support.features import SD3, controlled, with_node
from support.processes import eventually, gone
from support.server import Server
from support.tolerance import TOLERANCE
from support.workflows import (
    CFG,
    Workflow,
    devices,
    offload,
    patch,
    sequence,
    tp,
    workflow_of,
)

SD15 = Workflow()
ENDLESS = SD15.but(sampler=(("steps", 900),))


def start_endless_run(server):
    """Returns once the workers are in the middle of it."""
    server.sample(SD15, patch(2))
    workers = [psutil.Process(pid) for pid in server.state()["pids"]]
    idle = workers[1].cpu_times().user
    prompt = server.submit(server.graph(ENDLESS, [patch(2)]))
    eventually(lambda: workers[1].cpu_times().user > idle + 1)
    return prompt, workers


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_host_holds_only_views_of_the_file(server):
    graph = server.graph(SD15.but(lora=0.8), [patch(2)])
    server.latent(graph)
    graph.add("WeightAddresses", model=["1", 0])
    addresses = server.run(graph)["addresses"]

    lines = Path(f"/proc/{server.process.pid}/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "sd15-small.safetensors" in line]
    mapped = [range(int(start, 16), int(stop, 16)) for start, stop in spans]
    assert len(addresses) > 100
    assert all(any(address in span for span in mapped) for address in addresses)


def test_a_worker_searches_its_models_for_garbage_and_not_its_imports(server, tmp_path):
    report = tmp_path / "searched"
    code = f"""
import gc, pathlib, comfy.model_base
searched = gc.get_objects()
has_model = comfy.model_base.BaseModel in map(type, searched)
has_import = id(comfy.model_base.BaseModel) in map(id, searched)
pathlib.Path({str(report)!r}).write_text(f"{{has_model=}}, {{has_import=}}")
"""
    server.sample(SD15.but(model=with_node("RunWhileLoading", code=code)), patch(2))
    assert report.read_text() == "has_model=True, has_import=False"


@pytest.mark.parametrize("how", ["memory pressure", "unload models", "model dropped"])
def test_workers_give_their_memory_back_and_stay(server, how):
    server.sample(SD15, patch(2))
    before = server.state()
    assert min(before["workers_hold"]) > 200e6
    assert sum(before["workers_hold"]) in before["loaded"]

    if how == "memory pressure":
        server.probe("AskForRoom", nbytes=20e9)
    elif how == "unload models":
        server.request("/free", {"unload_models": True})
    else:
        server.probe("ForgetLoadedModels")  # so that only the model's finalizer can tell
        server.request("/free", {"free_memory": True})
    eventually(lambda: server.state()["workers_hold"] == [0, 0])
    assert server.error(SD15, patch(2)) < TOLERANCE
    assert server.state()["pids"] == before["pids"]


@pytest.mark.parametrize(
    "split", [[tp(2)], pytest.param([patch(2), offload(50)], marks=pytest.mark.full)], ids=str
)
def test_a_text_encoder_takes_only_the_room_that_it_needs(server, split):
    workflow = SD15.but(lora=0.8)
    graph = server.graph(workflow, split)
    expected, before = server.latent(graph), server.state(graph)["workers_hold"]
    server.probe("AskOursForRoom", graph, nbytes=30e6)
    first, second = server.state(graph)["workers_hold"]
    assert 30e6 <= before[0] - first < 40e6 and second == before[1]

    logged = len(server.log())
    assert server.sample(workflow, *split).equal(expected)
    assert server.state(graph)["workers_hold"] == before
    ((count, rank),) = re.findall(r"placing (\d+) weights on worker (\d)", server.log()[logged:])
    assert 0 < int(count) < 100 and rank == "0"


@pytest.mark.full
def test_the_hosts_models_give_way_but_for_the_runs_controlnet(server):
    workflow = controlled(SD15, ("shuffle", 0, 1))  # which runs in the host

    def after_another_model(graph, inputs):
        other = server.file("sd15-small", name="other", seed=1).partition("/")[2]
        first = inputs | {"model": graph.add("CheckpointLoaderSimple", ckpt_name=other)}
        latent = graph.add("KSampler", **first)
        return graph.add(
            "LoadedAfter", latent=workflow.custom(graph, inputs | {"latent_image": latent})
        )

    graph = server.graph(workflow.but(custom=after_another_model), [patch(2)])
    server.probe("Reserve", nbytes=1e12)
    loaded = server.run(graph)["loaded"]
    assert {kind for kind in loaded if kind != "RemotePatcher"} == {"ControlNet"}


def test_a_refused_run_leaves_nothing_that_comfyui_cannot_unload(server):
    server.sample(SD15, patch(2))
    with pytest.raises(PromptFailed, match="lists 2"):
        server.sample(SD15, devices("cpu, cpu"), patch(3))
    assert server.state()["workers_hold"] == [0, 0]


@pytest.mark.full
def test_error_in_a_worker_shows_its_cause(server):
    def too_narrow(graph, _):
        return graph.add("SeededConditioning", seed=1, tokens=77, width=100, pooled=0)

    with pytest.raises(PromptFailed, match=r"worker \d \(cpu\): RuntimeError: .*77x100"):
        server.sample(SD15.but(positive=too_narrow), patch(2))
    assert server.error(SD15, patch(2)) < TOLERANCE


def test_workers_open_no_port(server):
    server.sample(SD15, patch(2))
    assert not [c for pid in server.state()["pids"] for c in psutil.Process(pid).net_connections()]


@pytest.mark.full
def test_over_gloo_workers_listen_on_loopback_only(server):
    server.set_variable("DISTRI_TRANSPORT", "gloo")
    assert server.error(SD15, patch(2)) < TOLERANCE
    assert server.status()["transport"] == "gloo"
    sockets = [c for pid in server.state()["pids"] for c in psutil.Process(pid).net_connections()]
    assert {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


@pytest.mark.full
def test_workers_follow_the_hosts_flags_and_its_end(tmp_path):
    flags = ["--cpu", "--bf16-unet", "--use-split-cross-attention", "--disable-mmap"]
    with Server(tmp_path, flags) as server:
        assert server.state()["pids"] == []
        # Another precision or attention kernel would show, as one worker otherwise rounds alike.
        assert server.error(SD15) < TOLERANCE
        assert server.state()["workers_hold"][0] < 140e6
        assert "sd15-small.safetensors cannot be mapped" in server.log()
        _, workers = start_endless_run(server)

    eventually(lambda: all(map(gone, workers)))


@pytest.mark.full
@pytest.mark.older
def test_workers_start_before_the_prompts_are_encoded_and_only_once(tmp_path):
    with Server(tmp_path / "base") as server:
        workflow = SD3.but(
            positive=lambda graph, link: graph.add("LogsEncoding", conditioning=link)
        )
        assert server.error(workflow, CFG, sequence(ring=1, ulysses=2)) < TOLERANCE
        log = server.log()
    assert log.count("Distri: starting workers") == 1
    assert log.index("starting workers on cpu, cpu, cpu, cpu") < log.index("encoding a prompt")


def test_workers_collect_garbage_once_they_have_started(server):
    check = with_node("ChangeInWorkers", code="import gc; assert gc.isenabled()")
    server.sample(workflow_of("wan-small", model=check), sequence(2))
    assert len(server.last_reports()) == 2
