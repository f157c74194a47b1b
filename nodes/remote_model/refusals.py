"""Refuses, by its node's name, whatever the workers could not do as ComfyUI would."""

import inspect
from collections.abc import Collection, Container, Iterable
from functools import reduce
from typing import NoReturn

from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from torch import nn

from ...parallel_core.comfyui.source import RELOAD
from ...parallel_core.foreign_code import is_foreign
from ...parallel_core.plan import Plan
from .node_names import node_of, nodes_mentioning, nodes_of, running_node

_REMEDY = "Remove or bypass that node, or run this workflow without Distri's nodes."
# Classes and methods from these modules are no alteration. ComfyUI's own injections come and go
# with one patcher. This package replaces the denoiser's forward, so that code must stay within it.
_KNOWN_CODE = ("comfy.", "torch.nn.", f"{__package__}.")
OUR_HOOK = "distri"  # A forward pre-hook under this key is no alteration either.


class RefusedUnderAnyPlan(ValueError):
    """Not even one worker could honour this, so Auto need not try its smaller plans."""


def check_patcher(patcher: ModelPatcher, wants_patched_weights: bool) -> None:
    """Refuse the additions to a patcher that act on the host's model, which computes nothing."""
    for key, injections in patcher.injections.items():
        if key == "bypass_lora":
            refuse(f"the bypass LoRA of {nodes_mentioning('load_bypass_lora_for_models')}")
        refuse(f"the code that {nodes_of([i.inject for i in injections], key)} injects")
    for wrappers in patcher.weight_wrapper_patches.values():
        refuse(f"the weight wrappers of {nodes_of(wrappers, 'add_weight_wrapper')}")
    if patcher.additional_models.get("multigpu"):
        refuse(f"{nodes_mentioning('MultiGPU_WorkUnits')}, whose work Distri Auto Parallel does")
    if wants_patched_weights and patcher.patches:
        refuse(f"saving a model with its LoRAs or merges, as {running_node()} does")


def alterations(denoiser: nn.Module, known_classes: Collection[type] = ()) -> set[str]:
    """Name all that has been set on the denoiser's layers directly, and not through a patcher."""
    found = set()
    for name, layer in denoiser.named_modules(prefix="diffusion_model"):
        own = vars(layer)
        if not (type(layer).__module__.startswith(_KNOWN_CODE) or type(layer) in known_classes):
            found.add(f"{name}'s class to {type(layer).__name__}")
        if own.get("padding_mode", "zeros") != "zeros":
            found.add(f"{name}.padding_mode")
        if own["_forward_hooks"] or own["_forward_pre_hooks"].keys() - {OUR_HOOK}:
            found.add(f"{name}'s hooks")
        for method, value in own.items():
            if callable(value) and _is_other_method(layer, method, value):
                found.add(f"{name}.{method}")
    return found


def stock_layers(denoiser: nn.Module) -> set[str]:
    """Name the layers of torch's and of ComfyUI's models, in the words of `alterations`.

    A node may put one in the place of another, as an activation, and no weight would show that.
    """
    return {
        f"{name}'s class to {type(layer).__name__}"
        for name, layer in denoiser.named_modules(prefix="diffusion_model")
        if type(layer).__module__.startswith(("torch.nn.", "comfy.ldm."))
    }


def check_stock_layers(
    denoiser: nn.Module, at_load: set[str], object_patches: Collection[str]
) -> None:
    """Refuse a denoiser that has other `stock_layers` than `at_load`."""
    now = stock_layers(denoiser)
    if added := without_object_patches(now - at_load, object_patches):
        refuse_alteration(denoiser, min(added))
    if removed := without_object_patches(at_load - now, object_patches):
        path = min(removed).partition("'s ")[0]
        name = next(name for name in reversed(path.split(".")) if not name.isdigit())
        _refuse_to_follow(nodes_mentioning(name), f"removed or replaced {path}")


def check_own_methods(model: BaseModel, object_patches: Container[str]) -> None:
    """Refuse methods that a node has set on a loader's `model`. Ours is another object."""
    for name, value in vars(model).items():
        # How much memory ComfyUI expects changes no result.
        is_excused = name in object_patches or name == "memory_required"
        of_class = getattr(type(model), name, None)
        # A pack may have replaced the class's method, and another may have put that back.
        is_another = of_class is not None and getattr(value, "__func__", None) is not of_class
        if is_another and not is_excused and is_foreign(value):
            raise RefusedUnderAnyPlan(
                f"Distri's MODEL cannot follow {node_of(value, name)}, which has replaced "
                f"{type(model).__name__}.{name} in the loader's model itself. Put that node after "
                f"Distri's nodes or remove it, and {RELOAD}"
            )


def check_unaltered(
    model: BaseModel,
    at_load: set[str],
    object_patches: Collection[str] = (),
    known_classes: Collection[type] = (),
) -> None:
    """Refuse a model that has other `alterations` than those it had `at_load`.

    `object_patches` are the keys that some clone of a stock patcher has in force. They are excused.
    """
    check_own_methods(model, object_patches)
    changes = alterations(model.diffusion_model, known_classes) - at_load
    if changes := without_object_patches(changes, object_patches):
        refuse_alteration(model.diffusion_model, min(changes))


def without_object_patches(changes: set[str], keys: Iterable[str]) -> set[str]:
    """Leave out the `alterations` that lie at or within the object patches with these keys."""
    within = tuple(key + sign for key in keys for sign in ".'")
    return {change for change in changes if not f"{change}.".startswith(within)}


def refuse_alteration(denoiser: nn.Module, change: str) -> NoReturn:
    """`change` is one of the denoiser's `alterations`."""
    path, _, what = change.removeprefix("diffusion_model").partition("'s ")
    found = reduce(getattr, path.split(".")[1:], denoiser)
    if what == "hooks":
        node = nodes_of([*found._forward_hooks.values(), *found._forward_pre_hooks.values()])
    elif what and not is_foreign(found):
        node = nodes_mentioning(type(found).__name__)
    else:
        node = node_of(found, "__class__" if what else path.rpartition(".")[2])
    _refuse_to_follow(node, f"changed {change}")


def _refuse_to_follow(node: str, deed: str) -> NoReturn:
    raise RefusedUnderAnyPlan(
        f"The workers cannot follow {node}, which has {deed} in the loaded model "
        "itself. Remove that node and load the model anew, or run this workflow without "
        "Distri's nodes."
    )


def _is_other_method(layer: nn.Module, name: str, value: object) -> bool:
    of_class = getattr(type(layer), name, None)
    # Torch's own methods, but for the forward, only move or list weights.
    if not inspect.isfunction(of_class) or (name != "forward" and hasattr(nn.Module, name)):
        return False
    if getattr(value, "__func__", None) is of_class:  # ComfyUI undoes an object patch by this.
        return False
    return is_foreign(value) or not str(getattr(value, "__module__", "")).startswith(_KNOWN_CODE)


def check_override(override: object, plan: Plan) -> None:
    if plan.patch > 1 or plan.ring > 1:
        raise ValueError(
            f"The attention override of {node_of(override)} would see only some of the tokens "
            "under patch or ring parallel. Use Ulysses or tensor parallel, or bypass it."
        )


def refuse_model_patches(patches: Iterable[object], reason: str) -> NoReturn:
    """Refuse patches for what they are. Those that only a split is in the way of use `refuse`."""
    refuse_under_any_plan(f"the model patch of {nodes_of(patches)}: it {reason}")


def refuse_under_any_plan(subject: str) -> NoReturn:
    raise RefusedUnderAnyPlan(f"Distri does not support {subject}. {_REMEDY}")


def refuse_across_machines(patches: Iterable[object]) -> NoReturn:
    raise ValueError(
        f"The model patch of {nodes_of(patches)} is code, and only data travels between machines. "
        "Bypass that node, or keep to this machine's devices with Set Devices."
    )


def refuse(subject: str) -> NoReturn:
    raise ValueError(f"Distri does not support {subject}. {_REMEDY}")
