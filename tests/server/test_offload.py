"""Offload through a real ComfyUI. On the CPU a worker's "device" is its own memory."""

import sys
from pathlib import Path

import psutil
import pytest
import torch

import random_models
from comfy_server import PromptFailed
from parallel_core.comm.shm_buffer import buffer_bytes
from support.processes import eventually
from support.quantised import quantised
from support.server import Server
from support.tolerance import TOLERANCE
from support.workflows import (
    CFG,
    LARGE,
    SHAPES,
    Workflow,
    offload,
    patch,
    sequence,
    tp,
    workflow_of,
)

full = pytest.mark.full
FLUX = workflow_of("flux-deep", sampler=(("steps", 2),))
SHORT_PROMPTS = {"positive_tokens": 5, "negative_tokens": 5}  # Long ones are most of Flux's work.


def with_noise(graph, latent):
    """So that ComfyUI does not mend its number of channels."""
    return graph.add("KeepFirstFrame", latent=latent)


def whole(family):
    return sum(weight.numel() * 4 for weight in random_models.build(family).parameters())


def reports(server):
    return server.state()["reports"]


@pytest.mark.parametrize(
    "workflow",
    [FLUX.but(**SHORT_PROMPTS), pytest.param(Workflow(), marks=full)],
    ids=["flux", "unet"],
)
def test_any_share_equals_stock_with_and_without_a_lora(server, workflow):
    held = {}
    for percent, lora in [(50, None), (0, None), (50, 0.8), (100, 0.8), (0, 0.8), (0, None)]:
        assert server.error(workflow.but(lora=lora), offload(percent)) < TOLERANCE
        (report,) = reports(server)
        held[percent] = report["memory"]["held"] / whole(workflow.family)
        share = report.get("streamed_bytes", 0) / report["exact"] / whole(workflow.family)
        assert share == pytest.approx(0.9 * (1 - percent / 100), abs=0.15)
    assert held[0] < 0.3 < held[50] < 0.75 < held[100]


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(
            family, marks=[] if family in ("wan-humo-small", "pixart-sigma-small") else full
        )
        for family in [*SHAPES, "wan-humo-small"]
    ],
)
@pytest.mark.quick_cases("wan-humo-small")
def test_every_family_streams(server, family):
    shape = SHAPES.get(family, SHAPES["wan-small"])
    workflow = Workflow(
        family, shape=shape, lora=0.8, sampler=(("steps", 1),) if family in LARGE else ()
    )
    assert server.error(workflow, offload(0)) < TOLERANCE
    assert reports(server)[0]["streamed_bytes"] > 0


@pytest.mark.parametrize(
    ("workflow", "split"),
    [
        (workflow_of("flux-small"), [tp(2), sequence(2)]),
        pytest.param(Workflow(), [patch(2), CFG], marks=full),
        pytest.param(Workflow(), [tp(3)], marks=full),
        pytest.param(workflow_of("wan-small"), [sequence(ring=3)], marks=full),
        pytest.param(workflow_of("sd35-small"), [patch(3)], marks=full),
    ],
)
def test_every_split_streams(server, workflow, split):
    assert server.error(workflow.but(lora=0.8), offload(0), *split) < TOLERANCE
    assert all(report["streamed_bytes"] > 0 for report in reports(server))


def check_streamed_as_stored(server, kind):
    for lora in (None, 0.8):
        workflow = quantised(server, kind).but(lora=lora, **SHORT_PROMPTS)
        assert server.error(workflow, offload(0)) < TOLERANCE
        # Against the same split, as int8 kernels magnify its other order of summing.
        assert torch.equal(server.sample(workflow, CFG), server.sample(workflow, offload(0), CFG))
        report = reports(server)[1]
        assert 0.15 < report["streamed_bytes"] / report["exact"] / whole(workflow.family) < 0.4


@pytest.mark.parametrize(
    "kind", ["scaled fp8", *(pytest.param(k, marks=full) for k in ("scaled e5m2", "mixed fp8"))]
)
@pytest.mark.older
def test_fp8_weights_stream_as_they_are_stored(server, kind):
    check_streamed_as_stored(server, kind)


@full
def test_int8_weights_stream_as_they_are_stored(tmp_path):
    """int8 kernels magnify an attention kernel's rounding, so stock takes that of CPU workers."""
    with Server(tmp_path, ["--cpu", "--use-pytorch-cross-attention"]) as server:
        check_streamed_as_stored(server, "convrot")


def test_it_starts_by_itself_and_keeps_as_much_as_fits(server, limit):
    held = []
    for share in (0.8, 0.5, 2):
        limit(share * whole("flux-deep"))
        assert server.error(FLUX.but(shape=(1, 16, 4, 2)), sequence(2)) < TOLERANCE
        held.append(reports(server)[1]["memory"]["held"] / whole("flux-deep"))
    assert 0.7 < held[0] < 0.8 and 0.4 < held[1] < 0.5 and held[2] == 1
    assert "streamed_bytes" not in reports(server)[1]
    assert "the model does not fit, so up to" in server.log()


@pytest.mark.parametrize(
    ("share", "split", "message"),
    [
        (0.05, [], r"of its 57 blocks streamed, this model still needs .* Use an fp8"),
        pytest.param(
            0.5, [offload(100)], "With 0 of its 57 blocks .* Lower resident_percent", marks=full
        ),
    ],
)
def test_what_cannot_fit_is_comfyuis_out_of_memory_error(server, limit, share, split, message):
    server.sample(FLUX)
    pids, seen = server.state()["pids"], server.log().count("Got an OOM")
    limit(share * whole("flux-deep"))
    with pytest.raises(PromptFailed, match=message):
        server.sample(FLUX, *split)
    assert server.log().count("Got an OOM") == seen + 1
    limit(0.5 * whole("flux-deep"))
    assert server.error(FLUX) < TOLERANCE
    assert server.state()["pids"] == pids


def test_a_limit_that_is_no_number(server):
    server.set_variable("DISTRI_MEMORY_GB", "12GB")
    with pytest.raises(PromptFailed, match=r"DISTRI_MEMORY_GB is '12GB'. Use a number"):
        server.sample(FLUX)


def stores(server):
    descriptors = Path(f"/proc/{server.process.pid}/fd").iterdir()
    return [path for path in descriptors if "memfd:distri" in str(path.resolve())]


def shared_bytes(pids):
    """All the shared memory of these ranks but the transport's buffers, whose size is fixed."""
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    total = sum(int(text.partition("Pss_Shmem:")[2].split()[0]) * 1024 for text in texts)
    maps = (found for pid in pids for found in psutil.Process(pid).memory_maps(grouped=False))
    ours = (found for found in maps if "memfd:distri" in found.path)
    return total - sum(found.pss for found in ours if found.size == buffer_bytes(len(pids)))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@full
def test_four_ranks_share_one_copy_which_goes_with_the_model(server):
    server.sample(workflow_of("flux-small"), sequence(4))
    pids = server.state()["pids"]
    server.stock(workflow := FLUX.but(lora=0.8))  # first, or ComfyUI lets our model go
    assert server.error(workflow, sequence(4), offload(0)) < TOLERANCE
    assert 0.85 < shared_bytes(pids) / whole("flux-deep") < 1.02
    assert max(server.state()["workers_hold"]) < 0.15 * whole("flux-deep")

    server.request("/free", {"unload_models": True, "free_memory": True})
    eventually(lambda: shared_bytes(pids) < 1e6)
    assert not stores(server)


@full
def test_unloading_frees_the_device_and_the_next_run_is_right(server):
    def unloading_between(graph, inputs):
        latent = graph.add("UnloadAll", latent=graph.add("KSampler", **inputs))
        return graph.add("KSampler", **inputs | {"latent_image": latent, "denoise": 0.5})

    workflow = FLUX.but(lora=0.8, custom=unloading_between)
    assert server.error(workflow, offload(50), CFG) < TOLERANCE


@full
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_streamed_weights_go_with_a_worker_that_fails(server):
    workflow = workflow_of("flux-small")
    server.sample(workflow, offload(0))
    assert len(stores(server)) == 1
    with pytest.raises(PromptFailed, match="Distri worker 0"):
        server.sample(workflow.but(shape=(1, 15, 4, 4), latent=with_noise), offload(0))
    assert not stores(server)
