"""Refuses, by name, whatever would act on the host's weightless model and so be lost."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import comfy.hooks
import torch

from ..parallel_core import nested
from ..parallel_core.nested import Inputs
from ..parallel_core.plan import Plan

_PLAIN = (torch.Tensor, torch.dtype, bool, int, float, str, type(None))


def check_denoiser(denoiser: Any) -> None:
    if hasattr(denoiser, "preprocess_text_embeds"):
        raise ValueError(
            f"{type(denoiser).__name__} runs some of its layers outside its forward, where the "
            "workers cannot follow. Use the stock loader for this model."
        )


def check_patcher(patcher: Any, wants_patched_weights: bool) -> None:
    check_options(patcher.model_options["transformer_options"])
    if patcher.force_cast_weights:
        _refuse("ModelComputeDtype")
    if inside := [key for key in patcher.object_patches if key.startswith("diffusion_model")]:
        _refuse(f"the model patch on {inside[0]} ({_name(patcher.object_patches[inside[0]])})")
    if patcher.injections:
        _refuse(f"bypass LoRAs and other injections ({', '.join(patcher.injections)})")
    if patcher.weight_wrapper_patches:
        _refuse("weight wrappers, which training nodes add")
    if any("torch.compile" in by_key for by_key in patcher.wrappers.values()):
        _refuse("TorchCompileModel")
    if wants_patched_weights and patcher.patches:
        _refuse("saving a model with its LoRAs or merges")


def check_conditioning(conds: dict[str, list[dict[str, Any]]]) -> None:
    for cond in (cond for row in conds.values() for cond in row):
        if cond.get("control") is not None:
            _refuse(f"ControlNets and T2I adapters ({type(cond['control']).__name__})")
        if cond.get("gligen") is not None:
            _refuse("GLIGEN")
        if (hooks := cond.get("hooks")) and hooks.get_type(comfy.hooks.EnumHookType.Weight):
            _refuse("hook LoRAs (an ordinary LoRA loader works)")


def check_options(options: dict[str, Any]) -> None:
    for kind in ("patches", "patches_replace"):
        for place, entries in options.get(kind, {}).items():
            if patches := nested.leaves(entries):
                _refuse(f"the model patch {_names(patches)} ({place})")


def check_override(override: Any, plan: Plan) -> None:
    if plan.patch > 1 or plan.ring > 1:
        raise ValueError(
            f"The attention override of {_name(override)} would see only some of the tokens under "
            "patch or ring parallel. Use Ulysses, tensor or CFG parallel, or bypass that node."
        )


@contextmanager
def unless_it_travels(override: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _refuse(f"the attention override of {_name(override)}, which cannot be pickled ({error})")


def check_inputs(inputs: Inputs) -> None:
    if inputs.get("control") is not None:
        _refuse("ControlNets and T2I adapters")
    for name, value in [*inputs["transformer_options"].items(), *inputs.items()]:
        if strange := [leaf for leaf in nested.leaves(value) if not isinstance(leaf, _PLAIN)]:
            _refuse(f"the model patch {_names(strange)} ({name})")


def _names(patches: Iterable[Any]) -> str:
    return ", ".join(dict.fromkeys(map(_name, patches)))


def _name(patch: Any) -> str:
    """A patch is nearly always defined inside its node's class, which is what the user knows."""
    patch = getattr(patch, "func", patch)
    return getattr(patch, "__qualname__", type(patch).__qualname__).partition(".")[0]


def _refuse(subject: str) -> NoReturn:
    raise ValueError(
        f"Distri does not support {subject}. "
        "Remove or bypass that node, or use the stock loader for this workflow."
    )
