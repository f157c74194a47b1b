"""A forward that reads values before its blocks still replays the blocks as a graph."""

from types import SimpleNamespace

import pytest
import torch

from parallel_core import Plan, nested
from parallel_core.comm.backends import SHM_BACKEND
from parallel_core.comm.graph_breaks import GraphBreaks
from parallel_core.comm.mesh import build_mesh
from parallel_core.engine import cuda_graphs, stack_replay
from parallel_core.engine.cuda_graphs import GraphRunner
from parallel_core.engine.engine import Engine
from parallel_core.engine.mode import ExecutionMode
from parallel_core.engine.model_plan import sharding_for
from parallel_core.layers.branch_state import StepInfo
from support.recorded_graphs import RecordedGraphs
from support.tiny_av_models import CASES
from support.tiny_models import TINY

full = pytest.mark.full
MINIMAX, GUIDES = "comfy minimax, references", "comfy ltx 2.3, dilated guides"
pytestmark = pytest.mark.skipif(MINIMAX not in CASES, reason="this ComfyUI has neither model")
STEPS = 8


def engine_for(name, plan, capture, breaks=None):
    (network, call), mesh = TINY[name](), build_mesh(plan, breaks)
    sharding_for(network, plan, mesh.tp.rank).cut_weights()
    model = SimpleNamespace(network=network, forward=lambda named: network(**named))
    return Engine(model, plan, mesh, torch.device("cpu"), capture), call


def sample(engine, call, run=0, steps=STEPS):
    outputs = []
    for step in range(steps):
        # MiniMax H3 orders its timesteps' rows by their values. That order changes at the end.
        time = 1 - 1e-5 * step if step < STEPS - 1 else 1e-4
        inputs = call(dict, time=time, shift=run + 0.01 * step**1.5)
        output = engine.call(inputs, StepInfo(run, step, -step, None, steps))
        outputs += [tensor.flatten().clone() for tensor in nested.tensors(output)]
    return torch.cat(outputs)


@torch.inference_mode()
def check_replay(name, fields, has_breaks):
    plan = Plan(**fields, warmup_steps=1)
    fast, call = engine_for(name, plan, RecordedGraphs(), GraphBreaks() if has_breaks else None)
    eager, _ = engine_for(name, plan, None)
    for run in range(3):
        assert torch.equal(sample(fast, call, run), sample(eager, call, run))
        report = fast.report()
    assert (report["replayed"], report["eager_because"]) == (STEPS, None)
    assert bool(report["skipped"]) == ("cache" in fields)


def replays():
    teacache = {"cache": "teacache", "cache_threshold": 0.3}
    yield MINIMAX, {"ulysses": 2, **teacache}, False
    yield GUIDES, {"ulysses": 2}, True
    for name in (MINIMAX, GUIDES, "comfy ltx 2.3, first frame", "comfy ltxv, guides"):
        for fields in (
            {},
            {"tp": 2},
            {"ring": 2, "micro_batches": 2},
            {"ring": 2, "cache": "first_block", "cache_threshold": 0.3},
            {"ulysses": 2, "cache": "taylorseer", "cache_per_block": True},
            {"patch": 2, "patch_mode": "displaced"},
        ):
            yield pytest.param(name, fields, "patch" in fields, marks=full)


@pytest.mark.parametrize(("name", "fields", "has_breaks"), list(replays()), ids=str)
def test_replayed_blocks_equal_eager_ones(ranks, name, fields, has_breaks):
    backend = SHM_BACKEND if has_breaks else "gloo"
    ranks(Plan(**fields).world_size, check_replay, name, fields, has_breaks, backend=backend)


@torch.inference_mode()
def test_a_large_call_runs_eagerly_and_says_why(monkeypatch):
    monkeypatch.setattr(stack_replay, "MAX_INPUT_BYTES", 1000)
    engine, call = engine_for(MINIMAX, Plan(), capture := RecordedGraphs())
    sample(engine, call, steps=3)
    assert capture.captures == 0
    assert "so large that a graph would gain nothing" in engine.report()["eager_because"]


@torch.inference_mode()
def test_a_forward_that_works_between_its_blocks_is_refused():
    engine, call = engine_for(MINIMAX, Plan(), RecordedGraphs())
    second = engine.model_plan.model.blocks[1]
    second.register_forward_pre_hook(lambda _, args: (2 * args[0], *args[1:]) if args else None)
    with pytest.raises(RuntimeError, match=r"changes x between its blocks.*DISTRI_EAGER=1"):
        sample(engine, call, steps=1)


def test_graphs_of_earlier_runs_give_their_memory_back(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_MAX_HELD_BYTES", 1000)
    replayer = GraphRunner(RecordedGraphs(), bool)
    for run, length in enumerate((100, 101, 102, 103)):  # Each holds 8 bytes for each value.
        for _ in range(2):
            replayer.run(lambda i: i["x"] + 1, {"x": torch.ones(length)}, ExecutionMode(), run)
    assert [len(graph.output) for graph in replayer._graphs.values()] == [102, 103]
