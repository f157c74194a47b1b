"""Kernels, transports, the library and the doctor on a GPU, without a server."""

import os
import random
from unittest import mock

import pytest
import torch

from parallel_core import Plan, parallelize
from parallel_core.cli.main import main
from parallel_core.comm import shm_links
from parallel_core.comm.backends import NCCL_WITH_GLOO
from parallel_core.comm.downloads import differs, download, upload
from parallel_core.comm.mesh import build_mesh
from parallel_core.comm.transport import SHM_BACKEND
from parallel_core.engine.sdpa_autotune import FastestAttention
from parallel_core.layers.sequence.partial_attention import attend_to_part, merge
from support import pipelines
from support.attention import random_mask, sdpa
from support.long_messages import check_long_messages, open_transfers
from support.tiny_models import TINY
from support.tolerance import TOLERANCE, relative_error

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", [None, "keys", "pairs", "additive"])
@pytest.mark.parametrize("size", [128, 72, 20])  # the last one takes plain maths
def test_ring_kernels(dtype, kind, size):
    query, key, value = torch.randn(3, 2, 203, 3, size, device="cuda").to(dtype)
    mask = random_mask(kind, 2, 3, 203)
    mask, total = None if mask is None else mask.cuda(), None
    for part in (slice(0, 2), slice(2, 5), slice(5, 203)):  # the second is shut to some queries
        cut = None if mask is None else mask[..., part]
        total = merge(total, attend_to_part(query, key[:, part], value[:, part], cut, None))
    exact = sdpa(query.float(), key.float(), value.float(), mask)
    assert relative_error(total.output, exact) < max(2 * torch.finfo(dtype).eps, 1e-5)


def check_library_on_a_gpu(fields, backend):
    assert torch.distributed.get_backend() == backend
    whole, call = TINY["diffusers flux"]()
    expected = call(whole)
    part = parallelize(whole.cuda(), Plan(**fields))  # it moves the inputs
    assert relative_error(call(part).cpu(), expected) < TOLERANCE


@pytest.mark.parametrize("fields", [{"ring": 3}, {"ulysses": 3}], ids=str)
@pytest.mark.parametrize("backend", [SHM_BACKEND, "gloo"])
def test_the_library_hands_cuda_tensors_to_a_backend_without_nccl(ranks, fields, backend):
    ranks(3, check_library_on_a_gpu, fields, backend, backend=backend)


def check_library_replays(name, fields):
    """Replayed pictures equal eager ones, before and after a LoRA is loaded."""
    device = f"cuda:{torch.distributed.get_rank() % torch.cuda.device_count()}"
    torch.cuda.set_device(device)
    pipe = pipelines.build(name)
    model = parallelize(pipelines.denoiser(pipe), Plan(**fields))
    pipe.to(device)
    texts = pipelines._embedded

    def picture():
        def on_device(*args):
            return {key: value.to(device) for key, value in texts(*args).items()}

        with mock.patch.object(pipelines, "_embedded", on_device):
            return pipelines.call(pipe, steps=6).cpu()

    for has_lora in (False, True):
        if has_lora:
            pipe.load_lora_weights(pipelines.lora(pipe, 1))
        with mock.patch.dict(os.environ, DISTRI_EAGER="1"):
            expected = picture()
        with mock.patch.object(
            torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
        ) as replay:
            pictures = [picture() for _ in range(2)]
        assert model.forward._engine.last_call()["eager_because"] is None
        assert replay.call_count >= 6
        replay.reset_mock()  # Its calls hold the graphs, and NCCL cannot shut down while they live.
        assert all(relative_error(found, expected) < TOLERANCE for found in pictures)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("sdxl", {"patch": 2, "warmup_steps": 1}),
        ("sdxl", {"cfg": 2}),
        ("sdxl", {"batch": 2}),
        ("flux", {"ulysses": 2}),
        ("flux", {"cfg": 2, "cache": "taylorseer"}),
        ("hunyuan", {"ring": 2}),
        *(("flux", {split: 2, "micro_batches": 2}) for split in ("ring", "ulysses", "tp")),
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", [SHM_BACKEND, "gloo", NCCL_WITH_GLOO])
def test_the_library_replays_and_follows_a_lora(ranks, name, fields, backend):
    has_nccl = torch.distributed.is_nccl_available() and torch.cuda.device_count() > 1
    if backend == NCCL_WITH_GLOO and not has_nccl:
        pytest.skip("a script's NCCL needs a card for each rank")
    ranks(2, check_library_replays, name, fields, backend=backend)


def test_long_messages_go_through_pinned_shared_memory(ranks):
    ranks(3, check_long_messages, "cuda")


def check_waits_in_any_order():
    mesh = build_mesh(Plan(ulysses=3))
    with torch.device("cuda"), mock.patch.object(shm_links, "CHUNK_BYTES", 512):
        opened = open_transfers([mesh.tokens, mesh.background], 7)
        random.Random(mesh.tokens.rank).shuffle(opened)
        assert all(handle.wait().equal(expected) for handle, expected in opened)


def test_open_transfers_between_cards_may_be_waited_for_in_any_order(ranks):
    ranks(3, check_waits_in_any_order)


def test_a_comparison_with_a_download_waits_for_the_gpu_once():
    in_ram = [torch.randn(3, 5).bfloat16(), torch.arange(7), torch.randn(64, 64).mT]
    torch.zeros(1, device="cuda")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="called a synchronizing") as waits:
            tensors = [upload(tensor, torch.device("cuda")) for tensor in in_ram]
            flags = [differs(tensors[0], tensors[0].clone()), differs(tensors[2], tensors[2].mT)]
            read = download([*flags, *tensors])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1 and list(map(bool, read[:2])) == [False, True]
    torch.testing.assert_close(read[2:], in_ram, rtol=0, atol=0)


@pytest.mark.parametrize("transport", ["", "shm"])
def test_the_doctor_verifies_each_split_as_replayed(capsys, monkeypatch, transport):
    monkeypatch.setenv("DISTRI_TRANSPORT", transport)
    assert main(["doctor", "--verify"]) == 0
    printed = capsys.readouterr().out
    assert printed.count(" replayed ") == 12 and "FAILED" not in printed
    assert "shared memory: passed" in printed or not transport


def test_timed_attention_kernel_is_right():
    qkv = torch.randn(3, 2, 10, 1024, 64, device="cuda", dtype=torch.float16)
    stock, attention = torch.nn.functional.scaled_dot_product_attention, FastestAttention()
    assert relative_error(attention(stock, *qkv), stock(*qkv.float())) < 5e-3
    assert len(attention.choices) == 1
