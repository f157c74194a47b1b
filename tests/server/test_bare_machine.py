"""The main job on a machine like most users': no gloo, no diffusers, and any letters in paths.

Its Python also lacks two names that some builds for Linux do. The tests share one server.
"""

import os
import shutil
import sys

import psutil
import pytest

from comfy_server import PromptFailed
from support.decoding import decoded
from support.features import with_node
from support.processes import eventually, gone
from support.server import Server
from support.tolerance import TOLERANCE, relative_error
from support.workflows import CFG, auto, offload, patch, sequence, tp, workflow_of

pytestmark = pytest.mark.windows
full = pytest.mark.full

WORKFLOW = workflow_of("sd3-small", shape=(1, 16, 13, 9), lora=0.8)
BARE_PYTHON = """
import os, sys
sys.modules["diffusers"] = None
if sys.platform == "linux":
    import fcntl
    del os.memfd_create, fcntl.F_SETPIPE_SZ
"""
NO_DISTRIBUTED = """
import torch, torch.distributed as dist
import torch._dynamo, torchvision  # which this build of torch imports only with those names
dist.is_available = lambda: False
for name in [name for name in vars(dist) if name[0].isalpha() and name != "is_available"]:
    if not isinstance(getattr(dist, name), type(dist)) and name != "ProcessGroup":
        delattr(dist, name)
"""


def bare_server(folder, site):
    temporary = folder / "José 测试"
    temporary.mkdir()
    (folder / "sitecustomize.py").write_text(site)
    variables = os.environ | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(temporary))
    variables |= {"GLOO_DEVICE_TRANSPORT": "none", "PYTHONPATH": str(folder)}
    server = Server(folder / "base", environment=variables)
    server.temporary = temporary
    return server


@pytest.fixture(scope="module")
def shared_bare(tmp_path_factory):
    with bare_server(tmp_path_factory.mktemp("bare"), BARE_PYTHON) as server:
        yield server


@pytest.fixture
def bare(shared_bare):
    if shared_bare.process.poll() is not None:  # One test kills it.
        shared_bare.__enter__()
    shared_bare.reset()
    return shared_bare


def workers_of(server):
    return [psutil.Process(worker["pid"]) for worker in server.status()["workers"]]


def check_split(server, *split):
    assert server.error(WORKFLOW, *split) < TOLERANCE
    reports = server.last_reports()
    assert len(reports) > 1 and all(report["exact"] for report in reports)
    assert CFG in split or all(report["traffic"]["exact"]["blocking_bytes"] for report in reports)
    assert server.status()["transport"] == "shared memory"


@pytest.mark.parametrize(
    "split",
    [
        pytest.param([CFG], id="cfg"),
        pytest.param([sequence(2)], id="ulysses"),
        pytest.param([sequence(ring=2)], id="ring"),
        pytest.param([patch(2)], id="patch"),
        pytest.param([tp(2)], id="tp"),
        pytest.param([tp(2), offload(0)], id="tp and offload"),
        pytest.param([sequence(3)], id="three ranks", marks=full),
    ],
)
def test_each_split_with_a_lora_equals_stock(bare, split):
    check_split(bare, *split)
    assert relative_error(bare.stock(WORKFLOW), bare.stock(WORKFLOW.but(lora=None))) > 0.01


def test_the_planner_measures_the_link_and_the_vae_decodes(bare):
    assert bare.error(WORKFLOW, auto()) < TOLERANCE
    assert '"rate"' in (bare.base / "user/distri/measured.json").read_text()
    shape = (1, 16, 2, 5, 3)
    ours = decoded(bare, "wan", shape, "DistriVAEDecode", degree=2)
    assert relative_error(ours, decoded(bare, "wan", shape, "VAEDecode")) < TOLERANCE
    assert "a slower way to exchange data" not in bare.whole_log()


def test_a_disk_cleaner_removes_the_workers_folder(bare):
    check_split(bare, sequence(2))
    workers, (folder,) = workers_of(bare), bare.temporary.glob("distri-*")
    shutil.rmtree(folder)
    check_split(bare, tp(2))
    assert workers_of(bare) == workers


def test_a_model_that_needs_diffusers_says_so(bare):
    (folder := bare.models / "diffusers/pixels").mkdir()
    (folder / "config.json").write_text('{"_class_name": "UNet2DModel"}')
    weights = bare.models / "loras" / bare.lora(WORKFLOW.family)
    shutil.copy(weights, folder / "diffusion_pytorch_model.safetensors")
    with pytest.raises(PromptFailed, match=r"pixels holds a UNet2DModel.* pip install"):
        bare.sample(WORKFLOW.but(file="diffusers/pixels"))


def test_cancel(bare, tmp_path):
    endless = with_node("TouchAtEachCall", path=str(tmp_path / "called"))
    graph = bare.graph(WORKFLOW.but(model=endless, sampler=(("steps", 9000),)), [tp(2)])
    prompt = bare.submit(graph)
    eventually((tmp_path / "called").exists, 300)
    workers = workers_of(bare)
    bare.interrupt(prompt)
    with pytest.raises(PromptFailed, match="interrupted"):
        bare.wait(prompt, timeout=120)
    check_split(bare, tp(2))
    assert workers_of(bare) == workers


@full
def test_a_killed_worker_is_named(bare, tmp_path):
    endless = with_node("TouchAtEachCall", path=str(tmp_path / "called"))
    graph = bare.graph(WORKFLOW.but(model=endless, sampler=(("steps", 9000),)), [tp(2)])
    prompt = bare.submit(graph)
    eventually((tmp_path / "called").exists, 300)
    workers_of(bare)[1].kill()
    with pytest.raises(PromptFailed, match=r"worker 1 \(cpu\) died"):
        bare.wait(prompt, timeout=120)
    check_split(bare, tp(2))


@full
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_FSIZE")
def test_with_too_little_shared_memory_and_no_gloo_the_error_has_both_remedies(bare):
    check_split(bare, sequence(2))
    bare.request("/distri/stop", {})
    host = psutil.Process(bare.process.pid)
    earlier = host.rlimit(psutil.RLIMIT_FSIZE)
    host.rlimit(psutil.RLIMIT_FSIZE, (20_000_000, earlier[1]))  # which new workers inherit
    try:
        with pytest.raises(PromptFailed, match=r"(?s)--shm-size=1g.*no working gloo.* 2\.11"):
            bare.sample(WORKFLOW, sequence(2))
    finally:
        host.rlimit(psutil.RLIMIT_FSIZE, earlier)
    check_split(bare, sequence(2))


def test_nothing_outlives_comfyui(bare, tmp_path):
    """One worker is in the middle of a run as ComfyUI is killed, and the other is idle."""
    check_split(bare, tp(2))
    workers = workers_of(bare)
    endless = with_node("TouchAtEachCall", path=str(tmp_path / "called"))
    bare.submit(bare.graph(WORKFLOW.but(model=endless, sampler=(("steps", 9000),)), []))
    eventually((tmp_path / "called").exists, 300)
    assert workers_of(bare) == workers
    assert list(bare.temporary.glob("distri-*"))
    bare.process.kill()
    bare.process.wait()
    eventually(lambda: all(map(gone, workers)) and not list(bare.temporary.glob("distri-*")))


@full
def test_a_torch_without_distributed_runs_cfg_parallel_and_refuses_the_rest(tmp_path):
    with bare_server(tmp_path, NO_DISTRIBUTED) as server:
        with pytest.raises(PromptFailed, match=r"without torch\.distributed.* Auto Parallel"):
            server.sample(WORKFLOW, tp(2))
        assert server.error(WORKFLOW, CFG) < TOLERANCE
        assert server.error(WORKFLOW, auto()) < TOLERANCE
