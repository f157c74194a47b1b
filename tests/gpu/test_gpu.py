"""Workflows on a GPU equal stock, and replay as CUDA graphs: `python scripts/test.py --gpu`."""

import pytest
import torch

from support import features
from support.audio_video import AV_WORKFLOWS
from support.conditioning import WORKFLOWS
from support.controlnet_workflows import UNION, Use, guided, with_reference
from support.decoding import decoded
from support.feature_caches import FLUX, METHODS
from support.gpu import WORKFLOW, on_gpus, replays
from support.quantised import check_convrot_minimax
from support.tolerance import TOLERANCE, relative_error
from support.workflows import (
    CFG,
    LARGE,
    SHAPES,
    STOCK,
    Workflow,
    auto,
    batch,
    devices,
    offload,
    patch,
    sequence,
    tp,
    workflow_of,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", ["wan", "ltx-0.9.5"])
def test_a_decode_in_bands_equals_stock(fast, kind):
    shape = {"wan": (1, 16, 3, 5, 3), "ltx-0.9.5": (1, 128, 3, 5, 3)}[kind]
    cards = ",".join(str(rank % torch.cuda.device_count()) for rank in range(2))
    stock = decoded(fast, kind, shape, "VAEDecode")
    for _ in range(2):  # Between decodes, the workers' weights wait in RAM.
        ours = decoded(fast, kind, shape, "DistriVAEDecode", degree=2, devices=cards)
        assert relative_error(ours, stock) < TOLERANCE
    assert "on one device" not in fast.log()


@pytest.mark.parametrize(
    ("count", "split"),
    [
        (1, []),
        (2, [CFG]),
        (2, [patch(2)]),
        (3, [patch(3)]),
        (4, [CFG, patch(2)]),
        (2, [tp(2)]),
        (4, [tp(2), patch(2)]),
    ],
)
def test_replayed_splits_equal_stock(fast, count, split):
    for lora in (None, 0.8):  # new weights must not meet old graphs
        assert fast.error(WORKFLOW.but(lora=lora), on_gpus(count), *split) < TOLERANCE
        assert replays(fast) <= {5, 6}


@pytest.mark.parametrize(("count", "split"), [(2, [batch(2)]), (4, [batch(2), patch(2)])])
def test_each_rank_replays_its_own_pictures(fast, count, split):
    workflow = WORKFLOW.but(shape=(3, *WORKFLOW.shape[1:]))
    assert fast.error(workflow, on_gpus(count), *split) < TOLERANCE
    assert replays(fast) <= {5, 6}
    assert {report["most_samples"] for report in fast.last_reports()} == {4, 2}


@pytest.mark.parametrize("mode", ["sync", "displaced", "distrifusion"])
def test_replay_equals_eager_on_two_ranks(fast, eager, mode):
    split = (on_gpus(2), patch(2, mode, warmup=1))
    for seed in range(3):
        workflow = WORKFLOW.but(sampler=(("steps", 6), ("seed", seed)))
        assert (
            relative_error(fast.sample(workflow, *split), eager.sample(workflow, *split))
            < TOLERANCE
        )
    assert replays(fast) == {6}
    assert "DISTRI_EAGER" in eager.state()["reports"][0]["eager_because"]


@pytest.mark.parametrize("family", [name for name in SHAPES if name not in LARGE])
def test_tensor_parallel_replays_and_equals_stock(fast, unpaged, family):
    workflow = Workflow(family, shape=SHAPES[family], lora=0.8, sampler=(("steps", 4),))
    ours = fast.sample(workflow, on_gpus(2), tp(2))
    assert relative_error(ours, unpaged.stock(workflow)) < TOLERANCE
    assert min(replays(fast)) > 2


@pytest.mark.parametrize(
    "name", [name for name in WORKFLOWS if WORKFLOWS[name].family not in LARGE]
)
@pytest.mark.parametrize(
    "split", [sequence(3), sequence(ring=3), patch(3)], ids=["ulysses", "ring", "patch"]
)
def test_split_tokens_replay_and_equal_stock(fast, split, name):
    assert fast.error(WORKFLOWS[name].but(sampler=(("steps", 4),)), on_gpus(3), split) < TOLERANCE
    assert min(replays(fast)) > 2


def six_steps(name):
    """MiniMax H3's first step is a kind of call of its own, as its two timesteps are then equal."""
    return AV_WORKFLOWS[name].but(sampler=(("steps", 6), ("cfg", 1.0)))


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("minimax, references", sequence(2)),
        ("ltx 2.3, guide", sequence(2)),
        ("ltx 2.3, image", tp(2)),
        ("minimax", tp(2)),
        ("ltxv, guide", sequence(ring=2)),
    ],
    ids=["minimax-ulysses", "ltx23-ulysses", "ltx23-tp", "minimax-tp", "ltxv-ring"],
)
def test_audio_and_video_replay_their_blocks_and_equal_stock(fast, split, name):
    assert fast.error(six_steps(name), on_gpus(2), split) < TOLERANCE
    assert min(replays(fast)) >= 3


@pytest.mark.parametrize("name", ["minimax, keyframes", "ltx 2.3, guide"])
def test_audio_and_video_in_half_precision(fast, half, name):
    workflow = six_steps(name)
    ours, exact = half.sample(workflow, on_gpus(2), sequence(2)), fast.stock(workflow)
    assert min(replays(half)) >= 3
    assert relative_error(ours, exact) < 2 * relative_error(half.stock(workflow), exact)


@pytest.mark.parametrize(
    ("count", "split"),
    [(1, [auto()]), (2, [tp(2)]), (2, [sequence(2), offload(0)])],
    ids=["auto", "tp", "ulysses, streamed"],
)
def test_minimax_in_int8_convrot_with_a_lora(half, count, split):
    """This takes the GPU's int8 kernels, in bf16. Under Auto the refiner loads its own weights."""
    check_convrot_minimax(half, on_gpus(count), *split, lora=0.8, bound=1.5)


@pytest.mark.parametrize("method", METHODS)
def test_replayed_caches_equal_eager_ones(fast, eager, method):
    split = (METHODS[method], on_gpus(4), CFG, sequence(2))
    for _ in range(2):
        assert relative_error(fast.sample(FLUX, *split), eager.sample(FLUX, *split)) < TOLERANCE
    assert all(report["skipped"] and report["replayed"] for report in fast.state()["reports"])


@pytest.mark.parametrize("percent", [0, 50])
@pytest.mark.parametrize("workflow", [workflow_of("flux-deep"), WORKFLOW], ids=["flux", "sdxl"])
def test_streaming_on_a_copy_stream_equals_stock(fast, workflow, percent):
    for lora, split in [(None, []), (0.8, [CFG]), (0.8, [tp(2)])]:
        assert fast.error(workflow.but(lora=lora), offload(percent), on_gpus(2), *split) < TOLERANCE
        for report in fast.state()["reports"]:
            assert report["streamed_bytes"] and report["eager_because"] == "weights are streamed"
    assert "pins no more memory" not in fast.log()


@pytest.mark.parametrize(
    ("workflow", "split"),
    [(WORKFLOW, patch(3)), (WORKFLOW, tp(3)), (FLUX, sequence(3)), (FLUX, sequence(ring=3))],
    ids=["patch", "tp", "ulysses", "ring"],
)
def test_without_nccl_the_stretches_replay(without_nccl, workflow, split):
    assert without_nccl.error(workflow, on_gpus(3), split) < TOLERANCE
    assert min(replays(without_nccl)) > 3


def test_stale_transfers_without_nccl(without_nccl, eager):
    split = (on_gpus(2), patch(2, "distrifusion", warmup=1))
    for _ in range(3):
        ours = without_nccl.sample(WORKFLOW, *split)
        assert relative_error(ours, eager.sample(WORKFLOW, *split)) < TOLERANCE
    assert replays(without_nccl) == {6}


@pytest.mark.parametrize("split", [patch(2), tp(2), CFG], ids=["patch", "tp", "cfg"])
@pytest.mark.parametrize(
    "name", ["controlnets in turn", "control-lora", "gligen", "hook lora", "freeu 2 and pag"]
)
def test_features_on_a_stock_model(fast, unpaged, name, split):
    for server in (fast, unpaged):
        features.provide_files(server)
    ours = fast.sample(features.UNET[name], STOCK, on_gpus(2), split)
    assert relative_error(ours, unpaged.stock(features.UNET[name])) < TOLERANCE
    reasons = {report.get("eager_because") for report in fast.state()["reports"]}
    assert reasons <= {None, "a node's function is part of the call"}


@pytest.mark.parametrize(
    "split",
    [sequence(2, micro_batches=2), sequence(ring=2, micro_batches=3), tp(2, micro_batches=2)],
    ids=str,
)
def test_micro_batches_replay_and_stream(fast, split):
    workflow = workflow_of("flux-small", shape=(1, 16, 13, 9), sampler=(("steps", 6),))
    assert fast.error(workflow, on_gpus(2), split) < TOLERANCE
    assert min(replays(fast)) > 3
    assert fast.error(workflow, on_gpus(2), split, offload(0)) < TOLERANCE


@pytest.mark.parametrize("split", [sequence(2), sequence(ring=2), tp(2)], ids=str)
def test_fluxs_controlnets_replay_within_its_graph(fast, split):
    plain = workflow_of("flux-small", shape=(1, 16, 14, 10), sampler=(("steps", 6), ("cfg", 1.0)))
    workflow = guided(fast, with_reference(plain), Use("xlabs"), UNION)
    assert fast.error(workflow, on_gpus(2), split) < TOLERANCE
    assert min(replays(fast)) > 3
    assert all(report["controlnet_bytes"] for report in fast.state()["reports"])


@pytest.mark.parametrize("kind", ["unet", "union, depth"])
def test_a_controlnet_replays_within_the_unets_graph(fast, kind):
    workflow = features.controlled(WORKFLOW, (kind, 0, 1), steps=6)
    assert fast.error(workflow, on_gpus(2), patch(2)) < TOLERANCE
    assert min(replays(fast)) > 3
    assert all(report["controlnet_bytes"] for report in fast.state()["reports"])


@pytest.mark.parametrize(
    ("workflow", "split"), [(WORKFLOW, patch(2)), (FLUX, sequence(2))], ids=["sdxl", "flux"]
)
def test_compiled_blocks_replay_within_the_graph(fast, workflow, split):
    compiled = workflow.but(model=features.with_node("TorchCompileModel", backend="inductor"))
    assert (
        relative_error(fast.sample(compiled, on_gpus(2), split), fast.stock(workflow)) < TOLERANCE
    )
    assert min(replays(fast)) > 2
    assert all(report["compiled"] for report in fast.state()["reports"])


def test_the_eight_bit_transport_replays(fast, eager):
    name, inputs = sequence(2, ring=2)
    split = (on_gpus(4), (name, inputs | {"eight_bit": True}))
    assert relative_error(fast.sample(FLUX, *split), eager.sample(FLUX, *split)) < TOLERANCE
    assert min(replays(fast)) > 2


def test_cpu_workers_of_a_host_in_half_precision(fast, half):
    exact = fast.stock(WORKFLOW)
    ours = half.sample(WORKFLOW, devices("cpu"))
    assert "compute in torch.float32" in half.log()
    assert relative_error(ours, exact) < 2 * relative_error(half.stock(WORKFLOW), exact)


def test_half_precision_strays_no_further_than_stock(fast, half):
    exact = fast.stock(WORKFLOW)
    ours = half.sample(WORKFLOW, on_gpus(2), patch(2))
    assert min(replays(half)) > 3
    assert relative_error(ours, exact) < 2 * relative_error(half.stock(WORKFLOW), exact)
    for mode in ("displaced", "distrifusion"):
        thin = WORKFLOW.but(shape=(1, 4, 8, 1))
        assert half.sample(thin, on_gpus(2), patch(2, mode, warmup=0)).isfinite().all()


def test_host_gets_its_memory_back(fast):
    fast.sample(WORKFLOW, on_gpus(2), patch(2, "displaced", warmup=1))
    held = fast.state()["workers_hold"]
    fast.probe("AskOursForRoom", nbytes=1e6)
    trimmed = fast.state()["workers_hold"]
    fast.probe("AskOursForRoom", nbytes=100e6)
    evicted = fast.state()["workers_hold"]
    assert held[0] > trimmed[0] > 400e6
    assert 100e6 <= trimmed[0] - evicted[0] < 200e6 and evicted[1] == trimmed[1]
    assert fast.error(WORKFLOW, on_gpus(2), patch(2)) < TOLERANCE
    fast.probe("AskForRoom", nbytes=1e30)
    assert max(fast.state()["workers_hold"]) < 100e6
    assert fast.error(WORKFLOW, on_gpus(2), patch(2)) < TOLERANCE
