"""What the pack does with an official template, by its own policies and refusals.

No model's file is at hand. So each denoiser is its real class with no layers, and each node's
model patches are stand-ins, put where the node's code puts its own. The pack's checks judge those.
Where no policy is written, `inferred_classes.py` tells what inference does with the class.
"""

import asyncio
import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cache
from types import CodeType
from typing import Any

import torch
from packaging.version import Version
from torch import nn

import inferred_classes
import random_models
from official_templates import Node, Template, denoiser_of, takes
from workload import pack_module

_ONLY_IN_THE_PAGE = {"Note", "MarkdownNote", "Reroute", "PrimitiveNode"}
# Their patches keep state from call to call, which no stand-in would show.
_KEEP_STATE = {"SUPIRApply", "FluxKVCache"}


class Outcome(Enum):
    """A template with several models has the last of their outcomes, in this order."""

    WRITTEN = "split, by a written policy"
    INFERRED = "split, by an inferred policy"
    NO_GAIN = "gains nothing"
    REFUSED = "refused"
    UNKNOWN = "unknown file"
    TOO_NEW = "set aside as too new"
    NO_MODEL = "set aside, as it samples no model"


@dataclass(frozen=True)
class Finding:
    """An outcome, and the model's class, the node or the file that it is owed to."""

    outcome: Outcome
    cause: str


def judge(template: Template) -> Finding:
    if not template.model_files:
        return Finding(Outcome.NO_MODEL, "API nodes, detectors, upscalers and the like")
    missing = {node["type"] for node in template.nodes} - {*_comfyui_nodes(), *_ONLY_IN_THE_PAGE}
    if missing or Version(template.needs_version) > comfyui_version():
        return Finding(Outcome.TOO_NEW, template.model_files[0])
    findings = (_judge_model(file, template.nodes) for file in template.model_files)
    return max(findings, key=lambda finding: list(Outcome).index(finding.outcome))


def comfyui_version() -> Version:
    random_models.import_comfy()
    return Version(importlib.import_module("comfyui_version").__version__)


def _judge_model(file: str, nodes: tuple[Node, ...]) -> Finding:
    if (name := denoiser_of(file)) is None:
        return Finding(Outcome.UNKNOWN, file)
    if (denoiser := _without_layers(name)) is None:
        return Finding(Outcome.TOO_NEW, file)
    family = name.removeprefix("comfy.ldm.")
    refusals = pack_module("nodes.remote_model.refusals")
    stateful = pack_module("parallel_core.policies.comfy_host").STATEFUL_METHODS
    if any(hasattr(denoiser, method) for method in stateful):
        return Finding(Outcome.REFUSED, family)

    sites: dict[str, str] = {}  # This maps each site of a model patch to a node that uses it.
    for node in (node for node in nodes if takes(node, "MODEL")):
        if node["type"] in _KEEP_STATE:
            return Finding(Outcome.REFUSED, f"the node {node['type']}")
        patcher = _patched_as_by(node, denoiser)
        options = patcher.model_options["transformer_options"]
        try:
            refusals.check_patcher(patcher, wants_patched_weights=False)
            _serialize(options)
        except ValueError:
            return Finding(Outcome.REFUSED, f"the node {node['type']}")
        used = [*options.get("patches", ()), *options.get("patches_replace", ())]
        if takes(node, "MODEL_PATCH"):  # It chooses its sites by the family of that second model.
            called = pack_module("nodes.remote_model.read_names").names_read_by(denoiser).options
            used = [site for site in used if site in called]
        sites |= dict.fromkeys(used, node["type"])

    policy = pack_module("parallel_core.policies").policy_for(denoiser)
    if policy is None and not inferred_classes.is_split(name):
        return Finding(Outcome.NO_GAIN, family)
    served = policy.sites(denoiser) if policy else {}  # An inferred policy serves no model patch.
    if unserved := sorted(sites.keys() - served.keys()):
        return Finding(Outcome.NO_GAIN, f"the node {sites[unserved[0]]}")
    return Finding(Outcome.WRITTEN if policy else Outcome.INFERRED, family)


def _without_layers(name: str) -> nn.Module | None:
    """Return an object of ComfyUI's class with this full name, or None if it has no such class."""
    module, _, class_name = name.rpartition(".")
    try:
        cls = getattr(importlib.import_module(module), class_name)
    except (ModuleNotFoundError, AttributeError):
        return None
    denoiser = cls.__new__(cls)
    nn.Module.__init__(denoiser)
    denoiser.num_heads = 1  # Anima's policy reads this for its sites.
    return denoiser


def _patched_as_by(node: Node, denoiser: nn.Module) -> Any:
    """Return a patcher with a stand-in for each model patch that the node's code can add."""
    from comfy.model_patcher import ModelPatcher

    cpu = torch.device("cpu")
    patcher, stand_in = ModelPatcher(denoiser, cpu, cpu), print
    words = _words_of(node["type"])
    for word in words:
        if word == "set_model_options_patch_replace":
            patcher.set_model_patch_replace(stand_in, "dit", "double_block", 0)
        elif word.startswith("set_model_") and word.endswith("_patch"):
            if word != "set_model_patch":
                getattr(patcher, word)(stand_in)
        elif word.endswith("_patch") and "set_model_patch" in words:  # The word names a site.
            patcher.set_model_patch(stand_in, word)
        elif word.startswith("diffusion_model."):
            patcher.add_object_patch(word, stand_in)
    return patcher


def _serialize(options: dict[str, Any]) -> None:
    """Pickle the model patches as a run does, which raises for those that cannot travel."""
    serializer = pack_module("parallel_core.runtime.patch_serializer").PatchSerializer()
    pickling = pack_module("nodes.remote_model.patch_pickling")
    pickling.serialize_patches(serializer, {"patches": options})


def _words_of(node_type: str) -> list[str]:
    """Return the names and the strings in a node's function, and in the functions inside it."""

    def words(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from words(constant)
            elif isinstance(constant, str):
                yield constant

    if (node := _comfyui_nodes().get(node_type)) is None:  # It is a reroute.
        return []
    return list(words((getattr(node, "execute", None) or getattr(node, node.FUNCTION)).__code__))


@cache
def _comfyui_nodes() -> dict[str, Any]:
    """Import ComfyUI's own nodes as its server does, and return their classes by name."""
    random_models.import_comfy()
    # ComfyUI's nodes put comfy/ on the path, where another `utils` would hide this package.
    importlib.import_module("utils.install_util")
    nodes = importlib.import_module("nodes")
    asyncio.run(nodes.init_extra_nodes(init_custom_nodes=False))
    return nodes.NODE_CLASS_MAPPINGS
