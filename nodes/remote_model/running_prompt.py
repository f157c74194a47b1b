"""Reads ComfyUI's queue for the prompt that it is executing, and the node that it has reached."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from comfy_execution.utils import get_executing_context

if TYPE_CHECKING:
    from server import PromptServer

# This is a workflow in the API's format, by the ids of its nodes.
Prompt = Mapping[str, Mapping[str, Any]]


class QueueItem(NamedTuple):
    """A prompt as ComfyUI's queue and history hold it."""

    id: str
    nodes: Prompt
    extra_data: Mapping[str, Any]
    outputs: Sequence[str]  # ComfyUI executes these nodes, and those that lead to them.

    @classmethod
    def of(cls, item: Sequence[Any]) -> "QueueItem":
        return cls(*item[1:5])


def server() -> "PromptServer | None":
    """ComfyUI's web server, or None where ComfyUI is used as a library."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def running_item() -> QueueItem | None:
    """Any thread may ask. There is none between prompts, or where ComfyUI is a library."""
    page = server()
    running = page.prompt_queue.get_current_queue_volatile()[0] if page else []
    return QueueItem.of(running[0]) if running else None


def running_prompt() -> Prompt:
    item = running_item()
    return item.nodes if item else {}


def running_prompt_id() -> str | None:
    item = running_item()
    return item.id if item else None


def running_node_id() -> str | None:
    context = get_executing_context()
    return context.node_id if context else None


def upstream(prompt: Prompt, node_ids: Iterable[str | None]) -> set[str]:
    """Return these nodes, and all nodes whose outputs lead to them."""
    found: set[str] = set()
    waiting = list(node_ids)
    while waiting:
        node_id = waiting.pop()
        if isinstance(node_id, str) and node_id in prompt and node_id not in found:
            found.add(node_id)
            waiting += [link[0] for link in links_into(prompt[node_id])]
    return found


def node_class(name: str) -> type | None:
    return sys.modules["nodes"].NODE_CLASS_MAPPINGS.get(name)


def output_types_of(node: Mapping[str, Any]) -> list[str]:
    return [*map(str, getattr(node_class(node["class_type"]), "RETURN_TYPES", ()))]


def links_into(node: Mapping[str, Any]) -> list[list[Any]]:
    """Each link is the id of the node that it comes from, and the index of that one's output."""
    return [link for link in node.get("inputs", {}).values() if isinstance(link, list) and link]
