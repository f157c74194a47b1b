"""The nodes and routes of each release are still there, and the files that it wrote still open."""

import json
import urllib.error

import pytest

from support.releases import RELEASES, WAN, breaches, nodes_of, recorded, routes_of
from support.server import TELLS_FILES
from support.tolerance import TOLERANCE
from support.workflows import auto, devices

WORKFLOWS = [
    pytest.param(forms, id=f"{release}-{name}")
    for release in RELEASES
    for name, forms in recorded(release, "workflows").items()
]
needs_current_nodes = pytest.mark.skipif(
    not TELLS_FILES, reason="an older ComfyUI's nodes lack some optional inputs"
)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(("part", "describe"), [("nodes", nodes_of), ("routes", routes_of)])
@pytest.mark.quick
def test_the_released_nodes_and_routes_are_kept(server, release, part, describe):
    released = recorded(release, "interface")[part]
    assert released and list(breaches(released, describe(server), (part,))) == []


@needs_current_nodes
@pytest.mark.parametrize("forms", WORKFLOWS)
@pytest.mark.quick
def test_a_released_workflow_opens_with_the_same_values_and_links(server, forms):
    """The page deals a node's saved values out to its widgets in their present order."""
    sources = {link[0]: [str(link[1]), link[2]] for link in forms["ui"]["links"]}
    for key, node in forms["ui"]["nodes"].items():
        known, expected = server.nodes[node["type"]]["input"], forms["api"][key]["inputs"]
        specs = known["required"] | known.get("optional", {})
        links = {name: sources[link] for name, link in node["inputs"].items() if link}
        widgets = [name for name in specs if name not in node["inputs"]]
        saved = [value for value in node["widgets_values"] if value not in ("randomize", "image")]
        assert links | dict(zip(widgets, saved, strict=False)) == expected


@needs_current_nodes
@pytest.mark.parametrize("forms", WORKFLOWS)
@pytest.mark.quick
def test_comfyui_misses_only_the_files_of_a_released_api_workflow(server, forms):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        server.request("/prompt", {"prompt": forms["api"]})
    errors = json.loads(refusal.value.read())["node_errors"]
    assert "DistriLoadModel" in [node["class_type"] for node in errors.values()]
    for key, node in errors.items():
        assert "Load" in node["class_type"], node
        for error in node["errors"]:
            assert error["type"] in ("value_not_in_list", "custom_validation_failed"), error
            value = forms["api"][key]["inputs"][error["extra_info"]["input_name"]]
            is_a_file = value.endswith((".safetensors", ".png"))
            assert is_a_file or ".safetensors" in error["details"], error


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.quick
def test_released_measurements_are_used_and_not_made_again(server, release):
    machine = server.request("/testing/server")["machine"]
    kept = {key.format(**machine): entry for key, entry in recorded(release, "measured").items()}
    # A link's figures hold for one transport, and CPU workers have since moved to shared memory.
    kept |= {key.replace("any transport", "shared memory"): entry for key, entry in kept.items()}
    file = server.base / "user" / "distri" / "measured.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    earlier = file.read_text() if file.exists() else "{}"
    file.write_text(json.dumps(kept))
    logged = len(server.log())
    try:
        for shares in ("1", "1, 1"):
            assert server.error(WAN, devices("cpu", shares=shares), auto()) < TOLERANCE
            assert server.status()["run"]["predicted_speedup"] > 0
        assert json.loads(file.read_text()) == kept
    finally:
        file.write_text(earlier)
    assert not {"measuring", "damaged,"} & set(server.log()[logged:].split())
