"""Leaves out the LoRA patches that stock ComfyUI would skip because their shape is another.

ComfyUI's own code decides that, in the host, on the meta device. So it takes no memory, and holds
for weights that are cut or stay quantised. Any other failure is left to the workers, who raise it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import comfy.lora
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...parallel_core import nested
from ...parallel_core.comfyui.lora import LoraPatch, Patches
from ...parallel_core.comfyui.rank_weights import KEY_PREFIX
from ...parallel_core.complaints import noting_complaints
from .node_names import nodes_mentioning

_ABOUT_SHAPES = re.compile("shape|size|dim", re.IGNORECASE)
_A_LORA = re.compile(r"\b[Aa] LoRA(?: or merge)?\b")
_WAYS_TO_PATCH = ("add_patches", "load_lora_for_models")
_LAYERS_NAMED = 5
# A model's layers have few shapes, so each pair of a weight's and a patch's is tried only once.
_trials: dict[str, torch.Size | None] = {}


class UnfitLora(ValueError):
    """A LoRA would do nothing. That is the workflow's mistake, so Auto does not get round it."""


class Addition(NamedTuple):
    """Says where one node's patches begin. Some nodes add theirs one layer at a time."""

    earlier: Mapping[str, int]  # Each weight had so many patches before.
    node: str | None


class Fitted(NamedTuple):
    """The patches that apply, and a warning for the user if some do not."""

    patches: Patches
    warnings: tuple[str, ...]


def fitted(patches: Patches, weights: Mapping[str, Tensor]) -> Fitted:
    """Return those of `patches` that stock would apply to `weights`.

    A weight keeps its row even if that is empty, as stock rounds such a weight anew.
    """
    rows, layers = {}, []
    for key in patches:
        if key in weights:  # Stock applies patches to parameters alone, though merges list buffers.
            rows[key], skipped, _ = _fitted_row(patches[key], weights[key].shape)
            if skipped:
                layers.append(key.removeprefix(KEY_PREFIX))
    if not layers:
        return Fitted(rows, ())
    named, others = ", ".join(layers[:_LAYERS_NAMED]), len(layers) - _LAYERS_NAMED
    named += f" and {others} more" if others > 0 else ""
    warning = (
        f"A LoRA or merge has another shape for {named}, and is skipped there. If the picture "
        "lacks its effect, use one that was made for this model"
    )
    return Fitted(rows, (warning,))


def patched_by_stock(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Leave out the parameters of layers that have inner ones, such as Wan's modulation tables.

    ComfyUI passes those over as it loads a model, though a merge lists them.
    """
    paths = {key: key.split(".")[:-1] for key in weights}
    outer = {tuple(path[:length]) for path in paths.values() for length in range(len(path))}
    return {key: weight for key, weight in weights.items() if tuple(paths[key]) not in outer}


def addition_to(patcher: ModelPatcher, node: str | None = None) -> Addition:
    return Addition({key: len(row) for key, row in patcher.patches.items()}, node)


def additions_of(stock: ModelPatcher) -> tuple[Addition, ...]:
    """A node adds its LoRA to a clone, so that is what a patcher has and its parent lacks."""
    links = reversed(list(pairwise(_ancestry(stock))))
    return tuple(addition_to(old) for new, old in links if new.patches_uuid != old.patches_uuid)


def check_each_lora_fits(
    patcher: ModelPatcher, additions: Sequence[Addition], weights: Mapping[str, Tensor]
) -> None:
    """Raise `UnfitLora` if no patch applies of all that one node has added."""
    for addition, later in pairwise([*additions, addition_to(patcher)]):
        spans = {key: (addition.earlier.get(key, 0), stop) for key, stop in later.earlier.items()}
        keys = [key for key, (start, stop) in spans.items() if start < stop and key in weights]
        rows = ((patcher.patches.get(key, []), *spans[key], weights[key].shape) for key in keys)
        if keys and not any(starmap(_any_fits, rows)):
            node = addition.node or nodes_mentioning(*_WAYS_TO_PATCH)
            raise no_layer_fits(patcher, f"The LoRA of {node}")


def with_node_named(message: str, patcher: ModelPatcher, additions: Sequence[Addition]) -> str:
    """If `message` tells of a LoRA, name the nodes that have patched the weight that it names."""
    if not (subject := _A_LORA.search(message)):
        return message
    words = set(re.findall(r"\w+(?:\.\w+)*", message))
    keys = [key for key in patcher.patches if {key, key.removeprefix(KEY_PREFIX)} & words]
    added = [
        (addition.node, str(getattr(patch[1], "name", "")).upper())
        for addition, later in pairwise([*additions, addition_to(patcher)])
        for key in keys
        for patch in patcher.patches[key][addition.earlier.get(key, 0) : later.earlier.get(key, 0)]
    ]
    nodes = [node for node, kind in added if kind in words] or [node for node, _ in added]
    names = dict.fromkeys(node or nodes_mentioning(*_WAYS_TO_PATCH) for node in nodes or [None])
    return f"{message[: subject.end()]} from {' or '.join(names)}{message[subject.end() :]}"


def no_layer_fits(patcher: ModelPatcher, subject: str) -> UnfitLora:
    return UnfitLora(
        f"{subject} has no layer in common with the model ({type(patcher.model).__name__}), by "
        "name and shape, so it would do nothing. Use one that was made for this model, or bypass "
        "the node."
    )


def _ancestry(patcher: ModelPatcher | None) -> Iterator[ModelPatcher]:
    while patcher is not None:
        yield patcher
        patcher = patcher.parent


def _any_fits(row: Sequence[LoraPatch], start: int, stop: int, shape: torch.Size) -> bool:
    shape = _fitted_row(row[:start], shape)[2]  # An earlier LoRA may have enlarged the weight.
    return any(_fitted_patch(patch, shape)[0] for patch in row[start:stop])


def _fitted_row(
    row: Sequence[LoraPatch], shape: torch.Size
) -> tuple[list[LoraPatch], bool, torch.Size]:
    """Return the patches that apply, whether any was skipped, and the weight's shape after all."""
    kept, has_skipped = [], False
    for patch in row:
        fitting, skips_inside, shape = _fitted_patch(patch, shape)
        has_skipped |= skips_inside or not fitting
        _, _, model_strength, offset, _ = patch
        if fitting:
            kept.append(fitting)
        elif model_strength != 1:  # Stock scales the weight before it finds that a merge is unfit.
            part = _meta(shape).narrow(*offset) if offset else _meta(shape)
            nothing = torch.zeros(()).expand(part.shape)
            kept.append((0.0, ("diff", (nothing,)), model_strength, offset, None))
    return kept, has_skipped, shape


def _fitted_patch(patch: LoraPatch, shape: torch.Size) -> tuple[LoraPatch | None, bool, torch.Size]:
    """Return the patch if it applies, whether it has lost a part, and the shape after it."""
    strength, value, model_strength, offset, function = patch
    tried, has_skipped = value, False
    if isinstance(value, list):  # A merge holds the other model's weight, and then its patches.
        row, has_skipped, other_shape = _fitted_row(value[1:], value[0][0].shape)
        patch = (strength, [value[0], *row], model_strength, offset, function)
        tried = ("diff", (_meta(other_shape),))
    after = _shape_after(tried, offset, shape)
    return (None, False, shape) if after is None else (patch, has_skipped, after)


def _shape_after(value: object, offset: object, shape: torch.Size) -> torch.Size | None:
    """Return the shape that a patch gives a weight, or None if ComfyUI would skip the patch."""
    parts = nested.leaves(getattr(value, "weights", value))
    # An alpha differs from layer to layer, and has no bearing on shapes.
    outline = [getattr(part, "shape", float if type(part) is float else part) for part in parts]
    key = repr((type(value), outline, offset, shape))
    if key not in _trials:
        _trials[key] = _try(value, offset, shape)
    return _trials[key]


def _try(value: object, offset: object, shape: torch.Size) -> torch.Size | None:
    with noting_complaints(are_logged=False) as complaints:
        try:
            after = comfy.lora.calculate_weight([(1.0, value, 1.0, offset, None)], _meta(shape), "")
        except Exception:  # Either stock would stop here too, or the meta device is the cause.
            return shape
    is_skipped = after.shape == shape and any(map(_ABOUT_SHAPES.search, complaints))
    return None if is_skipped else after.shape


def _meta(shape: torch.Size) -> Tensor:
    return torch.empty(shape, device="meta")
