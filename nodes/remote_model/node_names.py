"""Names the node that a patch or an option comes from, as the user's workflow shows it.

Only nodes of the running prompt are named, since only those can be bypassed. Of those whose code
holds a clue, the ones with the fewest calls before it are taken.
"""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from .node_code import Clue, clues_in, clues_in_pack, clues_to, definition_of, pack_of
from .running_prompt import Prompt, running_node_id, running_prompt, upstream

_TITLE_LENGTH = 80


def node_of(value: object, *words: str) -> str:
    return nodes_of([value], *words)


def nodes_of(values: Iterable[object], *words: str) -> str:
    """Name the nodes that have made these functions or objects, or else their packs.

    `words`, such as an option's key, are looked for where a value itself leads to no node.
    """
    prompt, names = running_prompt(), []
    for value in map(_unpacked, values):
        pack, clues = pack_of(value), clues_to(value)
        names += (
            _titles_with(clues, prompt)
            or _titles_with(set(words), prompt, pack)
            or ([f"the pack {pack}"] if pack else _packs_with(set(words), prompt))
            or [f"the node that uses {clue}" for clue in clues if isinstance(clue, str)]
        )
    return _either(names)


def nodes_mentioning(*words: str) -> str:
    """Name the nodes whose class is one of `words` or whose code has one, or else their packs."""
    prompt = running_prompt()
    return _either(_titles_with(set(words), prompt) or _packs_with(set(words), prompt))


def running_node() -> str:
    """Name the node that ComfyUI is executing."""
    prompt, node_id = running_prompt(), running_node_id()
    return _title(node_id, prompt) if node_id and node_id in prompt else "this node"


def title_and_id(node_id: str | None, usual_title: str) -> str:
    """Name a node so that it differs from others of its kind, whose titles are often the same."""
    title = _own_title(running_prompt().get(node_id or "", {})) or usual_title
    return f'"{title}" (#{node_id})' if node_id else f'"{title}"'


def origins(values: Iterable[object]) -> tuple[str, ...]:
    """The names of the outermost classes and functions that define these patches, each once."""
    definitions = map(definition_of, map(_unpacked, values))
    return tuple(dict.fromkeys(d.__qualname__.partition(".")[0] for d in definitions))


def _unpacked(value: object) -> object:
    """A patch may come as the last part of a tuple."""
    return value[-1] if isinstance(value, tuple) and value else value


def _either(names: Iterable[str]) -> str:
    return " or ".join(dict.fromkeys(names)) or "another node"


def _titles_with(clues: set[Clue], prompt: Prompt, pack: str | None = None) -> list[str]:
    """Search the nodes that feed the running one, and then all, as some act on every model."""
    for node_ids in (upstream(prompt, [running_node_id()]), prompt):
        distances = {}
        for node_id, node in _classes(prompt, node_ids).items():
            if prompt[node_id]["class_type"] in clues:
                distances[node_id] = 0
            elif clues and pack in (None, _pack_of_node(node)):
                known = clues_in(node)
                if found := [known[clue] for clue in clues if clue in known]:
                    distances[node_id] = min(found)
        if distances:
            nearest = min(distances.values())
            return [_title(i, prompt) for i in prompt if distances.get(i) == nearest]
    return []


def _packs_with(clues: set[Clue], prompt: Prompt) -> list[str]:
    packs = dict.fromkeys(map(_pack_of_node, _classes(prompt, prompt).values())) if clues else {}
    return [f"the pack {pack}" for pack in packs if pack and clues & clues_in_pack(pack)]


def _classes(prompt: Prompt, node_ids: Iterable[str]) -> dict[str, type]:
    """Return the classes of these nodes, less Distri's own, whose code mentions all it refuses."""
    known = getattr(sys.modules.get("nodes"), "NODE_CLASS_MAPPINGS", {})
    classes = {node_id: known.get(prompt[node_id].get("class_type")) for node_id in node_ids}
    ours = pack_of(node_of)
    return {i: node for i, node in classes.items() if node and _pack_of_node(node) != ours}


def _pack_of_node(node: type) -> str:
    """ComfyUI notes the module from which it has loaded a node. A stock node has no pack."""
    folder, _, name = getattr(node, "RELATIVE_PYTHON_MODULE", "").partition(".")
    return name if folder == "custom_nodes" else ""


def _title(node_id: str, prompt: Prompt) -> str:
    kind, title = prompt[node_id]["class_type"], _own_title(prompt[node_id])
    return f'"{title}" ({kind} #{node_id})' if title else kind


def _own_title(node: Mapping[str, Any]) -> str | None:
    """The page sends each node's title. A prompt that a script has written may have none."""
    meta = node.get("_meta")
    title = meta.get("title") if isinstance(meta, dict) else None
    if not isinstance(title, str) or not title.strip():
        return None
    line = " ".join(title.split())
    return f"{line[:_TITLE_LENGTH]}..." if len(line) > _TITLE_LENGTH else line
