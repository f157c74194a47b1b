"""Messages, and the host's side of real workers, without a server."""

import io
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import random_models
from parallel_core import Plan, nested
from parallel_core.comfyui.setup import describe_host
from parallel_core.comfyui.source import Source
from parallel_core.comm import transport
from parallel_core.layers.branch_state import StepInfo
from parallel_core.layers.patch.bands import Bands
from parallel_core.planning.memory import MemoryNeed
from parallel_core.runtime import messages
from parallel_core.runtime.host import measurements, profiler, worker_group
from parallel_core.runtime.host.pool import CaptureError, Pool
from parallel_core.runtime.host.session import Session
from parallel_core.runtime.input_cache import InputEncoder
from parallel_core.runtime.job import Call, Job
from parallel_core.runtime.process import worker_environment
from parallel_core.runtime.worker.worker import Worker
from workload import pack_module

GPU = torch.device("cuda:0")


def test_workers_drop_only_the_hosts_allocator():
    host = {
        "PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64,backend:cudaMallocAsync",
        "PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync",
        "CUDA_VISIBLE_DEVICES": "1,0",
    }
    variables = worker_environment(host, "cuda:0")
    assert variables["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:64"
    assert "PYTORCH_ALLOC_CONF" not in variables
    assert variables["CUDA_VISIBLE_DEVICES"] == "1,0"


@pytest.mark.older
def test_cards_agree_on_one_compute_dtype():
    random_models.import_comfy()
    common_cast = pack_module("nodes.remote_model.dtypes").common_cast
    half, brain, single = torch.float16, torch.bfloat16, torch.float32
    cards = {0: [brain, half], 1: [half], 2: [], 3: [brain]}

    def fallback(dtype, device, supported):
        usable = [other for other in supported if other in cards[device.index]]
        return None if dtype in (*cards[device.index], single) else [*usable, single][0]

    def cast(supported, *indices):
        config = SimpleNamespace(supported_inference_dtypes=supported)
        model = SimpleNamespace(manual_cast_dtype=brain, model_config=config)
        assert common_cast(model, ["cpu"], GPU) is single  # by ComfyUI's own rule
        return common_cast(model, [f"cuda:{index}" for index in indices], GPU, fallback)

    assert cast([brain, half], 0, 3) is None
    assert cast([brain, half], 0, 1) is half
    assert cast([brain], 0, 1) is cast([brain, half], 1, 2) is cast([brain, half], 1, 3) is single


@pytest.mark.windows
def test_messages_carry_any_tensor_and_only_its_own_bytes():
    big = torch.arange(1_000_000.0).view(1000, 1000)
    message = {
        "views": [big[:2, :2], big[5, 5], big[:0], big[:3, :1], big[0, :1].expand(3)],
        "single": [big[:1, 0], big[2, 2].expand(1)],
        "dtypes": (big[1, :4].bfloat16(), big[0, :4].to(torch.float8_e4m3fn), big[0, :3] > 1),
    }
    stream = io.BytesIO()
    messages.write(stream, messages.encode(message))
    assert stream.tell() < 2000
    stream.seek(0)
    decoded = messages.decode(messages.read(stream))
    for got, sent in zip(nested.tensors(decoded), nested.tensors(message), strict=True):
        assert got.dtype == sent.dtype
        assert torch.equal(got.float(), sent.float())
    with pytest.raises(EOFError):
        messages.read(io.BytesIO(stream.getvalue()[:-1]))


def test_a_transformers_rank_gets_its_own_tokens_of_each_residual_once():
    job = Job("model", Source("", ""), "none", {}, Plan(ulysses=3), ("cpu",) * 3)
    residual, last = torch.randn(2, 2, 7, 4)
    inputs = {"x": torch.zeros(1), "control": {"output": [residual, residual, None, last]}}
    call = Call(job, inputs, StepInfo(0, 0, 0, None), last_block=3)
    requests = [encoded["residuals"] for _, encoded in InputEncoder().encode(0, call, 9)]
    for tokens, control in zip([slice(0, 3), slice(3, 6), slice(6, 7)], requests, strict=True):
        frames = messages.encode(control)
        assert list(map(len, frames[1:])) == [residual[:, tokens].nbytes, last.nbytes]
        arrived = messages.decode(list(map(bytearray, frames)))
        first, second, _, whole = nested.map_distinct(torch.clone, arrived)["output"]
        assert first[0] is second[0] and first[0].equal(residual[:, tokens]) and whole.equal(last)


def test_cublas_workspaces_go_with_the_last_engine(monkeypatch):
    worker = Worker(bool, lambda: None)
    worker._device, worker._engines = GPU, {"first": mock.Mock(), "second": mock.Mock()}
    monkeypatch.setattr(worker, "memory", lambda _: {})
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", clear := mock.Mock(), False)
    worker.trim("first")
    assert not clear.called  # the other model's graphs hold the address of one
    worker.trim("second")
    assert clear.called


class RecordingHost:
    def __init__(self):
        self.bars, self.freed = [], []

    def describe(self):
        random_models.import_comfy()
        return describe_host()

    def check_cancel(self):
        pass

    def is_cancelled(self):
        return False

    def progress(self, total):
        self.bars.append(bar := [0, total])
        return lambda: bar.__setitem__(0, bar[0] + 1)

    def free_memory(self, devices, nbytes):
        self.freed.append(nbytes)

    def reclaimable_bytes(self, device):
        return 0

    def reserved_bytes(self, device):
        return 0


def test_session_falls_back_makes_room_and_sends_only_what_changed(small_sd15, monkeypatch, caplog):
    broken = transport.Transport("broken", "gloo-that-is-not-there")
    monkeypatch.setattr(worker_group, "transports_for", lambda _: [broken, transport.GLOO])
    source = Source("checkpoints", str(small_sd15))
    job = Job("model", source, "none", {}, Plan(patch=2, patch_mode="sync"), ("cpu", "cpu"))
    host = RecordingHost()
    session = Session(host)
    try:
        session.prepare(job, MemoryNeed(preferred_bytes=1000))
        assert "as broken has failed" in caplog.text
        assert host.bars == [[2, 2], [2, 2], [4, 4]]
        weights = session.held_bytes("model", "cpu") // 2
        session.prepare(replace(job, plan=Plan(patch=2)), MemoryNeed(preferred_bytes=500))
        assert host.freed[2:] == [weights + 1000, 500]  # after room for the two starts

        session.prepare(job, MemoryNeed())
        sent, write = [], messages.write
        monkeypatch.setattr(
            messages, "write", lambda pipe, frames: (sent.append(frames), write(pipe, frames))
        )
        x, context = torch.randn(2, 4, 16, 2), torch.randn(2, 77, 768)
        outputs = []
        for step in range(3):
            if step == 2:
                context += 1  # in place, so that only its values tell
            inputs = {"x": x, "timesteps": torch.ones(2), "context": context}
            outputs += session.call(
                {0: Call(job, inputs, StepInfo(0, step, -step, "both"))}
            ).values()
        with_context = [sum(map(len, frames)) > context.nbytes for frames in sent]
        assert with_context == [True, True, False, False, True, True]  # one message a rank and call
        assert torch.equal(outputs[0], outputs[1])
        assert not torch.equal(outputs[1], outputs[2])

        # A band gets only its own rows of a ControlNet's residuals.
        sent.clear()
        residual = torch.randn(2, 320, 16, 2)
        inputs |= {"control": {"output": [residual]}}
        session.call(
            {0: Call(job, inputs, StepInfo(0, 3, -3, "both"), bands=partial(Bands, 16, 2, 3, 2))}
        )
        assert [[len(frame) for frame in frames[1:]] for frames in sent] == [
            [residual.nbytes // 2]
        ] * 2

        # Workers follow the host's choice of dtype, whatever their own device would take.
        narrow = replace(job, source=replace(source, dtype=torch.bfloat16, settled=True))
        inputs = {"x": x.bfloat16(), "timesteps": torch.ones(2), "context": context.bfloat16()}
        assert (
            session.call({0: Call(narrow, inputs, StepInfo(1, 0, 0, None))})[0].dtype
            == torch.bfloat16
        )
    finally:
        session.close()


@pytest.mark.full
def test_auto_leaves_out_a_card_whose_worker_fails(tmp_path, caplog):
    """No machine has a hundred cards, so that worker cannot start."""
    session = Session(host := RecordingHost())
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(profiler, "name_of", str)
            patch.setattr(measurements, "name_of", str)
            found = profiler.HardwareProfiler(host, session, tmp_path / "measured.json").of_usable(
                ["cpu", "cuda:99"], torch.float32
            )
    finally:
        session.close()
    assert found.names == ("cpu",)
    assert "Auto leaves out cuda:99" in caplog.text


@pytest.mark.full
def test_running_out_of_memory_costs_only_runs_as_large_their_graphs(small_sd15):
    session, source = Session(RecordingHost()), Source("checkpoints", str(small_sd15))
    job = Job("model", source, "none", {}, Plan(), ("cpu",))

    def eager_because(wanted, fails=None):
        session.prepare(job, MemoryNeed(preferred_bytes=wanted))
        inputs = {"x": torch.zeros(1, 4, 8, 2), "timesteps": torch.ones(1)}
        inputs["context"] = torch.zeros(1, 77, 768)
        if fails:
            with mock.patch.object(Pool, "collect", side_effect=fails):
                session.call({0: Call(job, inputs, StepInfo(0, 0, 0, None))})
        session.call({0: Call(job, inputs, StepInfo(0, 0, 0, None))})
        session.finish()
        return session.reports[0]["eager_because"]

    try:
        with pytest.raises(torch.cuda.OutOfMemoryError):
            eager_because(1000, fails=torch.cuda.OutOfMemoryError())
        assert ["short of memory" in eager_because(n) for n in (1000, 999, 2000)] == [
            True,
            False,
            True,
        ]
        with pytest.raises(CaptureError):
            eager_because(1, fails=CaptureError())
        session.close()
        assert eager_because(1) == "a capture failed in an earlier run"
    finally:
        session.close()
