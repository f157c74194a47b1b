"""The real GPU path: `python scripts/test.py --gpu`. With one card, NCCL ranks share it."""

import os
from unittest import mock

import pytest
import torch

from comfy_server import PromptFailed
from parallel_core import Plan, parallelize
from parallel_core.cli.main import main
from parallel_core.comm.backends import NCCL_WITH_GLOO
from parallel_core.comm.transport import SHM_BACKEND
from parallel_core.engine.sdpa_autotune import FastestAttention
from parallel_core.layers.sequence.partial_attention import attend_to_part, merge
from support import features, pipelines
from support.attention import random_mask, sdpa
from support.audio_video import AV_WORKFLOWS
from support.conditioning import WORKFLOWS
from support.decoding import decoded
from support.feature_caches import FLUX, METHODS
from support.long_messages import check_long_messages
from support.proofs import POOLING, unproved_wan
from support.quantised import check_convrot_minimax, quantised
from support.server import Server
from support.tiny_models import TINY
from support.tolerance import TOLERANCE, relative_error
from support.workflows import (
    CFG,
    LARGE,
    SHAPES,
    STOCK,
    Workflow,
    auto,
    devices,
    offload,
    patch,
    sequence,
    tp,
    workflow_of,
)

pytestmark = pytest.mark.gpu

# Without --force-fp32, LoRAs are merged in fp16.
FP32 = ("--fp32-unet", "--force-fp32", "--fp32-vae")
WORKFLOW = Workflow("sdxl-small", shape=(1, 4, 35, 24), sampler=(("steps", 6),))


def on_gpus(count):
    return devices(",".join(str(rank % torch.cuda.device_count()) for rank in range(count)))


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


@pytest.mark.parametrize("kind", ["wan", "ltx-0.9.5"])
def test_a_decode_in_bands_equals_stock(fast, kind):
    shape = {"wan": (1, 16, 3, 5, 3), "ltx-0.9.5": (1, 128, 3, 5, 3)}[kind]
    cards = ",".join(str(rank % torch.cuda.device_count()) for rank in range(2))
    stock = decoded(fast, kind, shape, "VAEDecode")
    for _ in range(2):  # Between decodes, the workers' weights wait in RAM.
        ours = decoded(fast, kind, shape, "DistriVAEDecode", degree=2, devices=cards)
        assert relative_error(ours, stock) < TOLERANCE
    assert "on one device" not in fast.log()


def replays(server):
    reports = server.state()["reports"]
    assert [report["eager_because"] for report in reports] == [None] * len(reports)
    return {report["replayed"] for report in reports}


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
        ("flux", {"ulysses": 2}),
        ("flux", {"cfg": 2, "cache": "taylorseer"}),
        ("hunyuan", {"ring": 2}),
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


@pytest.mark.parametrize("transport", ["", "shm"])
def test_the_doctor_verifies_each_split_as_replayed(capsys, monkeypatch, transport):
    monkeypatch.setenv("DISTRI_TRANSPORT", transport)
    assert main(["doctor", "--verify"]) == 0
    printed = capsys.readouterr().out
    assert printed.count(" replayed ") == 12 and "FAILED" not in printed
    assert "shared memory: passed" in printed or not transport


@pytest.fixture(scope="module", params=["--fp16-unet", "--bf16-unet"])
def sixteen_bits(tmp_path_factory, request):
    yield from gpu_server(tmp_path_factory, request.param)


def test_a_proof_raises_no_false_alarm_and_leaves_the_graphs_working(sixteen_bits):
    server, steps = sixteen_bits, (("steps", 4),)
    server.reset()
    wan, flux = workflow_of("wan-small", lora=0.8), workflow_of("flux-small")
    cases = [
        *((wan, split) for split in (sequence(2), sequence(ring=2), CFG)),
        *((WORKFLOW, split) for split in (patch(2), tp(2))),
        (wan, tp(2)),
        (flux.but(weight_dtype="fp8_e4m3fn_fast"), tp(2)),
        *((quantised(server, kind), tp(2)) for kind in ("mixed fp8", "convrot")),
    ]
    for workflow, split in cases:
        server.sample(workflow.but(sampler=steps), on_gpus(2), split)
        run = server.status()["run"]
        print(workflow.file or workflow.family, run["proof"])
        assert run["verified"], run["proof"]
        assert min(replays(server)) > 1


def test_a_proof_catches_a_planted_fault(sixteen_bits):
    sixteen_bits.reset()
    with pytest.raises(PromptFailed, match="Ulysses 2 on WanModel has failed its proof"):
        sixteen_bits.sample(unproved_wan(sixteen_bits, 384, POOLING), on_gpus(2), sequence(2))


def test_a_proof_in_mid_run_leaves_the_graphs_and_stale_state_alone(fast):
    workflow = features.controlled(WORKFLOW, ("unet", 0.3, 0.6), steps=12)
    split = (on_gpus(2), patch(2, "displaced", warmup=0))
    (fast.base / "user" / "distri" / "verdicts.json").unlink(missing_ok=True)
    with_proofs, without = (fast.sample(workflow, *split) for _ in range(2))
    assert fast.log().count("verified by a proof of") == 2
    assert relative_error(with_proofs, without) < TOLERANCE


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


def test_timed_attention_kernel_is_right():
    qkv = torch.randn(3, 2, 10, 1024, 64, device="cuda", dtype=torch.float16)
    stock, attention = torch.nn.functional.scaled_dot_product_attention, FastestAttention()
    assert relative_error(attention(stock, *qkv), stock(*qkv.float())) < 5e-3
    assert len(attention.choices) == 1


@pytest.mark.parametrize("split", [sequence(2), tp(2)], ids=["ulysses", "tp"])
def test_an_inferred_policy_is_proved_and_replayed(fast, split):
    sampler = (("cfg", 1.0), ("steps", 4))
    workflow = workflow_of("wan-humo-small", shape=(1, 16, 3, 10, 6), sampler=sampler)
    assert fast.error(workflow, STOCK, split, on_gpus(2)) < TOLERANCE
    assert "The inferred one splits the tokens in blocks" in fast.log()
    assert fast.status()["run"]["verified"] is True
    assert min(replays(fast)) > 0
