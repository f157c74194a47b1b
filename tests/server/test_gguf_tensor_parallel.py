"""Tensor parallel on GGUF models. Each must equal stock on its dequantised weights."""

import pytest
import torch

import random_models
from comfy_server import PromptFailed
from support.adapters import adapter, with_lora
from support.gguf_models import gguf_pair
from support.tolerance import TOLERANCE, relative_error
from support.workflows import CFG, auto, offload, sequence, tp, workflow_of

full = pytest.mark.full
pytestmark = pytest.mark.keeps_models
FLUX = workflow_of("flux-small")
WITH_LORA = 2e-3


def error(server, workflow, kind, *split):
    quantised, dequantised = gguf_pair(server, workflow, kind)
    return relative_error(server.sample(quantised, *split), server.stock(dequantised))


def fraction_held(server, workflow, kind):
    """Return what the largest rank has held, as a part of the file."""
    size = (server.models / gguf_pair(server, workflow, kind)[0].file).stat().st_size
    return max(report["memory"]["held"] for report in server.last_reports()) / size


@pytest.mark.parametrize(
    ("kind", "degree"),
    [
        ("Q4_K", 3),  # Two of these ranks have one head, which is half a block.
        *(pytest.param(*case, marks=full) for case in [("Q8_0", 2), ("Q8_0", 3), ("Q4_K", 2)]),
    ],
)
def test_flux_equals_stock_and_is_cut(server, kind, degree):
    assert error(server, FLUX, kind, tp(degree)) < TOLERANCE
    assert server.status()["run"]["verified"] is True
    plain = fraction_held(server, FLUX, kind)
    assert plain < 0.62
    assert error(server, FLUX.but(lora=0.8), kind, tp(degree)) < WITH_LORA
    assert plain < fraction_held(server, FLUX, kind) < 0.7
    assert error(server, FLUX, kind, tp(degree)) < TOLERANCE


def with_adapter(server, kind):
    """Put it on a fused column, a fused row and a gathered layer."""
    flux, tensors = random_models.build(FLUX.family), {}
    for layer in ("linear1", "linear2", "modulation.lin"):
        name = f"single_blocks.0.{layer}"
        for part, tensor in adapter(kind, *flux.get_submodule(name).weight.shape).items():
            tensors[f"diffusion_model.{name}.{part}"] = tensor
    return FLUX.but(model=with_lora(server, f"{kind} for shards", tensors))


def check_changes_and_equals_stock(server, workflow):
    assert error(server, workflow, "Q4_K", tp(3)) < TOLERANCE
    changed, plain = (server.stock(gguf_pair(server, each, "Q4_K")[1]) for each in (workflow, FLUX))
    assert relative_error(changed, plain) > 0.003


@full
@pytest.mark.parametrize("kind", ["dora", "loha", "lokr", "oft", "diff", "set"])
def test_every_kind_of_adapter(server, kind):
    check_changes_and_equals_stock(server, with_adapter(server, kind))


@full
def test_lora_with_diffusers_names_lands_in_its_part_of_a_fused_weight(server):
    layers = {"single_transformer_blocks.0.attn.to_v": 512, "norm_out.linear": 1024}
    layers |= {"single_transformer_blocks.0.proj_mlp": 2048, "transformer_blocks.1.attn.to_k": 512}
    tensors = {}
    for name, outputs in layers.items():
        tensors[f"transformer.{name}.lora_A.weight"] = torch.randn(4, 512) * 0.1
        tensors[f"transformer.{name}.lora_B.weight"] = torch.randn(outputs, 4) * 0.1
    check_changes_and_equals_stock(server, FLUX.but(model=with_lora(server, "offsets", tensors)))


@full
def test_an_adapter_that_needs_other_ranks_channels_is_refused(server):
    workflow = with_adapter(server, "glora")
    graph = server.graph(gguf_pair(server, workflow.but(lora=0.8), "Q4_K")[0], [tp(3)])
    loras = [node for node in graph.nodes.values() if node["class_type"] == "LoraLoaderModelOnly"]
    for node, title in zip(loras, ("Harmless", "Mixing"), strict=True):
        node["_meta"] = {"title": title}
    message = r'from "Mixing" \([^)]*\) of the kind GLORA to single_blocks\.0\.linear2\.weight'
    with pytest.raises(PromptFailed, match=message):
        server.run(graph)
    assert '"Mixing"' in server.status()["last_error"]["message"]
    assert error(server, FLUX, "Q4_K", tp(3)) < TOLERANCE


@full
@pytest.mark.parametrize(
    ("family", "split"),
    [
        ("flux-small", [tp(3), offload(0)]),
        ("flux-small", [tp(2, micro_batches=2)]),
        ("flux-small", [tp(2), sequence(2)]),
        ("sd15-small", [tp(3)]),  # It has convolutions, and rows that begin inside blocks.
        ("wan-small", [tp(2), CFG]),
    ],
)
def test_other_models_and_plans(server, family, split):
    assert error(server, workflow_of(family, lora=0.8), "Q4_K", *split) < TOLERANCE
    assert all(report["traffic"]["exact"]["all_reduces"] for report in server.last_reports())


@full
def test_an_inferred_policy_cuts_the_blocks(server):
    humo = workflow_of("wan-humo-small", shape=(1, 16, 3, 10, 6), sampler=(("cfg", 1.0),), lora=0.8)
    assert error(server, humo, "Q4_K", tp(2)) < TOLERANCE
    assert server.status()["run"]["verified"] is True
    assert all(report["traffic"]["exact"]["all_reduces"] for report in server.last_reports())


@full
@pytest.mark.parametrize("family", ["flux-small", "sd15-small"])
def test_auto_cuts_the_weights_when_dequantising_is_most_of_the_work(server, hardware, family):
    """With slow memory and a free link, no other split of one prompt gains as much."""
    hardware(1, 1, link=1e13, matmul=1e14, convolution=1e14, attention=1e14, memory=1e8)
    assert error(server, workflow_of(family, sampler=(("cfg", 1.0),)), "Q4_K", auto()) < TOLERANCE
    assert server.status()["run"]["plan"] == "tensor parallel 2"
