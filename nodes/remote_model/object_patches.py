"""Sorts the object patches below `diffusion_model`: most go to the workers, some are refused."""

from types import MethodType

import comfy.utils
from comfy.model_patcher import ModelPatcher
from torch import nn

from ...parallel_core.comfyui.loader import seam_of
from . import refusals
from .layer_watch import LayerWatch
from .node_names import node_of, nodes_mentioning
from .replacement_pickling import holds_stock_layers, is_stock_denoiser

_ROOT = "diffusion_model"
_OUTER_FORWARD = f"{_ROOT}.forward"


def take_for_workers(patcher: ModelPatcher) -> dict[str, object]:
    """Return the patches that the workers apply, by their paths within the denoiser.

    ComfyUI has just applied all of them to the host's model. Plain values stay there too, as the
    code around the denoiser may read them. Code is taken off again, since it would run in traces
    or take the seam's place.
    """
    denoiser = patcher.object_patches_backup.get(_ROOT, patcher.model.diffusion_model)
    inside = {key: value for key, value in patcher.object_patches.items() if _is_inside(key)}
    if _OUTER_FORWARD in inside and seam_of(denoiser) != "forward":
        del inside[_OUTER_FORWARD]  # It runs in the host, on its way to the seam.
    LayerWatch.of(denoiser).object_patches = patcher.object_patches_backup
    # A later patch may lie within an earlier one, so the later ones go first.
    for key in reversed(inside):
        if callable(inside[key]) and key in patcher.object_patches_backup:
            _take_off(patcher, key)
    for key, value in inside.items():
        _check(patcher.model, key, value)
    return {key.removeprefix(f"{_ROOT}."): value for key, value in inside.items()}


def check_all(patcher: ModelPatcher) -> None:
    """Refuse now what `take_for_workers` would, before ComfyUI has applied any of them."""
    for key, value in patcher.object_patches.items():
        if _is_inside(key):
            _check(patcher.model, key, value)


def take_over_outer_forward(clone: ModelPatcher) -> None:
    """Have a forward that a node before ours has replaced get to our seam, and not to stock's."""
    denoiser, forward = clone.model.diffusion_model, clone.object_patches.get(_OUTER_FORWARD)
    if forward is None or seam_of(denoiser) == "forward":
        return
    if isinstance(forward, MethodType) and is_stock_denoiser(forward.__self__):
        forward = clone.object_patches[_OUTER_FORWARD] = MethodType(forward.__func__, denoiser)
    if holds_stock_layers(forward):
        raise ValueError(
            f"The model's whole forward has been replaced by {node_of(forward)}, with code that "
            "calls the stock loader's copy of the model. Put that node after Distri's nodes."
        )


def _is_inside(key: str) -> bool:
    return key.partition(".")[0] == _ROOT


def _take_off(patcher: ModelPatcher, key: str) -> None:
    earlier = patcher.object_patches_backup.pop(key)
    owner, name = _place_of(patcher.model, key)
    if isinstance(earlier, MethodType) and earlier.__self__ is owner:
        delattr(owner, name)  # The method came from the class, which a pack may change later.
    else:
        comfy.utils.set_attr(patcher.model, key, earlier)


def _check(model: nn.Module, key: str, value: object) -> None:
    if key.endswith("default_ref_method") and value == "index_timestep_zero":
        refusals.refuse_under_any_plan(
            f"the key and value cache of {nodes_mentioning('FluxKVCache')}"
        )
    owner, name = _place_of(model, key)
    is_part = isinstance(owner, nn.Module) and any(
        name in table for table in (owner._modules, owner._parameters, owner._buffers)
    )
    # The workers place and cut the weights of the layers that the file has, by their classes.
    if is_part or name == "__class__":
        node = node_of(value, key, name)
        refusals.refuse_under_any_plan(
            f"the object patch of {node}, which replaces the layer or weight {key}"
        )


def _place_of(model: nn.Module, key: str) -> tuple[object, str]:
    path, _, name = key.rpartition(".")
    return comfy.utils.get_attr(model, path) if path else model, name
