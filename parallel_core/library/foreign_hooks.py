"""Living beside diffusers' and accelerate's hooks, which replace `forward` as we do."""

from collections.abc import Iterable

from torch import nn

from ..policies.diffusers_parts import diffusers_hooks


def forward_name(model: nn.Module) -> str:
    """Model offload takes its hook off after each run, with all that wraps it. So go beneath."""
    return "_old_forward" if hasattr(model, "_old_forward") else "forward"


def layer_offload(layers: Iterable[nn.Module]) -> str | None:
    """The name of an offload that has hooked these layers."""
    hooked = [layer for layer in layers if "forward" in vars(layer)]
    if any("offload" in name for name in diffusers_hooks(hooked)):
        return "group offloading"
    hooks = (vars(layer).get("_hf_hook") for layer in hooked)
    return "sequential offload" if any(getattr(h, "offload", False) for h in hooks) else None


def check_order(model: nn.Module, replaces_layers: bool) -> None:
    if replaces_layers and (name := layer_offload(model.modules())):
        raise ValueError(
            f"This plan changes layers whose weights diffusers' {name} already manages. Enable "
            "that after parallelize, or pass resident_percent to parallelize in its place."
        )


def disturbed(name: str) -> ValueError:
    return ValueError(
        f"The model or its plan has changed under diffusers' {name}, whose hooks are entwined with "
        "parallelize's. Load it again, and go in this order: LoRAs, parallelize, offload. Or pass "
        "resident_percent to parallelize, which allows any order."
    )
