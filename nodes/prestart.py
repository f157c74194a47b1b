"""Starts the workers as a prompt begins, so that they are up by the time its text is encoded.

No model is loaded yet, so the devices are read off the prompt. A wrong guess costs a second start.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypedDict

import comfy.model_management

from ..parallel_core.hardware.selection import parse_devices
from ..parallel_core.plan import Plan
from .remote_model.host import HostServices
from .remote_model.settings import Settings


class PromptNode(TypedDict):
    class_type: str
    inputs: dict[str, Any]  # A widget has its value here, and a link is [node id, output index].


Prompt = dict[str, PromptNode]  # The keys are the nodes' ids.

# For each node's class name, this maps a degree of the plan to the widget that sets it.
DegreeWidgets = Mapping[str, Mapping[str, str]]


def start_workers(
    host: HostServices, prompt: Prompt, node_id: str | None, widgets: DegreeWidgets
) -> None:
    """Start workers for the chain of Set nodes that ends in `node_id`, if none follows it.

    A bad setting is ignored here, because its node reports it when it runs.
    """
    chains = (_chain(prompt, key)[1:] for key in prompt if _is_ours(prompt[key]))
    if node_id not in prompt or any(node_id in chain for chain in chains):
        return  # A later node may choose other devices.
    with suppress(ValueError):
        settings = _settings([prompt[key] for key in reversed(_chain(prompt, node_id))], widgets)
        host_device = comfy.model_management.get_torch_device()
        host.session.start_early(settings.devices_from(host_device, host.joined_devices()))


def _chain(prompt: Prompt, key: str | None) -> list[str]:
    """The id of a node, followed by those of the nodes that its model has come through."""
    chain = []
    while key is not None and key in prompt and key not in chain:
        chain.append(key)
        link = prompt[key].get("inputs", {}).get("model")
        key = str(link[0]) if isinstance(link, list) and link else None
    return chain


def _is_ours(node: PromptNode) -> bool:
    return str(node.get("class_type")).startswith("Distri")


def _settings(chain: list[PromptNode], widgets: DegreeWidgets) -> Settings:
    degrees: dict[str, Any] = {}
    devices: tuple[str, ...] = ()
    for node in filter(_is_ours, chain):
        kind, inputs = node["class_type"], node["inputs"]
        if any(isinstance(value, list) for name, value in inputs.items() if name != "model"):
            raise ValueError("A linked input has no value yet.")
        degrees |= {name: inputs[widget] for name, widget in widgets.get(kind, {}).items()}
        if kind == "DistriSetCFGParallel":
            degrees["cfg"] = 2 if inputs["enabled"] else 1
        elif kind == "DistriDevices":
            devices = parse_devices(inputs["devices"])
    return Settings(Plan(**degrees), devices)
