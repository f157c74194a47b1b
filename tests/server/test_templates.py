"""The templates' API workflows on small models, and the script that runs one."""

import itertools
import json
import socket
import subprocess
import sys

import pytest
from PIL import Image

from comfy_server import Graph, PromptFailed
from environment import ROOT
from support.server import TELLS_FILES
from support.templates import (
    FOLDER,
    NAMES,
    SMALL,
    api_workflow,
    ids_of,
    is_model_file,
    shrunk,
    template,
)

_seeds = itertools.count(1)  # a new one makes ComfyUI sample again


def test_the_template_browser_lists_each_template_once_and_each_has_an_api_workflow(server):
    listed = server.request("/workflow_templates")["my-distri.v2"]
    exported = [path.stem for path in (FOLDER / "api").iterdir()]
    assert sorted(listed) == sorted(exported) == sorted(SMALL)


@pytest.mark.skipif(not TELLS_FILES, reason="an older ComfyUI's nodes lack some optional inputs")
@pytest.mark.parametrize("name", NAMES)
def test_api_workflow_has_the_values_and_links_of_its_template_and_the_nodes_take_them(
    server, name
):
    workflow, expected = template(name), api_workflow(name)
    sources = {link[0]: [str(link[1]), link[2]] for link in workflow["links"]}
    (note,) = [node for node in workflow["nodes"] if node["type"] == "MarkdownNote"]
    workflow["nodes"].remove(note)
    assert {str(node["id"]): node["type"] for node in workflow["nodes"]} == {
        key: node["class_type"] for key, node in expected.items()
    }
    for node in workflow["nodes"]:
        inputs, known = expected[str(node["id"])]["inputs"], server.nodes[node["type"]]["input"]
        specs = known["required"] | known.get("optional", {})
        links = {slot["name"]: sources[slot["link"]] for slot in node["inputs"] if slot["link"]}
        values = {key: value for key, value in inputs.items() if key not in links}
        assert links.items() <= inputs.items() and known["required"].keys() <= inputs.keys()
        if node["type"].startswith("Distri"):
            assert specs.keys() == inputs.keys()
        saved = [value for value in node["widgets_values"] if value not in ("randomize", "image")]
        assert saved == [values[key] for key in specs if key in values]
        for key, value in values.items():
            kind, options = (*specs[key], {})[:2]
            if kind in ("INT", "FLOAT"):
                assert options["min"] <= value <= options["max"]
            elif is_model_file(value) or key == "image":
                assert isinstance(kind, list) or kind == "COMBO"
            elif isinstance(kind, list) or kind == "COMBO":
                assert value in options.get("options", kind)
    word = "**exact**" if SMALL[name].exact else "**approximate**"
    assert word in note["widgets_values"][0].lower()


QUICK = ("sdxl_patch_parallel", "wan_cfg_parallel")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.full) for name in NAMES]
)
def test_api_workflow_runs_and_is_split_as_it_says(server, name):
    small, graph = SMALL[name], shrunk(server, name)
    if ids_of(graph.nodes, "UNETLoader") and not TELLS_FILES:
        pytest.skip("an older ComfyUI's loaders do not tell a model's file")
    inputs = {key: node["inputs"] for key, node in graph.nodes.items()}
    (sampler,) = [key for key in inputs if "latent_image" in inputs[key]]
    (decoder,) = set(ids_of(graph.nodes, "VAEDecode")) - set(ids_of(graph.nodes, "Audio"))
    for values in inputs.values():
        values |= dict.fromkeys(values.keys() & {"seed", "noise_seed"}, next(_seeds))
    latent = graph.add("ReportsAfter", latent=[sampler, 0])
    graph.add("DescribeResult", latent=latent, images=[decoder, 0])
    outputs = server.run(graph, timeout=600)

    (result,), saved = outputs["described"], outputs["images"]
    assert result["finite"] and result["spread"] > 0.01
    assert (graph.nodes[decoder]["class_type"] == "DistriVAEDecode") == (small.length > 1)
    assert result["shape"] == [small.pictures * small.length, small.height, small.width, 3]
    suffix = ".mp4" if small.length > 1 else ".png"
    assert [server.output_path(file).suffix for file in saved] == [suffix] * small.pictures

    run, reports = server.request("/distri/status")["run"], outputs["reports"]
    assert run["exact"] == small.exact and len(run["steps"]) == small.steps
    assert run["model"].endswith(".gguf") == ("gguf" in name)
    if name == "auto_parallel":
        assert run["reason"]
    else:
        assert {axis: n for axis, n in run["degrees"].items() if n > 1} == small.degrees
        assert len(reports) == 2
    for report in reports:
        assert report["exact"] and not report["unsplit"]
        assert bool(report["stale"]) == ("patch" in small.degrees)
        assert bool(report.get("streamed_bytes")) == name.endswith("offload")
        assert ("teacache" in (report["cache"] or "")) == name.endswith("cache")


@pytest.mark.older
def test_the_loader_takes_a_name_without_its_folder_unless_two_models_have_it(server):
    def loading(name):
        graph = Graph()
        model = graph.add("DistriLoadModel", model_name=name, weight_dtype="default")
        graph.add("PreviewAny", source=model)
        return graph

    listed = server.file("wan-small", "twice")
    assert "RemotePatcher" in server.run(loading("twice.safetensors"))["text"][0]
    namesake = server.models / "checkpoints/twice.safetensors"
    namesake.touch()
    with pytest.raises(PromptFailed, match=f"Choose checkpoints/twice.safetensors or {listed}"):
        server.run(loading("twice.safetensors"))
    namesake.unlink()


def run_script(address, *arguments):
    """-S hides the environment's packages."""
    command = [sys.executable, "-S", ROOT / "scripts/run_workflow.py", "--server", address]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=600)


@pytest.fixture
def small_api_workflow(server, tmp_path):
    """It still names the real checkpoint."""
    nodes = shrunk(server, "sdxl_patch_parallel").nodes
    nodes["1"] = api_workflow("sdxl_patch_parallel")["1"]
    (tmp_path / "small.json").write_text(json.dumps(nodes))
    return tmp_path / "small.json"


@pytest.mark.full
def test_script_runs_an_api_workflow_with_other_inputs(server, small_api_workflow, tmp_path):
    settings = [f"model_name={server.file('sdxl-small')}", "mode=sync", "4.width=48", "2.text=1"]
    options = [f"--set={setting}" for setting in settings]
    done = run_script(server.url, small_api_workflow, "--out", tmp_path / "new", *options)
    assert done.returncode == 0, done.stderr
    (picture,) = (tmp_path / "new").iterdir()
    assert Image.open(picture).size == (48, 64)
    assert done.stdout.splitlines()[:2] == [  # a warning may follow, as measured speeds have it
        f"Saved {picture}",
        "Plan: patch parallel 2 (sync) on cpu, cpu (exact)",
    ]


def test_script_fails_when_comfyui_refuses_some_outputs(server, tmp_path):
    graph = Graph()
    picture = graph.add("EmptyImage", width=8, height=8, batch_size=1, color=0)
    graph.add("SaveImage", images=picture, filename_prefix="kept")
    refused = graph.add("EmptyImage", width=-8, height=8, batch_size=1, color=0)
    graph.add("SaveImage", images=refused, filename_prefix="refused")
    (tmp_path / "two.json").write_text(json.dumps(graph.nodes))
    done = run_script(server.url, tmp_path / "two.json", "--out", tmp_path / "new")
    assert done.returncode == 1 and len(list((tmp_path / "new").glob("kept*"))) == 1
    assert "others: node 4 (SaveImage)" in done.stderr
    assert "node 3 (EmptyImage): Value -8 smaller than min" in done.stderr


@pytest.mark.full
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([], "node 1 (DistriLoadModel): Custom validation failed"),
        (["model_name={misfit}"], "Node 5 (DistriPatchParallelSampler) failed: "),
        (["text=a cat"], "with one of 2.text, 3.text."),
        (["colour=red"], "with one of 1.model_name, "),
        (["steps=many"], "steps takes a value such as 6."),
    ],
)
def test_script_says_what_is_wrong(server, small_api_workflow, tmp_path, settings, message):
    misfit = server.file("sd15-small")  # It cannot take the prompts, which are made for SDXL.
    options = [f"--set={text}".format(misfit=misfit) for text in settings]
    done = run_script(server.url, small_api_workflow, "--out", tmp_path, *options)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.full
@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("api/auto_parallel.json", "Start ComfyUI"),
        ("auto_parallel.json", "not in the API's format"),
        ("absent.json", "Cannot read"),
    ],
)
def test_script_without_a_server_or_an_api_workflow(file, message):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and does not listen
        done = run_script(f"127.0.0.1:{ours.getsockname()[1]}", FOLDER / file)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr
