"""Describes the public interface, and compares it with the recordings in `tests/releases/`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from comfy_server import PromptFailed
from environment import ROOT
from support.workflows import auto, devices, sequence, workflow_of

FOLDER = ROOT / "tests" / "releases"
RELEASES = sorted(path.name for path in FOLDER.iterdir())
# Saved workflows and calls give these by position, so new entries may come only at the end.
_ORDERED = ("inputs", "outputs", "parameters")
WAN = workflow_of("wan-small")


def recorded(release, name):
    return json.loads((FOLDER / release / f"{name}.json").read_text(encoding="utf-8"))


def python_interface(checkout):
    """Describe the library, the commands and the environment variables of a checkout."""
    command = [sys.executable, Path(__file__).with_name("python_interface.py"), checkout]
    printed = subprocess.check_output(command, text=True, timeout=600)
    return json.loads(printed.splitlines()[-1])


def nodes_of(server):
    """Describe the pack's nodes as the server offers them to the page."""
    return {
        name: {
            "display name": node["display_name"],
            "inputs": {
                key: _input(server, key, kind == "required", *node["input"][kind][key])
                for kind in ("required", "optional")
                for key in node["input_order"].get(kind, [])
            },
            "outputs": {
                title: {"type": kind}
                for title, kind in zip(node["output_name"], node["output"], strict=True)
            },
        }
        for name, node in server.nodes.items()
        if node["category"] == "Distri"
    }


def _input(server, name, required, kind, options):
    described = {"type": kind, "required": required}
    if isinstance(kind, list) or kind == "COMBO":
        choices = options.get("options", kind)
        if name == "model_name":
            described["type"] = "a choice among the model files"
        elif name in server.inputs_of("KSampler") and choices == _stock_choices(server, name):
            described["type"] = "a choice as in KSampler"
        else:
            described |= {"type": "COMBO", "choices": choices, "default": choices[0]}
    kept = ("default", "min", "max", "control_after_generate")
    return described | {key: options[key] for key in kept if key in options}


def _stock_choices(server, name):
    kind, options = server.inputs_of("KSampler")[name]
    return options.get("options", kind)


def routes_of(server):
    """Describe the pack's routes, and the status's keys once it has an error and a run to show."""
    with pytest.raises(PromptFailed, match="lists 2"):
        server.run(server.graph(WAN, [devices("cpu, cpu"), sequence(3)], reports=False))
    error = {"last_error": server.status()["last_error"]}  # A good run ends it.
    server.run(server.graph(WAN, [auto()], reports=False))
    server.run(server.graph(WAN, [sequence(2)], reports=False))
    routes = server.request("/testing/server")["routes"]
    described = {route: {} for route in routes if " /distri" in route}
    return described | {"GET /distri/status": keys_of(server.status() | error)}


def keys_of(value):
    """Return the nested keys of a JSON value. A list stands for its first item."""
    if isinstance(value, list):
        return keys_of(value[0]) if value else {}
    return {key: keys_of(item) for key, item in value.items()} if isinstance(value, dict) else {}


def breaches(old, new, path=()):
    """Yield a sentence for each way in which `new` would break a user of `old`.

    New keys, new choices, wider limits and optional entries at the end break nobody.
    """
    where, key = " > ".join(path), path[-1] if path else None
    if isinstance(old, dict):
        for name in old:
            if name in new:
                yield from breaches(old[name], new[name], (*path, name))
            else:
                yield f"{where}: {name} is gone"
        if key in _ORDERED and old.keys() <= new.keys() and list(new)[: len(old)] != list(old):
            yield f"{where}: the order was {list(old)}, and is {list(new)}"
        if key in ("inputs", "parameters", "flags"):
            for name in new.keys() - old.keys():
                if _is_required(new[name]):
                    yield f"{where}: {name} is new, and is not optional"
    elif not _still_serves(key, old, new):
        yield f"{where}: it was {old!r}, and is {new!r}"


def _is_required(entry):
    return entry.get("required", "default" not in entry and "var_" not in entry.get("kind", ""))


def _still_serves(key, old, new):
    if key == "choices":
        return [choice for choice in new if choice in old] == old
    if key == "min":
        return new <= old
    if key == "max":
        return new >= old
    return new == old
