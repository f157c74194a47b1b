"""Blocks under torch.compile, on real ranks, against the plain unsplit model."""

import copy
import logging
import shutil
from unittest.mock import patch

import pytest
import torch
import torch._inductor

from parallel_core import Plan, parallelize
from parallel_core.engine.cuda_graphs import GraphRunner
from parallel_core.engine.mode import ExecutionMode
from parallel_core.layers.attention import OVERRIDE
from parallel_core.layers.compiled import COMPILER
from parallel_core.runtime.process import worker_environment
from support import unets
from support.recorded_graphs import RecordedGraphs
from support.tiny_models import TINY, TRANSFORMERS
from support.tolerance import TOLERANCE, relative_error

full = pytest.mark.full
ONE_OF_EACH = {name.partition(",")[0]: name for name in TRANSFORMERS}.values()
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


def model_and_call(name):
    return (unets.build("comfy"), unets.prompt(2, 13, 3)) if name == "unet" else TINY[name]()


def traced_only(graph, *_):
    """What a block does to the tracer is the question, and Inductor takes far longer."""
    return graph.forward


@torch.no_grad()
def check_compiled(name, fields, compiler=traced_only):
    torch.compiler.reset()
    whole, call = model_and_call(name)
    plan = Plan(**{"patch_mode": "sync", "compile": True} | fields)
    part, before = parallelize(copy.deepcopy(whole), plan), COMPILER.graphs
    with patch("torch._inductor.compile", compiler or torch._inductor.compile):
        assert relative_error(call(part), call(whole)) < TOLERANCE
        graphs = COMPILER.graphs
        assert graphs > before and not COMPILER.failure
        for weight in (*whole.parameters(), *part.parameters()):  # as a new LoRA does
            weight.data = weight.data * 0.9
        assert relative_error(call(part), call(whole)) < TOLERANCE
        assert COMPILER.graphs == graphs


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("comfy flux, everything", {"ulysses": 3}),
        *(pytest.param(name, {"ulysses": 2}, marks=full) for name in ONE_OF_EACH),
        *(
            pytest.param(name, fields, marks=full)
            for name in ("unet", "comfy wan")
            for fields in ({"patch": 3}, {"tp": 2}, {"cfg": 2})
        ),
        *(
            pytest.param(name, {split: 2, "micro_batches": 2}, marks=full)
            for name in ("comfy flux", "comfy wan", "diffusers pixart")
            for split in ("ring", "tp")
        ),
        pytest.param(
            "comfy flux", {"ring": 2, "cache": "teacache", "cache_threshold": 0}, marks=full
        ),
    ],
    ids=str,
)
def test_compiled_blocks_equal_the_model_and_compile_once(ranks, name, fields):
    ranks(Plan(**fields).world_size, check_compiled, name, fields)


@full
@needs_compiler
def test_the_same_through_inductor(ranks):
    ranks(2, check_compiled, "comfy flux, everything", {"ulysses": 2}, None)


@full
@torch.no_grad()
def test_more_blocks_of_a_kind_take_no_more_compiling():
    counts = []
    for copies in (1, 2):
        torch.compiler.reset()
        model, call = TINY["comfy flux"]()
        for blocks in (model.double_blocks, model.single_blocks):
            blocks.extend(copy.deepcopy(blocks[-1]) for _ in range(copies))
        before = COMPILER.graphs
        with patch("torch._inductor.compile", traced_only):
            call(parallelize(model, Plan(compile=True)))
        counts.append(COMPILER.graphs - before)
    assert counts[0] == counts[1] > 0


@torch.no_grad()
def test_without_a_compiler_blocks_run_plain_and_it_says_so_once(caplog, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(COMPILER, "failure", None)
    whole, call = TINY["comfy flux"]()
    part = parallelize(copy.deepcopy(whole), Plan(compile=True))
    missing = patch("torch._inductor.compile", side_effect=RuntimeError("no compiler"))
    with missing, caplog.at_level(logging.WARNING, "distri"):
        for _ in range(2):
            assert relative_error(call(part), call(whole)) < TOLERANCE
    assert caplog.text.count("blocks run uncompiled (RuntimeError: no compiler)") == 1


@torch.no_grad()
def test_a_call_with_a_nodes_code_is_not_compiled():
    torch.compiler.reset()
    part = parallelize(unets.build("comfy"), Plan(compile=True))
    prompt, before, seen = unets.prompt(), COMPILER.graphs, []

    def override(backend, *args, **kwargs):
        seen.append(torch.compiler.is_compiling())
        return backend(*args, **kwargs)

    part(prompt.x, torch.ones(2), prompt.context, transformer_options={OVERRIDE: override})
    assert seen and not any(seen) and COMPILER.graphs == before


def test_the_call_that_compiles_is_no_rehearsal_for_a_graph():
    replayer = GraphRunner(RecordedGraphs(), bool, compiles=True)
    calls = [
        replayer.run(lambda i: i["x"] * 2, {"x": torch.ones(1)}, ExecutionMode(), 0)
        for _ in range(4)
    ]
    assert [replayed for _, replayed in calls] == [False, False, True, True]


def test_compiled_code_is_kept_across_restarts_unless_the_user_chose_a_folder(tmp_path):
    def folder(**variables):
        host = {"XDG_CACHE_HOME": str(tmp_path), **variables}
        return worker_environment(host, "cpu")["TORCHINDUCTOR_CACHE_DIR"]

    ours = str(tmp_path / "distri" / "compiled")
    assert folder() == folder(TORCHINDUCTOR_CACHE_DIR="/tmp/torchinductor_me") == ours
    assert folder(TORCHINDUCTOR_CACHE_DIR="/data/mine") == "/data/mine"
    (tmp_path / "file").touch()
    homeless = worker_environment({"XDG_CACHE_HOME": str(tmp_path / "file")}, "cpu")
    assert "TORCHINDUCTOR_CACHE_DIR" not in homeless


@torch.no_grad()
def test_streamed_blocks_are_left_uncompiled():
    torch.compiler.reset()
    whole, call = TINY["comfy flux"]()
    part = parallelize(copy.deepcopy(whole), Plan(compile=True), resident_percent=0)
    before = COMPILER.graphs
    assert relative_error(call(part), call(whole)) < TOLERANCE
    assert COMPILER.graphs == before
