"""The host waits for its GPU once in a call, and yet no change of an argument stays behind."""

from functools import partial
from unittest import mock

import pytest
import torch

import random_models
from parallel_core import nested
from parallel_core.comm import downloads
from parallel_core.library.runs import Runs
from parallel_core.runtime import messages
from support.device_reads import DeviceReads
from workload import pack_module

SIGMAS = torch.linspace(9, 0, 10)


class Pipe:
    """Takes calls from the denoiser's arguments through the bytes of a message to a worker's."""

    def __init__(self):
        random_models.import_comfy()
        self._plan = pack_module("parallel_core.plan").Plan()
        self._network = network = random_models.build("flux-small")  # A plan holds it weakly.
        model_plan = pack_module("parallel_core.engine.model_plan").ModelPlan(network, self._plan)
        self._builder = pack_module("nodes.remote_model.call_builder").CallBuilder(model_plan)
        cache = pack_module("parallel_core.runtime.input_cache")
        self._encoder, self._decoder = cache.InputEncoder(), cache.InputDecoder(torch.device("cpu"))
        self.device = DeviceReads()

    def send(self, step, prompt="positive", patches=None, **inputs):
        """Return the number of reads, the shapes of what was sent, and what has arrived."""
        options = {"sigmas": SIGMAS[step : step + 1].clone(), "sample_sigmas": SIGMAS.clone()}
        options |= {"uuids": [prompt], "cond_or_uncond": [0]}
        options |= {"patches": patches} if patches else {}
        inputs = {"x": torch.full((1, 16, 40, 40), step + 0.5), "timestep": SIGMAS[[step]]} | inputs
        self.device.place([inputs, options])
        self.device.reads.clear()
        with self.device:
            job = mock.Mock(plan=self._plan, devices=("cpu",), replacements=None, controlnets=())
            call = self._builder.build(job, inputs | {"transformer_options": options})
            ((_, encoded),) = self._encoder.encode(0, call)
            frames = messages.encode(encoded)
        arrived, _ = self._decoder.decode(messages.decode(list(map(bytearray, frames))), 0)
        assert call.step_info.step == step
        for name, value in inputs.items():
            torch.testing.assert_close(arrived[name], value, rtol=0, atol=0, equal_nan=True)
        sent = [tuple(tensor.shape) for tensor in nested.tensors(encoded["tensors"])]
        return len(self.device.reads), sent, arrived


CHANGING = [(1, 16, 40, 40), (1,)]


def conditioning():
    context = torch.randn(1, 64, 1024).bfloat16()
    context[0, 0, 0] = torch.nan  # It is unequal to itself, and still has not changed.
    return {"context": context, "y": torch.randn(1, 768), "guidance": torch.tensor([3.5])}


@torch.inference_mode()
def test_a_steady_call_reads_from_the_device_once():
    pipe, prompts = Pipe(), {"positive": conditioning(), "negative": conditioning()}
    for step in range(4):
        for prompt, own in prompts.items():
            control = {"input": [*torch.randn(5, 1, 400, 8), None]}
            anew = nested.map_tensors(torch.clone, own)  # ComfyUI joins and casts at each step.
            reads, sent, _ = pipe.send(step, prompt, control=control, **anew)
            assert step == 0 or (reads, sent) == (1, CHANGING)


@torch.inference_mode()
def test_a_change_in_place_is_sent_although_nothing_counts_versions():
    pipe, own = Pipe(), conditioning()
    for step in range(3):
        pipe.send(step, **own)
    own["context"][0, -1, -1] += 1
    assert pipe.send(3, **own)[:2] == (2, [*CHANGING, (1, 64, 1024)])
    own["context"][0, 5, 5] += 1
    own["y"].mul_(2)
    assert pipe.send(4, **own)[:2] == (1, [*CHANGING, (1, 64, 1024), (1, 768)])
    assert pipe.send(5, **own)[:2] == (1, CHANGING)
    own["context"] = own["context"].view(1, 128, 512)
    assert pipe.send(6, **own)[1] == [*CHANGING, (1, 128, 512)]


@torch.inference_mode()
def test_the_tensors_of_model_patches_take_one_more_read_together():
    pipe = Pipe()
    tensors = pipe.device.place([torch.ones(3) for _ in range(6)])
    send = partial(pipe.send, patches={"post_input": [partial(dict, kept=tensors)]})
    send(0)
    assert send(1)[0] == 2
    tensors[4][1] = 7
    (patch,) = send(2)[2]["transformer_options"]["patches"]["post_input"]
    assert [float(tensor.sum()) for tensor in patch()["kept"]] == [3, 3, 3, 3, 9, 3]


@pytest.mark.parametrize(("limit", "reads"), [(1 << 20, 1), (100, 3)])
def test_a_download_keeps_every_dtype_and_shape(monkeypatch, limit, reads):
    monkeypatch.setattr(downloads, "_JOINED_BYTES", limit)
    big = torch.randn(9, 9)
    tensors = [big[0, :3] > 0, big.mT, big[1, 1].double(), big[:0], big[2, :3].half(), big.long()]
    with DeviceReads() as device:
        in_ram = downloads.download(device.place(tensors))
        assert all(tensor.is_cpu for tensor in in_ram)
    assert len(device.reads) == reads
    torch.testing.assert_close(in_ram, tensors, rtol=0, atol=0)


def test_the_library_places_a_call_in_its_run_with_one_read():
    inputs = {"x": torch.ones(2), "timestep": torch.tensor([9.0])} | conditioning()
    with DeviceReads() as device:
        assert Runs().locate(device.place(inputs), ()).time == 9
    assert len(device.reads) == 1
