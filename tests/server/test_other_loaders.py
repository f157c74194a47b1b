"""Models from other packs' loaders are taken over, but only with the weights that ComfyUI has."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfy_server import Graph, PromptFailed
from support.features import WAN, hooked, with_node
from support.gguf_models import gguf_pair
from support.quantised import FORMATS, quantised
from support.server import TELLS_FILES
from support.tolerance import TOLERANCE, relative_error
from support.workflows import CFG, FALLS_BACK, LAST, STOCK, auto, devices, sequence, tp, workflow_of

full = pytest.mark.full
needs_files = pytest.mark.skipif(not TELLS_FILES, reason="this ComfyUI records no loader")
ULYSSES = sequence(2)
SPLITS = [pytest.param(ULYSSES, id="ulysses"), pytest.param(CFG, id="cfg", marks=full)]
LAYER = r"diffusion_model\.blocks\.0\.ffn\.0"


def loaded_by(node, inputs, workflow=WAN):
    """Return `workflow` with that node in its loader's place, and its LoRA after that."""

    def load(graph, _):
        model = graph.add(node, **inputs)
        if workflow.lora is None:
            return model
        lora = {"lora_name": f"{workflow.family}.safetensors", "strength_model": workflow.lora}
        return graph.add("LoraLoaderModelOnly", model=model, **lora)

    return workflow.but(model=load)


def by_pack(name="wan-small.safetensors", small=False, quirk="", workflow=WAN):
    return loaded_by("PackLoader", {"name": name, "small": small, "quirk": quirk}, workflow)


def by_gguf_pack(workflow, dequant_dtype="default", hides_name=False):
    name = workflow.file.partition("/")[2]
    stem, suffix = (name[:-5], name[-5:]) if hides_name else (name, "")
    inputs = {"stem": stem, "suffix": suffix, "dequant_dtype": dequant_dtype}
    return loaded_by("PackGgufLoader", inputs, workflow.but(file=""))


def check_split(server):
    traffic = [report["traffic"] for report in server.last_reports()]
    assert len(traffic) == 2 and all(traffic)


@needs_files
@pytest.mark.parametrize("split", SPLITS)
def test_a_packs_loader_that_names_its_file(server, split):
    workflow = by_pack(small=True, workflow=WAN.but(lora=0.8))
    assert relative_error(server.stock(workflow), server.stock(WAN.but(lora=0.8))) > 10 * TOLERANCE
    assert server.error(workflow, STOCK, LAST, split) < TOLERANCE
    check_split(server)
    assert server.error(WAN, STOCK, split) < TOLERANCE


@needs_files
@pytest.mark.parametrize(
    ("quirk", "message"),
    [
        ("rounds", r"differs from wan-small.safetensors.*other values.*was PackLoader, bypass"),
        ("second file", r"PackLoader, joins the files wan-small.safetensors and extra.safetensors"),
        ("outside", r"PackLoader, has read outside.safetensors from outside ComfyUI's model"),
        pytest.param("drops a block", r"has num_layers = 1, where the file gives 3", marks=full),
        pytest.param("own layers", r"PackLoader, builds it of layers of its own", marks=full),
    ],
)
def test_a_packs_loader_whose_model_is_not_its_files(server, quirk, message):
    path = server.models / server.file(WAN.family)
    save_file({"head.head.bias": torch.ones(64)}, path.with_name("extra.safetensors"))
    shutil.copy(path, server.base / "outside.safetensors")
    name = "outside.safetensors" if quirk == "outside" else path.name
    with pytest.raises(PromptFailed, match=message):
        server.sample(by_pack(name, quirk=quirk), STOCK, LAST, ULYSSES)


@needs_files
@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("in place", f"other values or another format in {LAYER}.weight"),
        pytest.param("last rows", f"other values.* in {LAYER}.weight", marks=full),
        pytest.param("swap", f"other values.* in {LAYER}.weight", marks=full),
        pytest.param("drop", f"lacks {LAYER}.bias", marks=full),
        pytest.param("rebuild", "other values", marks=full),
    ],
)
def test_a_node_before_ours_that_changes_weights(server, how, message):
    """The model has been taken over once, so its first comparison lies in the past."""
    assert server.error(WAN, STOCK, ULYSSES) < TOLERANCE
    workflow = WAN.but(model=with_node("EditsWeights", how=how))
    with pytest.raises(PromptFailed, match=f"{message}.*was EditsWeights, bypass that"):
        server.sample(workflow, STOCK, LAST, ULYSSES)


@pytest.mark.parametrize(
    "how",
    [
        "in place",
        *(pytest.param(how, marks=full) for how in ("last rows", "loaded", "swap", "drop", "move")),
    ],
)
def test_a_node_after_ours_that_changes_weights(server, how):
    workflow = WAN.but(model=with_node("EditsWeights", how=how))
    if how == "move":
        assert server.error(workflow, ULYSSES) < TOLERANCE
        return
    with pytest.raises(PromptFailed, match=f"Distri's MODEL .*{LAYER}.*Bypass EditsWeights"):
        server.sample(workflow, ULYSSES)


@full
@pytest.mark.parametrize("order", [[STOCK, LAST], [STOCK], []], ids=["before", "after", "ours"])
def test_auto_runs_changed_weights_in_comfyui(server, order):
    workflow = WAN.but(model=with_node("EditsWeights", how="last rows"))
    assert relative_error(server.stock(workflow), server.stock(WAN)) > 10 * TOLERANCE
    server.reset()
    assert server.error(workflow, *order, auto(), FALLS_BACK) < TOLERANCE
    assert "ffn.0.weight" in server.status()["run"]["warning"]


@full
@needs_files
def test_weights_that_change_after_our_node_has_run(server):
    graph = server.graph(WAN, [STOCK, ULYSSES])
    server.latent(graph)
    server.probe("EditsWeightsAside", keeping=graph, model=["1", 0])
    with pytest.raises(PromptFailed, match=f"other values.* in {LAYER}.weight") as failure:
        server.sample(WAN, STOCK, ULYSSES)
    assert failure.value.node_type == "KSampler"


@needs_files
@pytest.mark.parametrize("when", [pytest.param("before our node", marks=full), "between runs"])
def test_a_file_that_is_replaced_after_comfyui_has_loaded_it(server, when):
    path, other = (server.models / server.file(WAN.family, f"{when} {n}", n) for n in (0, 1))
    workflow = WAN.but(file=f"diffusion_models/{path.name}")
    before = server.stock(workflow)
    if when == "between runs":
        assert server.error(workflow, STOCK, ULYSSES) < TOLERANCE
    os.replace(other, path)
    with pytest.raises(PromptFailed, match=rf"{path.name}.*changed.*load the model anew"):
        server.sample(workflow, STOCK, ULYSSES)
    server.reset()
    after = server.sample(workflow, STOCK, ULYSSES)
    assert relative_error(after, before) > 10 * TOLERANCE
    assert relative_error(after, server.latent(server.graph(workflow))) < TOLERANCE


@full
@needs_files
@pytest.mark.parametrize("kind", ["fp8", "missing", *FORMATS])
def test_no_false_alarm_while_stock_has_other_loras_and_patches_in_force(server, kind):
    plain = WAN.but(weight_dtype="fp8_e4m3fn")
    if kind == "missing":  # Stock leaves this weight uninitialised, and text alone never reads it.
        weights = load_file(server.models / server.file("wan-i2v-small"))
        del weights["blocks.0.cross_attn.k_img.weight"]
        save_file(weights, server.models / "diffusion_models/missing.safetensors")
        plain = WAN.but(family="wan-i2v-small", file="diffusion_models/missing.safetensors")
    elif kind != "fp8":
        plain = quantised(server, kind, WAN)
    patched = plain.but(lora=0.8, model=with_node("ModelSamplingSD3", shift=2.0))
    for workflow in (patched, patched.but(lora=0.3), hooked(patched) if kind == "fp8" else plain):
        server.latent(server.graph(workflow))
        assert server.sample(plain, STOCK, devices("cpu")).isfinite().all()


@pytest.mark.older
@pytest.mark.parametrize(
    ("kind", "split"),
    [
        ("Q8_0", ULYSSES),
        *(pytest.param(*case, marks=full) for case in [("Q4_K", CFG), ("Q6_K", tp(3))]),
        *(pytest.param(*case, marks=full) for case in [("BF16", ULYSSES), ("F16", ULYSSES)]),
    ],
    ids=str,
)
def test_a_model_from_the_gguf_pack_with_a_lora(server, kind, split):
    in_gguf, dequantised = gguf_pair(server, WAN.but(lora=0.8), kind)
    workflow = by_gguf_pack(in_gguf)
    # The pack's own run comes first, and leaves its LoRA on the model.
    assert relative_error(server.stock(workflow), server.stock(dequantised)) < TOLERANCE
    assert server.error(workflow, STOCK, LAST, split) < TOLERANCE
    assert server.status()["run"]["model"] == in_gguf.file.partition("/")[2]
    assert "dequant_dtype" not in (server.status()["run"]["warning"] or "")
    plain = server.sample(by_gguf_pack(in_gguf.but(lora=None)), STOCK, LAST, split)
    assert relative_error(plain, server.stock(dequantised.but(lora=None))) < TOLERANCE


@full
def test_a_unet_from_the_gguf_pack_with_its_reshaped_convolutions(server):
    in_gguf, dequantised = gguf_pair(server, workflow_of("sd15-small", lora=0.8), "Q4_K")
    workflow = by_gguf_pack(in_gguf)
    assert relative_error(server.stock(workflow), server.stock(dequantised)) < TOLERANCE
    assert server.error(workflow, STOCK, LAST, tp(2)) < TOLERANCE
    check_split(server)


@full
def test_the_weights_tell_apart_gguf_files_of_one_size(server):
    """Wan 2.2 comes as two such files. Here the workflow names neither."""
    for in_gguf, dequantised in [gguf_pair(server, WAN, "Q8_0", seed) for seed in (0, 1)]:
        ours = server.sample(by_gguf_pack(in_gguf, hides_name=True), STOCK, LAST, ULYSSES)
        assert relative_error(ours, server.stock(dequantised)) < TOLERANCE
        check_split(server)


@full
def test_the_gguf_packs_choice_of_16_bits_is_not_dropped_silently(server):
    workflow = by_gguf_pack(gguf_pair(server, WAN, "Q8_0")[0], dequant_dtype="bfloat16")
    server.sample(workflow, STOCK, LAST, ULYSSES)
    assert "do not follow dequant_dtype of PackGgufLoader" in server.status()["run"]["warning"]


@full
def test_nodes_that_read_the_guarded_weights(server):
    """A merge sends them to other workers, and ModelSave writes them with their LoRAs."""
    other = server.file(WAN.family, "other wan", seed=1)

    def merged(graph, model):
        ours = any(node["class_type"].startswith("Distri") for node in graph.nodes.values())
        second = server._add_model(graph, WAN.but(file=other), [] if ours else None)
        return graph.add("ModelMergeSimple", model1=model, model2=second, ratio=0.6)

    assert server.error(WAN.but(model=merged), ULYSSES) < TOLERANCE
    saved = []
    for split in (None, []):
        graph = Graph()
        model = server._add_model(graph, WAN.but(lora=0.8), split)
        graph.add("ModelSave", model=model, filename_prefix=f"saved/{split is None}")
        server.run(graph)
        saved.append(load_file(next(server.base.glob(f"output/saved/{split is None}*"))))
    stock, ours = ({key: value.float() for key, value in each.items()} for each in saved)
    assert stock.keys() == ours.keys()
    assert max(relative_error(ours[key], stock[key]) for key in stock) < 2e-3
