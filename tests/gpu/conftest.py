"""The servers of the tests that need a GPU. Each starts when a file first asks for it."""

import os

import pytest
import torch

from support.server import Server

# Without --force-fp32, LoRAs are merged in fp16.
FP32 = ("--fp32-unet", "--force-fp32", "--fp32-vae")


class GpuServer(Server):
    """Each of its runs must be on the transport that it was started for, and no fallback."""

    def __init__(self, base, flags, transport, **options):
        super().__init__(base, flags, **options)
        self._transport = transport

    def sample(self, workflow, *split):
        latent, status = super().sample(workflow, *split), self.status()
        cards = [part["device"] for part in status["run"]["split"]]
        if len(cards) > 1:
            on_nccl = "NCCL" if len(set(cards)) == len(cards) else "NCCL on a shared card"
            best = on_nccl if torch.distributed.is_nccl_available() else "shared memory"
            assert status["transport"] == (self._transport or best)
        return latent


def gpu_server(tmp_path_factory, *flags, transport=None, **variables):
    # Without TF32, which alone is further from fp32 than the tolerance.
    environment = os.environ | {"NVIDIA_TF32_OVERRIDE": "0"} | variables
    environment["DISTRI_TRANSPORT"] = transport or ""
    base = tmp_path_factory.mktemp("gpu")
    flags = (*flags, "--cache-lru", "12")  # or ComfyUI drops a model at any prompt without it
    with GpuServer(base, flags, transport, environment=environment) as server:
        yield server


@pytest.fixture(scope="module")
def fast(tmp_path_factory):
    yield from gpu_server(tmp_path_factory, *FP32)


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    yield from gpu_server(tmp_path_factory, *FP32, DISTRI_EAGER="1")


@pytest.fixture(scope="module")
def unpaged(tmp_path_factory):
    """This gives stock's result where dynamic VRAM would make it less exact, or fail.

    There stock rounds a small layer with its LoRA to the file's dtype, and leaves the LoRA off
    torch's own layers. In fp32 from a file in fp16, it cannot run a hook LoRA or a Control-LoRA.
    """
    yield from gpu_server(tmp_path_factory, *FP32, "--disable-dynamic-vram")


@pytest.fixture(scope="module")
def half(tmp_path_factory):
    yield from gpu_server(tmp_path_factory)


@pytest.fixture(scope="module", params=["shared memory", "gloo"])
def without_nccl(tmp_path_factory, request):
    yield from gpu_server(tmp_path_factory, *FP32, transport=request.param)


@pytest.fixture(autouse=True)
def reset_servers(request):
    for name in {"fast", "eager", "unpaged", "half", "without_nccl"} & set(request.fixturenames):
        request.getfixturevalue(name).reset()


@pytest.fixture(scope="module", params=["--fp16-unet", "--bf16-unet"])
def sixteen_bits(tmp_path_factory, request):
    yield from gpu_server(tmp_path_factory, request.param)
