"""ComfyUI on one host and `distri worker` on another, through the API."""

import os
import shutil
import signal
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest
import torch

from comfy_server import PromptFailed
from environment import ROOT
from support.audio_video import AV_WORKFLOWS
from support.decoding import SHAPES, decoded
from support.features import TRANSFORMER, UNET
from support.gguf_models import gguf_pair
from support.network import SECRET, Network
from support.processes import eventually, gone
from support.server import Server
from support.tolerance import TOLERANCE, relative_error
from support.workflows import (
    CFG,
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
WAN = workflow_of("wan-small")
FOUR = devices("cpu, cpu, attic/cpu, attic/cpu")


class Site(Server):
    """It copies each model to the other machine, into a subfolder that ComfyUI's lacks."""

    def file(self, family, name=None, seed=0):
        file = super().file(family, name, seed)
        if name is None and not (copy := self.copy_of(file)).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.models / file, copy)
        return file

    def copy_of(self, file):
        return self.far_models / file.replace("/", "/copies/")

    def joined(self):
        return [entry["device"] for entry in self.status()["joined"]]

    def used(self):
        return [part["device"] for part in self.status()["run"]["split"]]


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    base, network = tmp_path_factory.mktemp("machines"), Network()
    (models := base / "far models").mkdir()
    try:
        with network.inside(network.host):
            with socket.create_server((network.address, 0)) as probe:
                port = probe.getsockname()[1]
            settings = {"DISTRI_LISTEN": f"{network.address}:{port}", "DISTRI_SECRET": SECRET}
            site = Site(base / "comfy", environment=os.environ | settings)
            site.__enter__()
        with ExitStack() as stack, network.agent(port, models) as agent:
            stack.push(site)
            site.far_models = models
            yield SimpleNamespace(site=site, network=network, port=port, agent=agent, logs=base)
    finally:
        network.close()


@pytest.fixture
def site(hosts):
    with hosts.network.inside(hosts.network.host):
        eventually(lambda: "attic/cpu" in hosts.site.joined())
        hosts.site.reset()
        yield hosts.site


def test_ring_and_cfg_go_across_and_equal_stock(site, hosts):
    for split in (sequence(ring=2), CFG):
        assert site.error(WAN.but(lora=0.7), split) < TOLERANCE
        assert site.used() == ["cpu", "attic/cpu"]
        assert [report["exact"] for report in site.last_reports()] == [2, 2]
    far = psutil.Process(site.status()["workers"][1]["pid"])
    assert far.ppid() == hosts.agent.pid
    assert any("far models" in entry.path for entry in far.memory_maps())
    with pytest.raises(PromptFailed, match="AfterBlocks is code, and only data travels"):
        site.sample(TRANSFORMER["after blocks, wan"], CFG)


@full
def test_a_gguf_model_and_its_lora_go_across(site):
    quantised, dequantised = gguf_pair(site, WAN.but(lora=0.7), "Q4_K")
    shutil.copy(site.models / quantised.file, site.copy_of(quantised.file))
    assert relative_error(site.sample(quantised, CFG), site.stock(dequantised)) < TOLERANCE
    assert site.used() == ["cpu", "attic/cpu"]


@full
@pytest.mark.parametrize(
    ("workflow", "split"),
    [
        (WAN, [sequence(2, 2)]),
        (WAN.but(lora=0.5), [tp(2), CFG, offload(0)]),
        (TRANSFORMER["flux hook lora"], [sequence(2), CFG]),
        (UNET["controlnet"], [patch(2), CFG, FOUR]),
        (UNET["merge"].but(negative_tokens=385), [patch(2), CFG, offload(50), FOUR]),
    ],
)
def test_chatty_groups_stay_inside_a_machine(site, workflow, split):
    site.lora("flux-small"), site.file("sd15-small", name="other", seed=1)
    assert site.error(workflow, *split) < TOLERANCE
    assert site.used() == ["cpu", "cpu", "attic/cpu", "attic/cpu"]


@full
def test_text_refiners_and_minimaxs_layout_go_across(site):
    workflow, alone = AV_WORKFLOWS["minimax, keyframes"].but(lora=0.8), devices("attic/cpu")
    for split in ([alone, auto()], [alone], [devices("attic/cpu, attic/cpu"), tp(2)]):
        assert site.error(workflow, *split) < TOLERANCE
        assert "attic/cpu" in site.used()


@full
def test_caches_auto_the_decode_and_a_worker_alone(site):
    workflow = WAN.but(sampler=(("steps", 6),))
    near = site.sample(workflow, devices("cpu"), cache("first_block", 10), CFG)
    torch.testing.assert_close(site.sample(workflow, cache("first_block", 10), CFG), near)
    assert site.last_reports()[1]["skipped"]
    assert site.error(WAN, auto()) < TOLERANCE
    assert site.error(TRANSFORMER["after blocks, wan"], auto()) < TOLERANCE
    assert {worker["device"] for worker in site.status()["workers"]} == {"cpu"}
    assert site.error(UNET["gligen"], auto()) < TOLERANCE
    assert site.error(WAN, devices("Attic/CPU")) < TOLERANCE
    ours = decoded(
        site, "wan", SHAPES["wan"], "DistriVAEDecode", degree=2, devices="cpu, attic/cpu"
    )
    torch.testing.assert_close(
        ours, decoded(site, "wan", SHAPES["wan"], "VAEDecode"), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ([devices("cpu, attic/cpu"), tp(2)], "must be on one machine.*use ring"),
        ([devices("cellar/cpu")], "No machine with a device cellar/cpu has joined.*attic/cpu"),
    ],
)
def test_bad_devices(site, split, message):
    with pytest.raises(PromptFailed, match=message):
        site.sample(WAN, *split)


@full
def test_a_missing_or_different_file_and_then_the_right_one(site):
    file = site.file("wan-small", name="only-here", seed=3)
    workflow, copy = WAN.but(file=file), site.copy_of(file)
    with pytest.raises(PromptFailed, match=r"attic/cpu.*has no only-here.safetensors. Copy it"):
        site.sample(workflow, CFG)
    data = bytearray((site.models / file).read_bytes())
    data[len(data) // 3] ^= 1
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_bytes(data)
    with pytest.raises(PromptFailed, match="differs from ComfyUI's only-here"):
        site.sample(workflow, CFG)
    shutil.copy(site.models / file, copy)
    assert site.error(workflow, CFG) < TOLERANCE
    site.sample(workflow, CFG)  # stock's prompt has had ComfyUI drop our model, and it must be open
    with copy.open("r+b") as opened:
        opened.write(data)
    with pytest.raises(PromptFailed, match="has changed on this worker's machine"):
        site.sample(workflow, CFG)


@full
@pytest.mark.parametrize("fault", ["secret", "version"])
def test_a_wrong_secret_or_version_is_told_to_both(site, hosts, tmp_path, fault):
    changes, message = {"secret": "not the secret of the tests"}, "the secrets differ"
    if fault == "version":
        shutil.copytree(ROOT / "parallel_core", tmp_path / "parallel_core")
        with (tmp_path / "parallel_core" / "plan.py").open("a") as source:
            source.write("# another release\n")
        changes, message = {"pack": tmp_path}, "of Distri, and the host has"
    with hosts.network.agent(hosts.port, site.far_models, "cellar", **changes) as agent:
        assert agent.wait(120) == 1
    assert message in (hosts.logs / "cellar.log").read_text()
    site.sample(WAN, sequence(2))  # A good run mends no other machine.
    assert message in site.status()["last_error"]["message"]
    assert site.joined() == ["attic/cpu"] * 2
    with hosts.network.agent(hosts.port, site.far_models, "cellar"):
        eventually(lambda: site.status()["last_error"] is None, 120)
    eventually(lambda: site.joined() == ["attic/cpu"] * 2)


def long_run(site, *split):
    site.sample(WAN, *split)
    assert site.used() == ["cpu", "attic/cpu"]
    prompt = site.submit(site.graph(WAN.but(sampler=(("steps", 1000),)), split))
    eventually(lambda: len(site.status()["run"]["steps"]) > 3)
    return prompt, psutil.Process(site.status()["workers"][1]["pid"])


@full
def test_a_cut_link_ends_the_run_and_the_machine_comes_back(site, hosts):
    prompt, far = long_run(site, sequence(ring=2))
    with hosts.network.cut(hosts.agent):
        with pytest.raises(PromptFailed, match=r"attic/cpu\) is cut off: nothing came for 20 s"):
            site.wait(prompt, timeout=60)
        assert site.joined() == []
    eventually(lambda: site.joined() and gone(far))
    assert site.error(WAN, sequence(ring=2)) < TOLERANCE
    assert site.used() == ["cpu", "attic/cpu"]


@full
def test_a_far_worker_that_dies_and_a_machine_that_is_started_again(site, hosts):
    prompt, far = long_run(site, CFG)
    far.send_signal(signal.SIGKILL)
    with pytest.raises(PromptFailed, match=r"attic/cpu\) died by SIGKILL.*console of attic"):
        site.wait(prompt, timeout=60)
    for _ in range(2):
        with hosts.network.agent(hosts.port, site.far_models, "annex", devices="cpu"):
            eventually(lambda: "annex/cpu" in site.joined())
            assert site.error(Workflow(), CFG) < TOLERANCE
            assert site.used() == ["cpu", "annex/cpu"]
            far = psutil.Process(site.status()["workers"][1]["pid"])
        eventually(lambda far=far: gone(far) and "annex/cpu" not in site.joined())
