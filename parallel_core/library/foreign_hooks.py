"""Lets `parallelize` coexist with diffusers' and accelerate's hooks on a model's `forward`."""

from collections.abc import Callable, Iterable

from torch import nn

from ..plan import Plan, micro_batches_of
from ..policies.diffusers_parts import diffusers_hooks


def forward_name(model: nn.Module) -> str:
    """The attribute that `parallelize` replaces.

    Model offload takes its hook off after each run, with all that wraps it. So we go beneath it.
    """
    return "_old_forward" if hasattr(model, "_old_forward") else "forward"


def layer_offload(layers: Iterable[nn.Module]) -> str | None:
    """The name of the offload that has hooked these layers, if one has."""
    hooked = [layer for layer in layers if "forward" in vars(layer)]
    if any("offload" in name for name in diffusers_hooks(hooked)):
        return "group offloading"
    hooks = (vars(layer).get("_hf_hook") for layer in hooked)
    return "sequential offload" if any(getattr(h, "offload", False) for h in hooks) else None


def has_other_forward(module: nn.Module) -> bool:
    """Whether `forward` is not the class's. A hook that is removed leaves the class's, bound."""
    return not _is_of_class(module, module.forward)


def replaced_forward(model: nn.Module, model_forward: Callable[..., object]) -> str | None:
    """Name a part of the model whose `forward` the script or one of its libraries has replaced."""
    if not _is_of_class(model, model_forward):
        return "the model's forward has been replaced"
    for name, module in model.named_modules():
        if module is not model and has_other_forward(module):
            return f"the forward of {name} has been replaced"
    return None


def _is_of_class(module: nn.Module, forward: Callable[..., object]) -> bool:
    return getattr(forward, "__func__", None) is type(module).forward


def check_order(model: nn.Module, replaces_layers: bool) -> None:
    if replaces_layers and (name := layer_offload(model.modules())):
        raise ValueError(
            f"This plan changes layers whose weights diffusers' {name} already manages. Enable "
            "that after parallelize, or pass resident_percent to parallelize in its place."
        )


def check_micro_batches(plan: Plan, offload: str | None) -> None:
    """Such an offload takes a block's weights away when the first micro-batch leaves the block."""
    if offload and micro_batches_of(plan) > 1:
        raise ValueError(
            f"micro_batches is {plan.micro_batches}, and diffusers' {offload} cannot serve them. "
            "Set it to 1, or pass resident_percent to parallelize in place of that offload."
        )


def disturbed(name: str) -> ValueError:
    return ValueError(
        f"The model or its plan has changed under diffusers' {name}, whose hooks are entwined with "
        "parallelize's. Load it again, and go in this order: LoRAs, parallelize, offload. Or pass "
        "resident_percent to parallelize, which allows any order."
    )
