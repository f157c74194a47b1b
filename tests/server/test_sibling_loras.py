"""A LoRA of a sibling model, of which some layers have another shape, is applied as in stock."""

import pytest
import torch

import random_models
from comfy_server import PromptFailed
from support.features import WAN, hooked, with_node
from support.gguf_models import gguf_pair
from support.server import TELLS_FILES
from support.tolerance import TOLERANCE, relative_error
from support.workflows import CFG, LAST, STOCK, auto, offload, sequence, tp

full = pytest.mark.full
UNFIT = "blocks.1.self_attn.q.weight"


def with_lora(server, name, unfit=lambda name: name == UNFIT, workflow=WAN):
    layers = [
        (key, torch.empty(len(weight), 48) if unfit(key) else weight)
        for key, weight in random_models.build(WAN.family).named_parameters()
        if weight.ndim == 2
    ]
    path = random_models.write_lora(server.models / f"loras/{name}.safetensors", layers)
    lora = with_node("LoraLoaderModelOnly", lora_name=path.name, strength_model=0.8)
    return workflow.but(model=lambda graph, model: lora(graph, workflow.model(graph, model)))


def check_warned(server, times, layer=UNFIT):
    warning = f"A LoRA or merge has another shape for {layer}, and is skipped there"
    assert warning in server.status()["run"]["warning"]
    assert server.log().count(warning) == times


@pytest.mark.parametrize(
    "split",
    [
        [STOCK, LAST, sequence(2)],
        *(pytest.param(split, marks=full) for split in ([CFG], [tp(3)], [offload(0)])),
    ],
    ids=["ulysses", "cfg", "tp", "offload"],
)
def test_the_layer_is_skipped_with_a_warning_in_each_run(server, split):
    workflow = with_lora(server, "sibling")
    assert relative_error(server.stock(workflow), server.stock(WAN)) > 10 * TOLERANCE
    for times in (1, 2):
        assert server.error(workflow, *split) < TOLERANCE
        check_warned(server, times)
    assert server.error(WAN, *split) < TOLERANCE
    assert "LoRA" not in (server.status()["run"]["warning"] or "")


@full
def test_another_loras_patch_of_that_layer_stays(server):
    workflow = with_lora(server, "sibling", workflow=WAN.but(lora=0.5, weight_dtype="fp8_e4m3fn"))
    assert server.error(workflow, sequence(2)) < TOLERANCE


@full
@pytest.mark.parametrize("split", [sequence(2), tp(2)], ids=["ulysses", "tp"])
def test_on_a_gguf_model(server, split):
    in_gguf, dequantised = gguf_pair(server, with_lora(server, "sibling"), "Q8_0")
    assert relative_error(server.sample(in_gguf, split), server.stock(dequantised)) < TOLERANCE
    check_warned(server, 1)


@full
def test_as_a_hook(server):
    with_lora(server, "sibling")
    workflow = hooked(WAN.but(family="sibling")).but(family=WAN.family)
    assert server.error(workflow, sequence(2)) < TOLERANCE
    check_warned(server, 1)


@full
def test_a_merge_with_a_sibling_scales_the_layer_that_it_skips(server):
    name = server.file("wan22-small").partition("/")[2]

    def merged(graph, model):
        other = graph.add("UNETLoader", unet_name=name, weight_dtype="default")
        return graph.add("ModelMergeSimple", model1=model, model2=other, ratio=0.6)

    assert server.error(WAN.but(model=merged), tp(2)) < TOLERANCE
    assert "another shape for patch_embedding.weight, head.head.weight" in server.log()


@full
@pytest.mark.skipif(not TELLS_FILES, reason="this ComfyUI records no loader")
def test_a_lora_before_our_node_of_which_no_layer_fits(server):
    workflow = with_lora(server, "unfit", lambda _: True, WAN.but(lora=0.5))
    with pytest.raises(PromptFailed, match="LoraLoaderModelOnly has no layer in common"):
        server.sample(workflow, STOCK, LAST, sequence(2))


@full
@pytest.mark.parametrize("split", [[], [auto()]], ids=["one worker", "auto"])
@pytest.mark.parametrize("how", ["plain", "gguf", "with a patch", "hook"])
def test_a_lora_of_which_no_layer_fits_is_an_error(server, how, split):
    workflow = with_lora(server, "unfit", lambda _: True)
    if how == "gguf":
        workflow = gguf_pair(server, workflow, "Q8_0")[0]
    elif how == "with a patch":
        workflow = with_lora(
            server, "unfit", lambda _: True, WAN.but(model=with_node("AfterBlocks"))
        )
    elif how == "hook":
        workflow = hooked(WAN.but(family="unfit")).but(family=WAN.family)
    with pytest.raises(PromptFailed, match="no layer in common"):
        server.sample(workflow, *split)
