"""Two cards under Windows, with CUDA and NVML replaced by a machine of the test's own."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import random_models
from environment import ROOT
from parallel_core import Plan
from workload import pack_host, pack_module

GB = 10**9
FIRST, SECOND = torch.device("cuda:0"), torch.device("cuda:1")


class Driver:
    """NVML's functions, as ctypes calls them. CUDA's first card is in the second slot."""

    def __init__(self):
        self.cards = [
            SimpleNamespace(name="GTX 1660", total_memory=6 * GB, major=7, minor=5, uuid="bb"),
            SimpleNamespace(name="RTX 4090", total_memory=24 * GB, major=8, minor=9, uuid="aa"),
        ]
        self.used = 0

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self.cards)
        return 0

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        handle._obj.value = index + 1
        return 0

    def nvmlDeviceGetHandleByUUID(self, uuid, handle):
        uuids = [f"GPU-{card.uuid}".encode() for card in self.cards]
        return self.nvmlDeviceGetHandleByIndex_v2(uuids.index(uuid), handle) if uuid in uuids else 6

    def nvmlDeviceGetName(self, handle, text, size):
        text.value = self.cards[handle.value - 1].name.encode()
        return 0

    def nvmlDeviceGetUUID(self, handle, text, size):
        text.value = f"GPU-{self.cards[handle.value - 1].uuid}".encode()
        return 0

    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        card = self.cards[handle.value - 1]
        major._obj.value, minor._obj.value = card.major, card.minor
        return 0

    def nvmlDeviceGetMaxPcieLinkGeneration(self, handle, generation):
        generation._obj.value = 2 + handle.value
        return 0

    def nvmlDeviceGetCurrPcieLinkWidth(self, handle, lanes):
        lanes._obj.value = 4**handle.value
        return 0

    def nvmlDeviceGetMemoryInfo(self, handle, figures):
        total = self.cards[handle.value - 1].total_memory
        figures[:] = total, total - self.used, self.used
        return 0


@pytest.fixture
def driver(monkeypatch):
    """ComfyUI has hidden all but one card, and CUDA's free memory leaves out other processes."""
    random_models.import_comfy()
    import comfy.model_management as memory

    gpus, nvml = (
        pack_module("parallel_core.hardware.gpus"),
        pack_module("parallel_core.hardware.nvml"),
    )
    driver = Driver()

    def properties(device=None):
        assert device in (None, 0, "cuda:0", FIRST), "CUDA was asked of a hidden card"
        return driver.cards[-1]

    monkeypatch.setattr(nvml, "_library", lambda: driver)
    monkeypatch.setattr(nvml, "gpus", nvml.gpus.__wrapped__)
    monkeypatch.setattr(gpus, "ON_WINDOWS", True)
    monkeypatch.setattr(gpus, "_includes_hidden", False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (22 * GB, 24 * GB))
    counters = {"active_bytes.all.current": GB, "reserved_bytes.all.current": 2 * GB}
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda d: properties(d) and counters)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda d: properties(d) and 2 * GB)
    monkeypatch.setattr(memory, "cpu_state", memory.CPUState.GPU)
    monkeypatch.setattr(memory, "get_torch_device", lambda: FIRST)
    monkeypatch.setattr(memory, "get_free_memory", memory.get_free_memory)
    monkeypatch.setattr(memory.LoadedModel, "model_unload", memory.LoadedModel.model_unload)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv(pack_module("nodes.cards")._SET_BY_COMFYUI, "")
    monkeypatch.setitem(sys.modules, "nt", SimpleNamespace(environ={}))
    return driver


def two_workers():
    pack_module("nodes.cards").find_hidden_cards()
    return (
        pack_module("nodes.remote_model.settings").Settings(Plan(ulysses=2)).devices_from(FIRST, [])
    )


def test_the_card_that_comfyui_hides_is_found_and_each_worker_sees_its_own(driver):
    assert two_workers() == ("cuda:0", "cuda:1")
    devices = pack_module("parallel_core.hardware.selection")
    process = pack_module("parallel_core.runtime.process")
    assert devices.visible_gpus() == ["RTX 4090", "GTX 1660"]
    assert pack_module("parallel_core.hardware.memory").total_bytes("cuda:1") == 6 * GB
    assert pack_host().comfy.reclaimable_bytes("cuda:1") == 0
    for device, uuid in (("cuda:0", "GPU-aa"), ("cuda:1", "GPU-bb")):
        assert process.worker_environment(os.environ, device)["CUDA_VISIBLE_DEVICES"] == uuid

    worker_group = pack_module("parallel_core.runtime.host.worker_group")
    with mock.patch.object(worker_group, "Pool") as pool:
        pool().devices = []
        worker_group.WorkerGroup(mock.Mock(), mock.Mock()).start_early(("cuda:0", "cuda:1"))
    sent = [message for call in pool().send.call_args_list for message in call.args[0].values()]
    assert [message.arguments["device"] for message in sent] == ["cuda:0"] * 2


@pytest.mark.parametrize("how", ["cuda_device", "default_device", "Cuda_Visible_Devices"])
def test_a_card_that_the_user_hides_stays_hidden(driver, monkeypatch, how):
    if how.endswith("device"):
        monkeypatch.setattr(f"comfy.cli_args.args.{how}", 0)
    else:
        sys.modules["nt"].environ[how] = "0"
    with pytest.raises(ValueError, match=r"GPUs: cuda:0 \(RTX 4090\)\. .* --cuda-device all"):
        two_workers()


def test_the_card_is_still_found_after_the_managers_restart(driver, monkeypatch):
    two_workers()
    monkeypatch.setattr(pack_module("parallel_core.hardware.gpus"), "_includes_hidden", False)
    sys.modules["nt"].environ.update(os.environ)  # which the new process starts with
    assert two_workers() == ("cuda:0", "cuda:1")


def test_nvidias_cards_are_not_offered_to_a_torch_for_another_makers(driver, monkeypatch):
    other = SimpleNamespace(name="Radeon", total_memory=GB, major=11, minor=0, uuid="cc")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: other)
    with pytest.raises(ValueError, match=r"GPUs: cuda:0 \(Radeon\)\."):
        two_workers()


@pytest.mark.skipif(sys.platform != "win32", reason="only there is os.environ a copy")
@pytest.mark.windows
def test_python_on_windows_keeps_the_variables_that_it_started_with():
    code = "import nt, os; os.environ['LATER'] = '1'; print({'EARLY', 'LATER'} & {*nt.environ})"
    variables = os.environ | {"EARLY": "1"}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=variables)
    assert printed.strip() == b"{'EARLY'}"


def test_comfyuis_rules_for_dtypes_reach_a_hidden_card(driver):
    cast, narrow = (
        pack_module("nodes.remote_model.dtypes").common_cast,
        [torch.bfloat16, torch.float16],
    )
    config = SimpleNamespace(supported_inference_dtypes=narrow)
    model = SimpleNamespace(manual_cast_dtype=torch.bfloat16, model_config=config)
    assert cast(model, two_workers(), FIRST) is torch.float32  # fp16 is broken on the 16 series
    driver.cards[0].name = "RTX 2080"
    assert cast(model, two_workers(), FIRST) is torch.float16
    common_vae_dtype = pack_module("nodes.remote_model.dtypes").common_vae_dtype
    vae = SimpleNamespace(vae_dtype=torch.bfloat16, device=FIRST, working_dtypes=narrow[:1])
    assert common_vae_dtype(vae, two_workers()) is torch.float32


@pytest.mark.parametrize("has_nvml", [True, False])
def test_free_memory_counts_the_other_side(driver, monkeypatch, has_nvml):
    """ComfyUI has 2 GB, half of it cached, and a worker has 13."""
    import comfy.model_management as memory

    gpus, host = pack_module("parallel_core.hardware.gpus"), pack_host()
    driver.used = 15 * GB
    if not has_nvml:
        monkeypatch.setattr(pack_module("parallel_core.hardware.nvml"), "_library", lambda: None)
    pack_module("nodes.cards").count_workers_memory(host.session)
    assert memory.get_free_memory(FIRST) == 23 * GB  # as in stock, while there is no worker
    monkeypatch.setattr(type(host.session), "devices", ("cuda:0",))
    monkeypatch.setattr(host.session, "held_on", lambda _: 13 * GB)
    assert memory.get_free_memory() == 10 * GB
    assert memory.get_free_memory(FIRST, torch_free_too=True) == (10 * GB, GB)

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (11 * GB, 24 * GB))  # in the worker
    beside_comfyui = host.comfy.reserved_bytes("cuda:0") - memory.extra_reserved_memory()
    assert gpus.free_on_card(FIRST) - beside_comfyui == 9 * GB


def test_room_is_kept_for_a_controlnet_whose_weights_have_yet_to_come(driver, monkeypatch):
    host, asked = pack_host().comfy, []
    monkeypatch.setattr("comfy.model_management.free_memory", lambda n, *_: asked.append(n))
    monkeypatch.setattr("comfy.model_management.soft_empty_cache", lambda: None)
    HostModels, found = pack_module("nodes.remote_model.comfy_adapter").HostModels, []
    for loaded in (3 * GB, 0):
        sizes = {"model_size": lambda: 3 * GB, "loaded_size": lambda loaded=loaded: loaded}
        host.keep_memory_for(HostModels([SimpleNamespace(load_device=FIRST, **sizes)], GB))
        host.free_memory(["cuda:0"], GB)
        found.append((asked[-1], host.reserved_bytes("cuda:0"), host.reserved_bytes("cuda:1")))
    host.keep_memory_for(HostModels())
    assert [later - earlier for earlier, later in zip(*found, strict=True)] == [3 * GB, 3 * GB, 0]


@pytest.mark.parametrize(
    ("wanted", "elsewhere", "stays"),
    [(20 * GB, True, True), (1e30, True, False), (20 * GB, False, False)],
)
def test_a_large_text_encoder_leaves_the_other_cards_alone(driver, wanted, elsewhere, stays):
    import comfy.model_management as memory

    pack_module("nodes.cards").spare_other_cards()
    patcher = mock.Mock(
        pack_module("nodes.remote_model.patcher").RemotePatcher, offload_device="cpu"
    )
    patcher.loaded_size.return_value = 12 * GB
    patcher.lies_on_other_cards.return_value = elsewhere
    entry = SimpleNamespace(model=patcher, model_finalizer=mock.Mock())
    assert memory.LoadedModel.model_unload(entry, wanted) != stays
    assert (patcher.partially_unload.called, patcher.detach.called) == (stays, not stays)


def test_the_driver_tells_of_each_cards_slot(driver):
    nvml = pack_module("parallel_core.hardware.nvml")
    links = [nvml.pcie_link(f"GPU-{uuid}") for uuid in ("aa", "bb", "of another maker")]
    assert links == [(4, 16), (3, 4), None]
