"""Reads off a prompt which of Distri's nodes its results depend on.

The page leaves bypassed and muted nodes out of a prompt, but not those that lead to no output.
"""

from collections.abc import Collection

from ...parallel_core.runtime.host.status_keys import PromptUse
from .running_prompt import Prompt, QueueItem, links_into, node_class, output_types_of, upstream

DECODER = "DistriVAEDecode"
_LOADER = "DistriLoadModel"


def use_without_run(item: QueueItem, cached: Collection[str], has_succeeded: bool) -> PromptUse:
    """Tell why a prompt has ended without a run. ComfyUI had the `cached` nodes' outputs."""
    if not (ours := our_classes_in(item)):
        return "unused"
    needed = upstream(item.nodes, item.outputs).intersection(cached)
    if _depend_on_our_model(item.nodes, [key for key in needed if _holds_result(item, key)]):
        return "cached"
    if not has_succeeded:
        return "not_reached"
    # The model has gone unused: its sampler had no steps, or a switch has passed it by.
    return "decoded" if DECODER in ours else "unused"


def our_classes_in(item: QueueItem) -> set[str]:
    names = {item.nodes[key]["class_type"] for key in upstream(item.nodes, item.outputs)}
    return set(filter(is_our_class, names))


def is_our_class(name: str) -> bool:
    """Another pack's names may begin with Distri too."""
    return getattr(node_class(name), "CATEGORY", None) == "Distri"


def _holds_result(item: QueueItem, key: str) -> bool:
    """A node that only passes a model on may be cached although no sampler has run."""
    types = output_types_of(item.nodes[key])
    return key in item.outputs or not {"LATENT", "IMAGE"}.isdisjoint(types)


def _depend_on_our_model(prompt: Prompt, node_ids: list[str]) -> bool:
    """Of Distri Load Model's outputs only the first is ours. Its text encoder and VAE are stock."""
    names = {key: prompt[key]["class_type"] for key in upstream(prompt, node_ids)}
    if any(map(is_our_class, set(names.values()) - {_LOADER, DECODER})):
        return True
    models = [[key, 0] for key, name in names.items() if name == _LOADER]
    return any(link in models for key in names for link in links_into(prompt[key]))
