"""Whole calls of a GGUF model in a worker, with recorded operators in place of CUDA graphs."""

from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import random_models
from families import FAMILIES
from parallel_core import Plan
from parallel_core.comfyui.lora import portable
from parallel_core.comfyui.source import Source
from parallel_core.comm.mesh import build_mesh
from parallel_core.engine.engine import Engine
from parallel_core.engine.model_plan import sharding_for
from parallel_core.hardware.shared_memory import SharedMemory
from parallel_core.layers.branch_state import StepInfo
from parallel_core.runtime.worker import worker as worker_module
from support.gguf_models import write_pair
from support.recorded_graphs import RecordedGraphs
from support.server import NARROW_FLUX
from support.tolerance import TOLERANCE, relative_error
from workload import busiest_rank

pytestmark = pytest.mark.skipif(not NARROW_FLUX, reason="this ComfyUI has one size of Flux")
FLUX, CPU, META = "flux-small", torch.device("cpu"), torch.device("meta")
STEPS = 3


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("models") / "flux.gguf", FLUX, "Q4_K")


def shapes_of(kind, rows, columns):
    lora = {"lora_up.weight": (rows, 4), "lora_down.weight": (4, columns)}
    loha = {f"hada_w{n}_a": (rows, 4) for n in "12"} | {f"hada_w{n}_b": (4, columns) for n in "12"}
    return {
        "LoRA": lora,
        "DoRA": lora | {"dora_scale": (rows, 1)},
        "LoHa": loha,
        "LoKr": {"lokr_w1": (4, 4), "lokr_w2": (rows // 4, columns // 4)},
    }[kind]


def patches_of(kind, seed):
    """Return an adapter of that kind for each matrix of the blocks."""
    weights = random_models.build(FLUX).named_parameters(prefix="diffusion_model")
    import comfy.lora

    generator, tensors, keys = torch.Generator().manual_seed(seed), {}, {}
    for key, weight in weights:
        if kind and "blocks" in key and weight.ndim == 2:
            keys[layer := key.removesuffix(".weight")] = key
            for name, shape in shapes_of(kind, *weight.shape).items():
                values = 0.1 * torch.randn(shape, generator=generator)
                tensors[f"{layer}.{name}"] = values + (name == "dora_scale")
    adapters = comfy.lora.load_lora(tensors, keys)
    return {key: [(0.8, adapter, 1.0, None, None)] for key, adapter in adapters.items()}


def inputs_at(step, device=CPU):
    family = replace(FAMILIES[FLUX], tokens=7)
    (x, timestep), named = random_models.random_inputs(family, 1, (10, 6), torch.float32, device)
    return {"x": x + 0.1 * step, "timestep": timestep, **named, "transformer_options": {}}


def stock_outputs(path, patches):
    import comfy.sd

    patcher = comfy.sd.load_diffusion_model(str(path))
    patcher.patches = patches
    network = patcher.patch_model(CPU).diffusion_model
    return torch.stack([network(**inputs_at(step)) for step in range(STEPS)])


@torch.inference_mode()
def check_runs(files, plan, runs):
    """Each run has a kind of adapter or None, and a number of streamed blocks."""
    random_models.import_comfy()
    worker, fields, reports = worker_module.Worker(bool, lambda *_: None), asdict(plan), []
    worker._groups = SimpleNamespace(mesh=build_mesh(plan))
    worker.open(0, asdict(Source("diffusion_models", str(files[0]))), fields)
    size = sum(worker.weight_sizes(0, fields)["blocks"])
    with (
        closing(SharedMemory(size, True, files[0].parent)) as memory,
        mock.patch.object(worker_module, "Engine", partial(Engine, capture=RecordedGraphs())),
    ):
        buffer = {"address": memory.address, "size": size, "in_ram": True, "count": 1}
        for run, (kind, streamed) in enumerate(runs):
            if streamed or runs[run - 1][1]:  # In mid-run the host ends the engine only then.
                worker.trim(0)
            patches = patches_of(kind, run)
            worker.place(0, list(patches), streamed, buffer if streamed else None, True, 0)
            worker.apply_loras(0, dict(portable(patches)))
            engine = worker._engine_for(0, plan, None)
            outputs = [
                engine.call(inputs_at(step), StepInfo(run, step, -step, None)).clone()
                for step in range(STEPS)
            ]
            expected = stock_outputs(files[1], patches)
            assert relative_error(torch.stack(outputs), expected) < TOLERANCE, (run, kind)
            report = worker.finish(0)
            reports.append((report["replayed"], bool(report.get("streamed_bytes"))))
        worker.close(0)
    return reports


@pytest.mark.full
@pytest.mark.parametrize("plan", [Plan(ulysses=2), Plan(tp=3)], ids=["ulysses", "tp"])
def test_replays_follow_each_change_of_lora_and_of_offload(ranks, files, plan):
    runs = [("LoRA", 0), ("LoRA", 0), (None, 0), ("LoRA", 2), ("LoKr", 2), ("DoRA", 0)]
    reports = ranks(plan.world_size, check_runs, files, plan, runs, backend="gloo")
    expected = [(0, True) if streamed else (STEPS - 1, False) for _, streamed in runs]
    assert reports == [expected] * plan.world_size


@pytest.mark.parametrize(
    ("kind", "plan"),
    [
        ("LoRA", Plan(tp=3)),
        pytest.param("LoRA", Plan(ulysses=2), marks=pytest.mark.full),
        *(pytest.param(k, Plan(tp=3), marks=pytest.mark.full) for k in ("DoRA", "LoHa", "LoKr")),
    ],
    ids=["LoRA, tp", "LoRA, ulysses", "DoRA", "LoHa", "LoKr"],
)
@torch.inference_mode()
def test_a_call_neither_reads_from_nor_uploads_to_its_device(files, kind, plan, monkeypatch):
    """The meta device stands in for the GPU. Cutting LoRAs reads values, so the CPU does that."""
    patches = patches_of(kind, 0)
    from parallel_core.comfyui.worker_model import WorkerModel

    monkeypatch.setattr("comfy.model_management.get_free_memory", lambda *_: (1 << 40, 0))
    source = Source("diffusion_models", str(files[0]))
    model = WorkerModel(source, CPU, lambda network: sharding_for(network, plan, 0).specs)
    model.place(patches)
    model.apply_loras(dict(portable(patches)))
    model.network.to(META)

    def why_eager():
        mesh = busiest_rank(model.network, plan, 0)
        with closing(Engine(model, plan, mesh, META, RecordedGraphs())) as engine:
            engine.call(inputs_at(0, META), StepInfo(0, 0, 0, None))
            return engine.report()["eager_because"]

    assert "it waits" in why_eager()  # The LoRAs are still on the CPU.
    for layer in model.network.modules():
        for loras in getattr(layer, "weight_function", ()):
            loras.move_to(META)
    assert why_eager() is None
