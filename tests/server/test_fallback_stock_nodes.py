"""Under Auto, each stock node that the Set nodes refuse gives stock's result."""

import re

import pytest

from environment import ROOT
from support import features
from support.controlnet_workflows import with_reference
from support.features import SD3, SD15, with_node
from support.tolerance import TOLERANCE, relative_error
from support.workflows import FALLS_BACK, LAST, STOCK, auto, workflow_of

FLUX2 = workflow_of("flux2-small", shape=(1, 128, 5, 3))
SQUARE = SD15.but(shape=(1, 4, 16, 16))
_LORA = {"lora_name": f"{SD3.family}.safetensors", "strength_model": 0.8}


def _bypass_lora(graph, model):
    clip = graph.add("StandIn", kind="CLIP", asker="")
    return graph.add("LoraLoaderBypass", model=model, clip=clip, strength_clip=0.0, **_LORA)


def _supir(graph, model):
    inputs = {"strength_start": 1.0, "strength_end": 0.5, "restore_cfg": 0.0}
    return graph.add(
        "SUPIRApply",
        model=model,
        model_patch=graph.add("SmallSupir"),
        vae=graph.add("StandIn", kind="VAE", asker="SUPIRApply"),
        image=features.picture(graph, SD15, "image"),
        restore_cfg_s_tmin=0.05,
        **inputs,
    )


_TILES = {"tile_size": 32, "swap_size": 2, "max_depth": 0, "scale_depth": False}
CASES = {
    "SelfAttentionGuidance": (
        SQUARE,
        with_node("SelfAttentionGuidance", scale=3.0, blur_sigma=2.0),
    ),
    "TomePatchModel": (SQUARE, with_node("TomePatchModel", ratio=0.5)),
    "HyperTile": (SQUARE, with_node("HyperTile", **_TILES)),
    "FluxKVCache": (with_reference(FLUX2).but(sampler=(("cfg", 1.0),)), with_node("FluxKVCache")),
    "LoraLoaderBypass": (SD3, _bypass_lora),
    "LoraLoaderBypassModelOnly": (SD3, with_node("LoraLoaderBypassModelOnly", **_LORA)),
    "SUPIRApply": (SD15, _supir),
}


def test_each_refused_node_has_a_case():
    text = (ROOT / "docs/workflows.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| Refused[^|]*\|([^|]*)\|", text, re.MULTILINE)
    # The trainer gives no MODEL to sample with, so its test is in test_fallback.py.
    assert set(re.findall("`([^`]+)`", "".join(rows))) <= {*CASES, "TrainLoraNode"}


def cases():
    for node in CASES:
        for name, order in (("after", [STOCK]), ("before", [STOCK, LAST]), ("our loader", [])):
            is_cheap = (node, name) == ("LoraLoaderBypassModelOnly", "after")
            marks = [] if is_cheap else [pytest.mark.full, pytest.mark.older]
            yield pytest.param(node, order, id=f"{node}, {name}", marks=marks)


@pytest.mark.parametrize(("node", "order"), [*cases()])
def test_a_refused_node_equals_stock_under_auto(server, hardware, node, order):
    hardware(1, 1)
    plain, add_node = CASES[node]
    workflow = plain.but(model=add_node)
    server.needs_nodes_of(workflow)
    server.lora(SD3.family)
    assert relative_error(server.stock(workflow), server.stock(plain)) > 10 * TOLERANCE
    assert server.error(workflow, FALLS_BACK, *order, auto()) < TOLERANCE
    run = server.status()["run"]
    assert run["plan"] == "stock ComfyUI" and node in run["reason"]
    assert server.error(plain, *order, auto()) < TOLERANCE
    assert len(server.last_reports()) == 2
