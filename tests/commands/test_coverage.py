"""benchmarks/coverage.py tells each outcome apart, and docs/families.md has its current table."""

import json
import re
import subprocess
import sys

import pytest

from environment import ROOT, comfyui_has

pytestmark = pytest.mark.skipif(
    not comfyui_has("comfy_extras/nodes_flux.py", "FluxKVCache"), reason="needs later nodes"
)
BYPASSED = 4
FLUX = "flux1-dev.safetensors"


def coverage(*options):
    command = [sys.executable, ROOT / "benchmarks/coverage.py", *options]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def node(kind, *inputs, mode=0):
    return {"type": kind, "mode": mode, "inputs": [{"type": socket} for socket in inputs]}


def loader(file):
    return node("UNETLoader") | {"outputs": [{"type": "MODEL"}], "widgets_values": [file]}


def outcomes_by_template(printed):
    """Each name that `--list` prints, with the two headings above it."""
    found, headings = {}, {}
    for indent, label in re.findall(r"(?m)^( *)(\S.*?) +\d+ +[\d.]+% +\d+ +[\d.]+%$", printed):
        headings[len(indent)] = label
        if len(indent) == 4:
            found[label] = (headings[0], headings[2])
    return found


def test_each_outcome_is_told_from_the_nodes_that_would_run(tmp_path):
    written = ("split, by a written policy", "flux.model.Flux")
    no_model = ("set aside, as it samples no model", "API nodes, detectors, upscalers and the like")
    controlnet = ("QwenImageDiffsynthControlnet", "MODEL", "MODEL_PATCH")
    stateful = ("SUPIRApply", "MODEL", "MODEL_PATCH")
    cases = {
        "plain": ([loader(FLUX), node("KSampler", "MODEL")], written),
        "in_a_subgraph": ([node("outer")], written),
        "bypassed_subgraph": ([node("outer", mode=BYPASSED)], no_model),
        "api_only": ([node("SaveImage", "IMAGE")], no_model),
        "detector": ([loader("sam3.1_multiplex_fp16.safetensors")], no_model),
        "served_patch": ([loader(FLUX), node("SkipLayerGuidanceDiT", "MODEL")], written),
        "bypassed_patch": ([loader(FLUX), node(*stateful, mode=BYPASSED)], written),
        "stateful_patch": ([loader(FLUX), node(*stateful)], ("refused", "the node SUPIRApply")),
        "second_model": (
            [loader("qwen_image_fp8_e4m3fn.safetensors"), node(*controlnet)],
            ("split, by a written policy", "qwen_image.model.QwenImageTransformer2DModel"),
        ),
        "object_patch": (
            [loader(FLUX), node("FluxKVCache", "MODEL")],
            ("refused", "the node FluxKVCache"),
        ),
        "unserved_patch": (
            [loader(FLUX), node("FreeU", "MODEL")],
            ("gains nothing", "the node FreeU"),
        ),
        "no_written_policy": (
            [loader("mage_flow_int8_convrot.safetensors")],
            ("split, by an inferred policy", "mage_flow.model.MageFlowTransformer2DModel"),
        ),
        "unheard_of": ([loader(FLUX), loader("new.sft")], ("unknown file", "new.sft")),
        "later_node": ([loader(FLUX), node("NotYetWritten")], ("set aside as too new", FLUX)),
        "later_release": ([loader(FLUX)], ("set aside as too new", FLUX)),
    }
    subgraphs = [
        {"id": "outer", "nodes": [node("inner")]},
        {"id": "inner", "nodes": [loader(FLUX)]},
    ]
    entries = {name: {"name": name, "usage": 10} for name in cases}
    entries["plain"]["usage"], entries["later_release"]["minComfyUIVersion"] = 120, "99.0"
    (tmp_path / "index.json").write_text(json.dumps([{"templates": list(entries.values())}] * 2))
    for name, (nodes, _) in cases.items():
        graph = {"nodes": nodes, "definitions": {"subgraphs": subgraphs}}
        (tmp_path / f"{name}.json").write_text(json.dumps(graph))

    printed = coverage("--templates", tmp_path, "--list")
    assert outcomes_by_template(printed) == {name: case[1] for name, case in cases.items()}
    assert re.search(r"split in all +6 +60.0% +170 +81.0%", printed)


@pytest.mark.full
def test_the_docs_have_the_current_table():
    guide = (ROOT / "docs/families.md").read_text(encoding="utf-8").partition("## Coverage")[2]
    rows = re.findall(r"(?m)^(\S.*?) +(\d+) +[\d.]+% +\d+ +([\d.]+%)$", coverage())
    assert len(rows) == 8
    for outcome, count, usage in rows[:-1]:
        assert f"| {outcome.capitalize()} | {count} | {usage} |" in guide
