"""A worker's side of work outside the forward, such as a text refiner that `extra_conds` calls."""

from typing import Any

import torch
from torch import nn

from .. import nested
from ..nested import Inputs
from ..overrides import Overrides
from . import input_objects


def casting_weights(denoiser: nn.Module) -> Overrides:
    """Have each layer take any dtype that a node chooses, as where ComfyUI pages weights."""
    overrides = Overrides()
    for layer in denoiser.modules():
        is_strict = isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
        if is_strict and not getattr(layer, "comfy_cast_weights", True):
            overrides.set(layer, "comfy_cast_weights", True)
    return overrides


def run_method(denoiser: nn.Module, path: str, args: list[Any], kwargs: Inputs) -> object:
    """Call the method at `path`, such as "preprocess_text_embeds" or "head.forward".

    Raises a ValueError if it changes its arguments or its layer, as the host would not see that.
    """
    layer_path, _, name = path.rpartition(".")
    layer, given = denoiser.get_submodule(layer_path), [args, kwargs]
    before, attributes = nested.map_tensors(torch.clone, given), dict(vars(layer))
    output = getattr(layer, name)(*input_objects.restored(args), **input_objects.restored(kwargs))
    has_new_state = any(attributes.get(key) is not value for key, value in vars(layer).items())
    if has_new_state or not _are_equal(before, given):
        raise ValueError(
            f"{type(denoiser).__name__}.{path} runs outside the model's forward and keeps state, "
            "which would stay in one worker. Run this workflow without Distri's nodes."
        )
    return input_objects.as_data(output)


def _are_equal(before: object, after: object) -> bool:
    pairs = zip(nested.tensors(before), nested.tensors(after), strict=True)
    same_spec = nested.tree_spec(before) == nested.tree_spec(after)
    return same_spec and all(a.isclose(b, 0, 0, equal_nan=True).all() for a, b in pairs)
