"""What a rank holds of a GGUF model, and what the planner makes of dequantising at each use."""

import os
from dataclasses import replace

import gguf
import pytest
import torch
from torch import nn

import random_models
from families import FAMILIES
from parallel_core import Plan
from parallel_core.comfyui.formats import stored_bytes
from parallel_core.comfyui.gguf.weight import GGUFWeight
from parallel_core.comfyui.source import Source
from parallel_core.engine.model_plan import sharding_for
from parallel_core.planning.cost import RankCost
from parallel_core.planning.machine import Device, Speed
from parallel_core.planning.memory import Footprint, RankMemory
from parallel_core.planning.tally import Tally
from support.gguf_models import write_pair
from support.quantised import packed
from support.server import NARROW_FLUX
from workload import Case, as_one_rank, busiest_rank

CPU, META = torch.device("cpu"), torch.device("meta")
needs_small_flux = pytest.mark.skipif(not NARROW_FLUX, reason="this ComfyUI has one size of Flux")


def write_sparse_flux(path, kind):
    """Write Flux dev's header, and leave a hole for its weights.

    As in published files only the blocks' matrices are quantised. All others are in F32 here, which
    is the worst case for a split, since they stay whole.
    """
    writer = gguf.GGUFWriter(path, "flux")
    for name, weight in random_models.build("flux").state_dict().items():
        code = gguf.GGMLQuantizationType[kind if "blocks" in name and weight.ndim == 2 else "F32"]
        values, nbytes = gguf.GGML_QUANT_SIZES[code]
        writer.add_tensor_info(
            name, weight.shape, "float32", weight.numel() // values * nbytes, code
        )
    size = sum(writer.ggml_pad(info.nbytes, 32) for info in writer.tensors[0].values())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, 32) + size)


def worker_model(path, plan, rank):
    random_models.import_comfy()
    from parallel_core.comfyui.worker_model import WorkerModel

    source = Source("diffusion_models", str(path))
    return WorkerModel(source, CPU, lambda network: sharding_for(network, plan, rank).specs)


@pytest.mark.skipif(os.name == "nt", reason="NTFS would write the file's 13 GB of zeros")
@pytest.mark.parametrize(
    "kind", ["Q4_K", *(pytest.param(kind, marks=pytest.mark.full) for kind in ("Q8_0", "Q2_K"))]
)
@torch.inference_mode()
def test_two_ranks_hold_little_more_than_half_of_a_full_size_flux(tmp_path, kind):
    path = tmp_path / "flux.gguf"
    write_sparse_flux(path, kind)
    for rank in range(2):
        model = worker_model(path, Plan(tp=2), rank)
        held = sum(stored_bytes(w.cut(w.mapped.to(META))) for w in model.weights)
        assert 0.5 < held / path.stat().st_size <= 0.55
        assert held == model.shard_bytes


@torch.inference_mode()
def test_nvfp4_is_dequantised_only_on_cards_without_its_kernels():
    layer = nn.Linear(256, 128)
    layer.weight = nn.Parameter(packed(layer.weight, "TensorCoreNVFP4Layout"), requires_grad=False)
    from parallel_core.comfyui.dequantising import dequantised_bytes, dequantising_loads

    assert stored_bytes(layer.weight) == 128 * (256 // 2 + 256 // 16) + 4
    assert not dequantising_loads(layer, torch.bfloat16)
    layer._full_precision_mm = True
    assert dequantised_bytes(layer, torch.bfloat16) == 2 * 128 * 256
    moved = dequantising_loads(layer, torch.bfloat16)[layer].weights
    assert moved == stored_bytes(layer.weight) + 2 * 128 * 256


@pytest.fixture(scope="module")
def small_flux(tmp_path_factory):
    """Its GGUF file and its dequantised weights."""
    return write_pair(tmp_path_factory.mktemp("gguf") / "flux.gguf", "flux-small", "Q4_K")


@needs_small_flux
@torch.inference_mode()
def test_a_rank_never_holds_more_than_a_few_dequantised_layers(small_flux):
    """All that loading, a LoRA on every matrix and a call allocate is counted, at its peak."""
    plan, case = Plan(tp=2), Case(FAMILIES["flux-small"], (8, 8))
    model = worker_model(small_flux[0], plan, rank=0)
    shapes = {w.key: w.mapped.shape for w in model.weights if isinstance(w.mapped, GGUFWeight)}
    patches = {}
    for key, (outputs, inputs) in shapes.items():
        factors = (torch.randn(outputs, 4) / 10, torch.randn(4, inputs) / 10, *[None] * 4)
        patches[key] = [(1.0, {"adapter": "LoRAAdapter", "weights": factors}, 1.0, None, None)]
    largest = 4 * max(shape.numel() for shape in shapes.values())
    inputs, mesh = (
        case.inputs(model.network, torch.float32, CPU),
        busiest_rank(model.network, plan, 8),
    )

    with Tally() as loading:
        model.place(patches)
        model.apply_loras(patches)
    with as_one_rank(model, plan, mesh, inputs) as (call, _), Tally() as running:
        call()

    assert model.placed_bytes < 0.7 * small_flux[0].stat().st_size
    assert all(isinstance(w.current, GGUFWeight) for w in model.weights if w.key in shapes)
    assert loading.peak_bytes < model.placed_bytes + 4 * largest
    assert running.peak_bytes < 2 * largest
    assert 4 * largest < small_flux[1].stat().st_size / 2  # A copy of the shards would show.


@needs_small_flux
@torch.inference_mode()
def test_only_tensor_parallel_shrinks_the_time_of_dequantising(small_flux):
    case = Case(replace(FAMILIES["flux-small"], guided=False), (32, 32))
    networks = [worker_model(path, Plan(), 0).network for path in small_flux]
    quantised, plain = (case.for_the_planner(network, torch.float32)[0] for network in networks)
    device = Device("cpu", Speed(1e12, 1e12, 1e12, memory=1e9, upload=1e9, kernel=0, launch=0))

    def added_bytes(**degrees):
        costs = (RankCost(workload, Plan(**degrees), 0, device) for workload in (quantised, plain))
        return (next(costs).other_seconds() - next(costs).other_seconds()) * device.speed.memory

    weights = [w.to(META) for w in networks[0].parameters() if isinstance(w, GGUFWeight)]
    with Tally() as tally:
        for weight in weights:
            weight.dequantised()
    whole = added_bytes()
    assert whole == pytest.approx(tally.moved_bytes, rel=0.02)
    assert added_bytes(ulysses=2) == pytest.approx(whole)
    assert 0.5 * whole < added_bytes(tp=2) < 0.65 * whole
    assert 1.5 * whole < added_bytes(ulysses=2, micro_batches=2) < 2 * whole


@needs_small_flux
@torch.inference_mode()
def test_the_memory_model_leaves_room_for_a_dequantised_layer(small_flux):
    network = worker_model(small_flux[0], Plan(), 0).network
    from comfy.weight_adapter import LoKrAdapter, LoRAAdapter

    from parallel_core.comfyui.dequantising import adapted_bytes, dequantised_bytes
    from parallel_core.comfyui.gguf.lora import LorasAtUse

    name, weight = max(network.named_parameters(), key=lambda named: named[1].numel())
    with Tally() as tally:
        weight.dequantised()
    counted = dequantised_bytes(network, torch.float32)
    assert counted == pytest.approx(tally.peak_bytes, rel=0.05)

    def need(plan):
        return RankMemory(Footprint(dequantised=counted), plan).need(1, 0).min_bytes

    assert need(Plan()) == need(Plan(ulysses=2)) == 2 * need(Plan(tp=2)) == counted

    (outputs, inputs), key = weight.shape, f"diffusion_model.{name}"
    lora = LoRAAdapter(set(), (torch.ones(outputs, 4), torch.ones(4, inputs), *[None] * 4))
    lokr = LoKrAdapter(
        set(), (torch.ones(8, 8), torch.ones(outputs // 8, inputs // 8), *[None] * 7)
    )
    assert adapted_bytes(network, torch.float32, {key: [(1.0, lora, 1.0, None, None)]}) == 0
    row = [(1.0, lokr, 1.0, None, None)]
    with Tally() as tally:
        LorasAtUse(key, row, weight, CPU)(weight.dequantised())
    assert 1 <= adapted_bytes(network, torch.float32, {key: row}) / tally.peak_bytes < 2
