"""Walks every stock node that takes a MODEL and returns one, against the table in the docs."""

import fnmatch
import re

import pytest
import torch

from comfy_server import PromptFailed
from environment import ROOT
from support import features
from support.features import FLUX, SD3, SD15, SDXL, WAN
from support.server import NARROW_FLUX, TELLS_FILES
from support.tolerance import TOLERANCE
from support.workflows import CFG, LAST, STOCK, patch, tp, workflow_of

# The model that a node is made for, where the small SD3 will not do.
WORKFLOWS = {
    **dict.fromkeys(["Hyper*", "Tome*", "SelfAttentionG*", "Perturbed*", "UNet*", "SUPIR*"], SD15),
    **dict.fromkeys(["PatchModelAdd*", "NAG*", "ModelSamplingDiscrete", "ModelSamplingCon*"], SD15),
    **dict.fromkeys(["ModelSamplingStable*", "RescaleCFG", "Epsilon*", "Train*"], SD15),
    "FreeU*": SDXL,
    **dict.fromkeys(["Flux*", "ScaleROPE", "ModelSamplingFlux"], FLUX if NARROW_FLUX else SD3),
    # In stock ComfyUI too, the patches of these two take only one prompt at a time.
    "USO*": (FLUX if NARROW_FLUX else SD3).but(sampler=(("cfg", 1.0),)),
    "WanInfiniteTalk*": WAN.but(sampler=(("cfg", 1.0),)),
    **dict.fromkeys(["Wan*", "*ContextWindows*", "ARVideo*", "QwenImageDiff*", "ZImageFun*"], WAN),
    "Anima*": workflow_of("anima-small"),
}
_VALUES = {"ratio": 0.6, "q": 1.2, "cross_temporal": 1.2, "scale_x": 1.5, "strength_clip": 0.0}
_VALUES |= {"double_layers": "0", "layers": "1", "mode": "single_speaker", "steps": 1}
_VALUES |= {"dtype": "fp32", "width": 32, "height": 48, "length": 9}


def documented():
    """Each pattern of node ids in the docs' table, and whether those nodes are refused."""
    text = (ROOT / "docs/workflows.md").read_text(encoding="utf-8")
    table = text.partition("## Stock nodes")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (Equal|Refused)[^|]*\|([^|]*)\|", table, re.MULTILINE)
    return {name: kind for kind, names in rows for name in re.findall("`([^`]+)`", names)}


def lookup(table, node):
    return [value for pattern, value in table.items() if fnmatch.fnmatchcase(node, pattern)]


def model_nodes(server):
    return [
        name
        for name, node in server.nodes.items()
        if not node["python_module"].startswith("custom_nodes")
        and "MODEL" in node["output"]
        and any(kind == "MODEL" for kind, *_ in server.inputs_of(name).values())
    ]


def workflow_with(server, node):
    workflow = next(iter(lookup(WORKFLOWS, node)), SD3)
    other = server.file(workflow.family, name=f"other-{workflow.family}", seed=1).partition("/")[2]
    files = {"lora_name": server.lora(workflow.family), "hypernetwork_name": "small.pt"}

    def value(graph, model, name, kind, options=None):
        if name in files or name in _VALUES:
            return (files | _VALUES)[name]
        if name == "model2":
            return graph.add("UNETLoader", unet_name=other, weight_dtype="default")
        if kind == "MODEL":
            return graph.add("LikeTripoSplat", model=model) if "Tripo" in node else model
        if kind == "CONDITIONING":
            return server.prompt(graph, workflow, 3)
        if kind in ("IMAGE", "LATENT"):
            return features.picture(graph, workflow, kind.lower())
        if kind == "LATENT_OPERATION":
            return graph.add("LatentOperationTonemapReinhard", multiplier=1.0)
        if kind in ("INT", "FLOAT", "BOOLEAN", "STRING") or "default" in (options or {}):
            return options.get("default", "")
        if isinstance(kind, list) or kind == "COMBO":
            return (kind if isinstance(kind, list) else options["options"])[0]
        return graph.add("StandIn", kind=kind, asker=node)

    def add(graph, model):
        optional = server.nodes[node]["input"].get("optional", {})
        wanted = server.inputs_of(node) | {n: v for n, v in optional.items() if "image" in n}
        inputs = {name: value(graph, model, name, *entry) for name, entry in wanted.items()}
        return graph.add(node, **inputs)

    return workflow.but(model=add)


@pytest.fixture(autouse=True)
def hypernetwork(server):
    generator = torch.Generator().manual_seed(0)

    def layer(width):
        weight = torch.randn(width, width, generator=generator) / width**0.5
        return {"linear.0.weight": weight, "linear.0.bias": torch.zeros(width)}

    (server.models / "hypernetworks").mkdir(exist_ok=True)
    layers = {width: [layer(width), layer(width)] for width in (320, 768)}
    torch.save(layers, server.models / "hypernetworks/small.pt")


@pytest.mark.older
def test_the_table_has_each_node_once(server):
    table, nodes = documented(), model_nodes(server)
    assert {node: lookup(table, node) for node in nodes if len(lookup(table, node)) != 1} == {}
    if TELLS_FILES:  # an older ComfyUI lacks some, and has one more
        assert [name for name in table if not fnmatch.filter(nodes, name)] == ["TrainLoraNode"]


@pytest.mark.parametrize(
    ("split", "stride"),
    [
        pytest.param([patch(2)], 7, id="some"),
        pytest.param(
            [CFG, patch(2)], 1, id="cfg, patch", marks=[pytest.mark.full, pytest.mark.older]
        ),
        pytest.param([LAST, tp(3)], 1, id="before tp", marks=pytest.mark.full),
    ],
)
def test_each_node_equals_stock_or_is_refused_by_name(server, split, stride):
    table, found = documented(), {}
    nodes = sorted(model_nodes(server)[::stride], key=lambda node: str(lookup(WORKFLOWS, node)))
    for node in nodes:
        workflow = workflow_with(server, node)
        try:
            error = server.error(workflow, STOCK, *split)
            found[node] = "Equal" if error < TOLERANCE else f"off by {error}"
        except PromptFailed as failure:
            by_name = re.search(rf"Distri does not support .*\b{node}\b", str(failure))
            found[node] = "Refused" if by_name else str(failure)
    assert {n: found[n] for n in nodes if [found[n]] != lookup(table, n)} == {}
