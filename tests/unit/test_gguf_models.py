"""A GGUF model with LoRAs equals its dequantised weights, in a worker and in ComfyUI itself."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import random_models
from environment import comfyui_has
from families import FAMILIES
from parallel_core.comfyui.gguf.weight import GGUFWeight
from parallel_core.comfyui.lora import portable, size_of
from parallel_core.comfyui.on_demand import OnDemandWeights
from parallel_core.comfyui.source import Source
from parallel_core.layers.compiled import COMPILER, CompiledBlocks
from parallel_core.overrides import Overrides
from parallel_core.runtime.network import wire
from support.gguf_models import write_pair
from support.recorded_graphs import RecordedGraphs
from support.tolerance import TOLERANCE, relative_error

pytestmark = pytest.mark.older
CPU, FAMILY = torch.device("cpu"), FAMILIES["wan-small"]
LAYER = "diffusion_model.blocks.0.self_attn.v"
KEY, WIDTH = f"{LAYER}.weight", FAMILY.config["dim"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("models") / "wan.gguf", "wan-small", "Q5_K")


@pytest.fixture(autouse=True)
def as_in_comfyui():
    random_models.import_comfy()
    with torch.inference_mode():
        yield


def source_of(path, **options):
    return Source("diffusion_models", str(path), **options)


def opened(path):
    from parallel_core.comfyui import loader

    return loader.load(source_of(path)).patcher


def in_a_worker(path, patches, device=CPU, **options):
    from parallel_core.comfyui.worker_model import WorkerModel

    model = WorkerModel(source_of(path, **options), device, lambda _: {})
    model.place(patches)
    model.apply_loras(wire.decode(list(map(bytearray, wire.encode(dict(portable(patches)))))))
    return model


def output(network, dtype=torch.float32):
    (x, time), named = random_models.random_inputs(replace(FAMILY, tokens=7), 1, (2, 4, 4), dtype)
    return network(x, time, **named).float()


def stock_output(files, patches):
    import comfy.sd

    patcher = comfy.sd.load_diffusion_model(str(files[1]))
    patcher.patches = patches
    return output(patcher.patch_model(CPU).diffusion_model)


def adapter(**shapes):
    """Load an adapter for `LAYER` as ComfyUI does, from random tensors of these names."""
    import comfy.lora

    tensors = {f"{LAYER}.{name}": 0.2 * torch.randn(shape) for name, shape in shapes.items()}
    return comfy.lora.load_lora(tensors | {f"{LAYER}.alpha": torch.tensor(3.0)}, {LAYER: KEY})[KEY]


def low_rank(rows=WIDTH, **more):
    return adapter(**{"lora_up.weight": (rows, 4), "lora_down.weight": (4, WIDTH)}, **more)


def row(value, model_strength=1.0, offset=None):
    return [(0.8, value, model_strength, offset, None)]


def merge(files):
    other = opened(files[0]).get_key_patches()[KEY.replace(".v.", ".k.")]
    return row(other, 0.2)


LOHA = {f"hada_w{n}_a": (WIDTH, 4) for n in (1, 2)} | {f"hada_w{n}_b": (4, WIDTH) for n in (1, 2)}
ROWS = {
    "two LoRAs": lambda _: row(low_rank()) + row(low_rank()),
    "a segment": lambda _: row(low_rank(64), offset=(0, 32, 64)),
    "DoRA after a LoRA": lambda _: row(low_rank()) + row(low_rank(dora_scale=(WIDTH, 1))),
    "LoHa": lambda _: row(adapter(**LOHA)),
    "LoKr": lambda _: row(adapter(lokr_w1=(4, 4), lokr_w2=(WIDTH // 4, WIDTH // 4))),
    "OFT": lambda _: row(adapter(oft_blocks=(WIDTH // 8, 8, 8))),
    "a difference": lambda _: row(adapter(diff=(WIDTH, WIDTH))),
    "a merge with a GGUF model": merge,
}


@pytest.mark.parametrize("kind", ROWS)
def test_each_kind_of_patch_is_applied_at_use_and_counted(files, kind):
    patches = {KEY: ROWS[kind](files)}
    expected, model = stock_output(files, patches), in_a_worker(files[0], patches)
    for _ in range(2):
        assert relative_error(output(model.network), expected) < TOLERANCE
    assert model.placed_bytes == model.shard_bytes + size_of(patches)
    model.place()
    assert relative_error(output(model.network), expected) > 10 * TOLERANCE
    assert model.placed_bytes == model.shard_bytes


def test_a_patch_that_does_not_fit_is_refused_before_a_call(files):
    with pytest.raises(ValueError, match=r"does not fit the layer blocks\.0\.self_attn\.v"):
        in_a_worker(files[0], {KEY: row(low_rank(WIDTH + 1))})


def test_a_lora_leaves_with_its_weight_and_serves_a_model_that_is_not_placed(files):
    patches = {KEY: row(low_rank())}
    expected, model = stock_output(files, patches), in_a_worker(files[0], patches)
    assert KEY in model.evict(float("inf")) and model.placed_bytes == 0
    model.release()
    with OnDemandWeights(model, dict(portable(patches))).serving():
        assert relative_error(output(model.network), expected) < TOLERANCE
    model.place()
    assert relative_error(output(model.network), stock_output(files, {})) < TOLERANCE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_16_bits_it_is_as_close_to_fp32_as_the_dequantised_model(files, dtype):
    patches = {KEY: row(low_rank())}
    exact = stock_output(files, patches)
    models = [in_a_worker(file, patches, dtype=dtype, settled=True) for file in files]
    ours, dense = ((output(model.network, dtype) - exact).norm() for model in models)
    assert ours < 1.5 * dense


def test_a_graph_can_hold_a_layer_with_its_loras(files):
    patches, meta = {KEY: row(low_rank())}, torch.device("meta")
    layer = in_a_worker(files[0], patches, meta).network.blocks[0].self_attn.v
    x = torch.empty(3, WIDTH, device=meta)
    assert RecordedGraphs().warm_up(lambda: layer(x))[1] is None

    layer, x = in_a_worker(files[0], patches).network.blocks[0].self_attn.v, torch.randn(3, WIDTH)
    result, replay = RecordedGraphs().record(lambda: layer(x))
    for _ in range(3):
        replay()
        assert torch.equal(result, layer(x))
        x += 1
        result.zero_()


@pytest.mark.full
def test_blocks_with_loras_take_no_more_compiling_than_dequantised_ones(files):
    keys = [KEY.replace(".0.", f".{index}.") for index in range(FAMILY.config["num_layers"])]
    patches = {key: row(low_rank()) for key in keys}
    expected, counts = stock_output(files, patches), []
    for file in files:
        torch.compiler.reset()
        network = in_a_worker(file, patches).network
        with Overrides() as overrides, patch("torch._inductor.compile", lambda g, *_: g.forward):
            before = COMPILER.graphs
            CompiledBlocks(network.blocks, overrides, has_policy=True)
            assert relative_error(output(network), expected) < TOLERANCE
        counts.append(COMPILER.graphs - before)
    assert counts[0] == counts[1] > 0 and not COMPILER.failure


@pytest.mark.parametrize("lowvram_bytes", [0, 1], ids=["whole", "lowvram"])
@pytest.mark.parametrize("keeps_blocks", [True, False], ids=["our patcher", "stock patcher"])
def test_comfyui_can_run_it_with_loras(files, keeps_blocks, lowvram_bytes):
    from comfy.model_patcher import ModelPatcher

    patcher = opened(files[0])
    patcher = patcher.clone() if keeps_blocks else ModelPatcher(patcher.model, CPU, CPU)
    network = patcher.model.diffusion_model
    if comfyui_has("comfy/model_management.py", "t.nbytes"):  # An older one counts the values.
        assert patcher.model_size() == pytest.approx(files[0].stat().st_size, rel=0.01)
    for patches in ({KEY: row(low_rank()) + ROWS["a segment"](files) + ROWS["LoHa"](files)}, {}):
        patcher.patches, expected = patches, stock_output(files, patches)
        patcher.patch_model(CPU, lowvram_bytes)
        assert relative_error(output(network), expected) < TOLERANCE
        patcher.partially_unload(CPU, 1e9)
        assert relative_error(output(network), expected) < TOLERANCE
        patcher.partially_load(CPU, 1e9)
        assert relative_error(output(network), expected) < TOLERANCE
        assert not keeps_blocks or isinstance(network.blocks[0].self_attn.v.weight, GGUFWeight)
        with torch.inference_mode(False):
            patcher.unpatch_model(CPU)


def test_our_patcher_applies_hook_loras_and_removes_them(files):
    import comfy.hooks

    own, hooked, patcher = row(low_rank()), low_rank(), opened(files[0])
    patcher.patches, hooks, hook = {KEY: own}, comfy.hooks.HookGroup(), comfy.hooks.WeightHook()
    hooks.add(hook)
    patcher.add_hook_patches(hook, {KEY: hooked}, 0.8)
    network = patcher.patch_model(CPU).diffusion_model
    for active, patches in [(hooks, own + row(hooked)), (None, own)] * 2:
        patcher.apply_hooks(active)
        assert relative_error(output(network), stock_output(files, {KEY: patches})) < TOLERANCE


def test_a_layer_moves_to_another_device_quantised(files):
    layer = opened(files[0]).model.diffusion_model.blocks[0].self_attn.v
    with torch.inference_mode(False):
        layer.to("meta")
    assert isinstance(layer.weight, GGUFWeight) and layer.weight.blocks.is_meta
