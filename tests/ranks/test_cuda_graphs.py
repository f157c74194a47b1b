"""The fast path's logic, with recorded operators in place of CUDA graphs."""

import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend

import random_models
from families import FAMILIES
from parallel_core import Plan, nested
from parallel_core.comfyui import setup as comfy_setup
from parallel_core.comm.graph_breaks import GraphBreaks
from parallel_core.comm.mesh import build_mesh
from parallel_core.comm.staging import Staging
from parallel_core.comm.transport import SHM_BACKEND
from parallel_core.engine import sdpa_autotune
from parallel_core.engine.cuda_graphs import MAX_GRAPHS, BrokenCapture, CudaCapture, GraphRunner
from parallel_core.engine.engine import Engine
from parallel_core.engine.mode import ExecutionMode
from parallel_core.engine.model_plan import sharding_for
from parallel_core.engine.sdpa_autotune import FastestAttention
from parallel_core.layers.branch_state import StepInfo
from parallel_core.layers.patch.stale import History, StaleMode
from parallel_core.layers.sequence import ulysses_ring
from parallel_core.nested import CONTROLNETS
from support import unets
from support.recorded_graphs import RecordedGraphs
from support.tiny_models import TINY, TRANSFORMERS
from support.workflows import SHAPES
from workload import busiest_rank, guessing_for

full = pytest.mark.full
# How a graph meets a collective: the backend that joins the ranks, and what breaks the graph there.
# Recorded operators hold gloo's collectives as a CUDA graph holds NCCL's.
TRANSPORTS = {
    "whole": ("gloo", lambda: None),
    "shared memory": (SHM_BACKEND, GraphBreaks),
    "staged gloo": ("gloo", Staging),
}


def run_as(transport, ranks, size, check, *args):
    return ranks(size, check, transport, *args, backend=TRANSPORTS[transport][0])


def engine_for(plan, mesh, capture):
    unet = unets.build("comfy")
    sharding_for(unet, plan, mesh.tp.rank).cut_weights()
    model = SimpleNamespace(network=unet, forward=lambda inputs: unet._forward(**inputs))
    return Engine(model, plan, mesh, torch.device("cpu"), capture)


def sample(engine, run, height):
    """Four steps of two unbatched branches, whose names change with the run as ComfyUI's do."""
    outputs = []
    for step in range(4):
        for branch in (0, 1):
            prompt = unets.prompt(1, height, 3, seed=2 * run + branch).moved(0.1 * step)
            inputs = {"x": prompt.x, "timesteps": torch.tensor([900.0 - step])}
            inputs |= {"context": prompt.context, "transformer_options": {}}
            outputs.append(engine.call(inputs, StepInfo(run, step, -step, (run, branch))).clone())
    return torch.stack(outputs)


@torch.inference_mode()
def check_replay(transport, plan):
    capture = RecordedGraphs()
    fast = engine_for(plan, build_mesh(plan, TRANSPORTS[transport][1]()), capture)
    eager = engine_for(plan, build_mesh(plan), None)
    captures = []
    for run, height in enumerate([13, 13, 18, 13]):
        assert torch.equal(sample(fast, run, height), sample(eager, run, height))
        captures.append(capture.captures)
        report = fast.report()
    assert report["replayed"] == 8
    assert captures[3] == captures[2] > captures[1]
    assert eager.report()["eager_because"] == "the workers are on the CPU"
    assert holds_collectives(capture) == (plan.world_size > 1 and transport == "whole")


def holds_collectives(capture):
    return any(getattr(entry[0], "namespace", "") == "c10d" for entry in capture.tape)


@pytest.mark.parametrize(
    ("transport", "fields"),
    [
        ("shared memory", {"patch": 3, "patch_mode": "distrifusion"}),
        pytest.param("staged gloo", {"patch": 3, "patch_mode": "distrifusion"}, marks=full),
        *(
            pytest.param(transport, fields, marks=full)
            for transport in ("shared memory", "staged gloo")
            for fields in ({"patch": 3, "eight_bit": True}, {"patch": 2, "tp": 2})
        ),
    ],
    ids=str,
)
def test_without_nccl_the_stretches_between_collectives_replay(ranks, transport, fields):
    plan = Plan(**fields, warmup_steps=1)
    run_as(transport, ranks, plan.world_size, check_replay, plan)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tp": 2},
        {"patch": 2, "patch_mode": "distrifusion"},
        pytest.param({"patch": 2, "patch_mode": "sync"}, marks=pytest.mark.full),
        pytest.param({"patch": 3}, marks=pytest.mark.full),
        pytest.param({"patch": 2, "tp": 2}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_replay_equals_eager_and_graphs_outlive_their_run(ranks, fields):
    plan = Plan(**fields, warmup_steps=1)
    run_as("whole", ranks, plan.world_size, check_replay, plan)


@torch.inference_mode()
def check_controlnet_replay(plan):
    unet, outputs = unets.build("comfy"), []
    from parallel_core.comfyui.controlnet import ControlNets
    from parallel_core.comfyui.controlnet_config import UNET, build

    config = FAMILIES["sd15-small"].config | unets.SMALL_COMFY
    config |= {"hint_channels": 3, "dtype": torch.float32, "cast": None, "class": UNET}
    weights = random_models.random_weights(build(config).state_dict(), dtype=torch.float32)
    for capture in (RecordedGraphs(), None):
        controls = ControlNets(unet, torch.device("cpu"), lambda _: {})
        controls.keep({7: config})
        controls.fill(7, weights)
        model = SimpleNamespace(
            network=unet, forward=lambda i, c=controls: c.forward(unet._forward, i)
        )
        engine = Engine(
            model, plan, build_mesh(plan), torch.device("cpu"), capture, controls.networks
        )
        for run, step in itertools.product(range(2), range(4)):
            prompt = unets.prompt(2, 13, 3, seed=run).moved(0.1 * step)
            inputs = {
                "x": prompt.x,
                "timesteps": torch.full((2,), 900.0 - step),
                "context": prompt.context,
            }
            entry = inputs | {
                "number": 7,
                "strength": 0.7,
                "hint": torch.full((1, 3, 104, 24), 0.3 + run),
            }
            inputs |= {"control": None, "transformer_options": {}, CONTROLNETS: [entry]}
            outputs.append(
                engine.call(
                    controls.with_features(inputs), StepInfo(run, step, -step, None)
                ).clone()
            )
        assert engine.report()["replayed"] >= (3 if capture else 0)
        engine.close()
    assert torch.equal(torch.stack(outputs[:8]), torch.stack(outputs[8:]))


@pytest.mark.full
def test_a_controlnet_replays_with_its_unet_and_follows_a_new_hint(ranks):
    ranks(3, check_controlnet_replay, Plan(patch=3, warmup_steps=0), backend="gloo")


@torch.inference_mode()
def check_transformer_replay(transport, plan, steps):
    engines = []
    for capture in (RecordedGraphs(), None):
        mesh = build_mesh(plan, TRANSPORTS[transport][1]() if capture else None)
        network, call = TINY["comfy qwen, everything"]()
        sharding_for(network, plan, mesh.tp.rank).cut_weights()
        model = SimpleNamespace(network=network, forward=lambda i, n=network: n._forward(**i))
        engines.append(Engine(model, plan, mesh, torch.device("cpu"), capture))
    inputs = call(dict)
    inputs["timesteps"] = inputs.pop("timestep")
    for run, step in itertools.product(range(3 if plan.cache != "none" else 2), range(steps)):
        moved = inputs | {"x": inputs["x"] + 0.03 * step**1.5, "context": inputs["context"] + run}
        step_info = StepInfo(run, step, -step, run)
        fast, eager = (e.call(moved | {"transformer_options": {}}, step_info) for e in engines)
        assert torch.equal(fast, eager)
    report = engines[0].report()
    return report["replayed"], report["skipped"] > 0


@pytest.mark.parametrize(
    "fields",
    [
        *({"ulysses": 3}, {"ring": 3}, {"patch": 3}, {"ulysses": 2, "tp": 2}),
        *({split: 3, "micro_batches": 2} for split in ("ring", "tp")),
        pytest.param({"ulysses": 2, "tp": 2, "micro_batches": 2}, marks=full),
    ],
    ids=str,
)
@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.quick_cases("whole-{'ulysses': 3}", "shared memory-{'patch': 3}")
def test_split_tokens_replay_too(ranks, fields, transport):
    plan = Plan(**fields, warmup_steps=0)
    assert set(run_as(transport, ranks, plan.world_size, check_transformer_replay, plan, 4)) == {
        (4, False)
    }


@pytest.mark.parametrize(
    "fields",
    [
        {"cache": "teacache", "ulysses": 2},
        {"cache": "first_block", "patch": 2, "cache_threshold": 0.2},
        {"cache": "taylorseer", "cache_order": 2},
        {"cache": "first_block", "ring": 2, "micro_batches": 2, "cache_threshold": 0.2},
        {"cache": "taylorseer", "cache_per_block": True},
    ],
    ids=str,
)
def test_probes_and_skipped_steps_replay_too(ranks, fields):
    plan = Plan(**fields, warmup_steps=0)
    assert set(run_as("whole", ranks, plan.world_size, check_transformer_replay, plan, 7)) == {
        (7, True)
    }


@torch.inference_mode()
def check_failed_capture():
    def record(function):
        # Neither runs the step, as no capture does.
        if dist.get_rank() == 1:
            raise torch.cuda.OutOfMemoryError("no room for the graph")
        return None, lambda: pytest.fail("replayed alone")

    capture = SimpleNamespace(warm_up=lambda function: (function(), None), record=record)
    plan = Plan(patch=2, warmup_steps=1)
    mesh = build_mesh(plan)
    fast, eager = engine_for(plan, mesh, capture), engine_for(plan, mesh, None)
    assert torch.equal(sample(fast, 0, 13), sample(eager, 0, 13))
    return fast.report()["eager_because"]


def test_all_ranks_fall_back_when_one_capture_fails(ranks):
    reasons = ranks(2, check_failed_capture)
    assert "on another rank" in reasons[0]
    assert "no room for the graph" in reasons[1]


@torch.inference_mode()
def check_error_in_a_capture(fields):
    """It comes from an attention, while the next heads or keys are on their way."""
    capture, plan = RecordedGraphs(), Plan(**fields)
    mesh, (network, call) = build_mesh(plan), TINY["comfy wan"]()
    model = SimpleNamespace(network=network, forward=lambda i: network._forward(**i))
    engine, record, open_works = (
        Engine(model, plan, mesh, torch.device("cpu"), capture),
        capture.record,
        [],
    )

    def fail(*args, **kwargs):
        open_works.append(len(mesh.tokens._unfinished))
        raise torch.cuda.OutOfMemoryError("no room")

    def failing_record(function):
        with mock.patch.object(ulysses_ring, "attend_to_part", fail):
            try:
                return record(function)
            finally:
                open_works.append(len(mesh.tokens._unfinished))  # where the capture would end

    capture.record = failing_record
    first, second = (
        engine.call(call(dict) | {"transformer_options": {}}, StepInfo(0, step, -step, None))
        for step in range(2)
    )
    assert torch.equal(first, second) and "no room" in engine.report()["eager_because"]
    return open_works


def test_no_transfer_is_open_as_a_failed_capture_ends(ranks):
    assert ranks(3, check_error_in_a_capture, {"ring": 3}, backend="gloo") == [[1, 0]] * 3


def test_a_capture_that_cannot_end_is_fatal_and_names_the_first_error(monkeypatch):
    graph = mock.Mock(**{"capture_end.side_effect": RuntimeError("capturing stream has unjoined")})
    for name in ("synchronize", "Stream", "stream"):
        monkeypatch.setattr(
            torch.cuda, name, mock.MagicMock(**{"return_value.__exit__.return_value": False})
        )
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    capture = CudaCapture()
    capture.warm_up = lambda function: (None, None)
    replayer = GraphRunner(capture, bool)
    step = mock.Mock(side_effect=torch.cuda.OutOfMemoryError("no room"))
    replayer.run(step, {}, ExecutionMode(), 0)
    with pytest.raises(BrokenCapture, match=r"\(no room\)\. Queue again"):
        replayer.run(step, {}, ExecutionMode(), 0)


@torch.inference_mode()
def check_captures_before_the_history(steps):
    plan, capture, captures = Plan(patch=2, warmup_steps=3), RecordedGraphs(), []
    engine, prompt = (
        engine_for(plan, build_mesh(plan, GraphBreaks()), capture),
        unets.prompt(1, 8, 1),
    )
    inputs = {"x": prompt.x, "timesteps": torch.ones(1), "context": prompt.context}
    for run, step in itertools.product(range(2), range(steps)):
        engine.call(inputs | {"transformer_options": {}}, StepInfo(run, step, -step, run, 0, steps))
        captures.append(capture.captures)
    return captures


def test_no_graph_takes_memory_before_the_stale_buffers_have(ranks):
    # Step 3 allocates them. The stale call is captured first, and in the next run the other two.
    assert ranks(2, check_captures_before_the_history, 6)[0] == [0, 0, 0, 0, 0, 1, 1, 2, 2, 3, 3, 3]
    assert ranks(2, check_captures_before_the_history, 3)[0] == [0, 1, 1, 1, 1, 1]  # none is needed


def test_a_repeated_tensor_has_one_static_copy():
    replayer, (first, second) = GraphRunner(RecordedGraphs(), bool), torch.randn(2, 3)
    for row in [[first, first], [second, second], [first, first], *[[first, second]] * 3]:
        output, _ = replayer.run(
            lambda i: i["row"][0] + 2 * i["row"][1], {"row": row}, ExecutionMode(), 0
        )
        assert torch.equal(output, row[0] + 2 * row[1])
    assert [len(graph.inputs) for graph in replayer._graphs.values()] == [1, 2]


def why_eager(engine, inputs):
    """Some forwards read values before their blocks. The recorder sees any read within those."""
    with guessing_for(engine.model_plan.model):
        engine.call(inputs, StepInfo(0, 0, 0, None))
    reason = engine.report()["eager_because"]
    engine.close()
    return reason


@pytest.mark.parametrize("name", [name for name in SHAPES if FAMILIES[name].is_in_comfyui()])
@pytest.mark.parametrize("fields", [{}, {"ulysses": 2, "ring": 2}], ids=["whole", "hybrid"])
@torch.inference_mode()
def test_families_neither_read_from_nor_upload_to_their_device(name, fields, monkeypatch):
    """The meta device stands in for the GPU."""
    network, family = random_models.build(name).to("meta"), FAMILIES[name]
    monkeypatch.setattr("comfy.model_management.get_free_memory", lambda *_: (1 << 40, 0))
    size = SHAPES[name][-2:]
    size = (1, *size) if family.video else size
    args, named = random_models.random_inputs(family, 1, size, torch.float32, "meta")
    model = SimpleNamespace(network=network, forward=lambda i: network(*i["args"], **i["named"]))
    plan = Plan(patch=2) if fields and family.is_unet else Plan(**fields)
    mesh = busiest_rank(network, plan, size[-2])
    engine = Engine(model, plan, mesh, torch.device("meta"), RecordedGraphs())
    assert why_eager(engine, {"args": args, "named": named | {"transformer_options": {}}}) is None


@pytest.mark.parametrize("name", [name for name in TRANSFORMERS if name.startswith("comfy")])
@torch.inference_mode()
def test_masks_references_and_residuals_keep_a_call_on_the_fast_path(name, monkeypatch):
    network, call = TINY[name]()
    monkeypatch.setattr("comfy.model_management.get_free_memory", lambda *_: (1 << 40, 0))
    inputs = nested.map_tensors(lambda tensor: tensor.to("meta"), real := call(dict))
    if "minimax_payload" in real:  # The forward makes a list of its tags, which cannot be guessed.
        inputs["minimax_payload"]["text_token_tags"] = real["minimax_payload"]["text_token_tags"]
    model = SimpleNamespace(network=network.to("meta"), forward=lambda named: network(**named))
    plan = Plan(ulysses=2)
    engine = Engine(
        model, plan, busiest_rank(network, plan, 0), torch.device("meta"), RecordedGraphs()
    )
    if "face_pixel_values" in inputs:  # Wan Animate uploads the zeros that it pads the faces with.
        assert "it waits in aten.type_as" in why_eager(engine, inputs)
    else:
        assert why_eager(engine, inputs) is None


def scaled(inputs):
    return inputs["x"] * inputs["factor"]


def test_python_values_are_part_of_the_key():
    replayer = GraphRunner(RecordedGraphs(), bool)
    for value in range(12):
        inputs = {"x": torch.full((2,), value), "factor": value % 2 + 1}
        output, replayed = replayer.run(scaled, inputs, ExecutionMode(), run=0)
        assert torch.equal(output, scaled(inputs))
        assert replayed == (value >= 2)


def test_another_packs_function_is_never_captured():
    replayer, factors = GraphRunner(RecordedGraphs(), bool), iter(range(3))
    inputs = {"x": torch.ones(1), "factor": factors.__next__}
    outputs = [
        replayer.run(lambda i: i["x"] * i["factor"](), inputs, ExecutionMode(), 0) for _ in range(3)
    ]
    assert [(int(output), replayed) for output, replayed in outputs] == [(0, 0), (1, 0), (2, 0)]
    assert "a node's function" in replayer.eager_because


def test_a_call_that_waits_for_the_gpu_is_never_captured():
    capture = RecordedGraphs()
    replayer = GraphRunner(capture, bool)
    for value in range(3):
        output, _ = replayer.run(
            lambda i: i["x"] * int(i["x"]), {"x": torch.tensor(value)}, ExecutionMode(), 0
        )
        assert output == value * value
    assert capture.captures == 0
    assert "it waits" in replayer.eager_because


def test_the_set_of_graphs_is_bounded_and_does_not_thrash():
    capture = RecordedGraphs()
    replayer = GraphRunner(capture, bool)

    def cycle(sizes, run):
        calls = [{"x": torch.ones(size), "factor": 2} for size in sizes]
        return sum(replayer.run(scaled, inputs, ExecutionMode(), run)[1] for inputs in calls)

    many = range(1, MAX_GRAPHS + 5)
    assert [cycle(many, run=0) for _ in range(4)] == [0] + [MAX_GRAPHS] * 3
    assert capture.captures == MAX_GRAPHS
    assert [cycle([100], run=1) for _ in range(2)] == [0, 1]
    assert len(replayer._graphs) == MAX_GRAPHS


def test_graphs_go_with_their_history():
    replayer, history = GraphRunner(RecordedGraphs(), bool), History(None)
    inputs = {"x": torch.ones(1), "factor": 2}
    for _ in range(2):
        replayer.run(scaled, inputs, ExecutionMode(StaleMode(history, stale=True)), run=0)
    assert len(replayer._graphs) == 1
    history.retired = True
    replayer.run(scaled, inputs, ExecutionMode(), run=0)
    assert not replayer._graphs


@pytest.mark.parametrize(
    ("times", "winner"),
    [([9, 5, 3], SDPBackend.MATH), ([9, 3, 5], SDPBackend.FLASH_ATTENTION), ([9, 8.9, 12], None)],
)
@pytest.mark.filterwarnings("error")  # A kernel that cannot run must not fill the user's log.
def test_attention_kernel_is_timed_once_for_each_shape(times, winner):
    clock = iter(times)  # ComfyUI's choice first; cuDNN does not run on a CPU, so is not timed
    candidates = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
    attention = FastestAttention(candidates, lambda _: next(clock))
    stock = torch.nn.functional.scaled_dot_product_attention
    for seed in range(3):
        qkv = torch.randn(3, 1, 2, 9, 8, generator=torch.Generator().manual_seed(seed))
        torch.testing.assert_close(attention(stock, *qkv, attn_mask=None), stock(*qkv))
    assert list(attention.choices.values()) == [winner]


def test_a_long_attention_is_timed_on_a_few_heads_and_once_for_all_prompts(monkeypatch):
    monkeypatch.setattr(sdpa_autotune, "_TIMED_QUERIES", 100)
    timed = []
    attention = FastestAttention(
        [SDPBackend.MATH], lambda call: timed.append(call().shape[1]) or 1 / len(timed)
    )
    stock = torch.nn.functional.scaled_dot_product_attention
    for tokens in (62, 64, 65, 128):
        qkv = torch.randn(3, 1, 12, tokens, 8)
        torch.testing.assert_close(attention(stock, *qkv), stock(*qkv))
    assert timed == [2, 2, 1, 1]
    assert list(attention.choices.values()) == [SDPBackend.MATH] * 4


def test_sage_attention_rules_out_graphs(monkeypatch):
    random_models.import_comfy()
    assert comfy_setup.obstacle_to_graphs() is None
    monkeypatch.setattr("comfy.cli_args.args.use_sage_attention", True)
    assert "SageAttention" in comfy_setup.obstacle_to_graphs()
