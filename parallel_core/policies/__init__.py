"""A model family is data: a policy that says which layers split how.

Policies name classes and import none, so a family that has moved cannot break the others.
"""

from torch import nn

from . import (
    comfy_flux,
    comfy_hunyuan,
    comfy_lumina,
    comfy_pixart,
    comfy_qwen,
    comfy_sd3,
    comfy_unet,
    comfy_wan,
    diffusers_flux,
    diffusers_hunyuan,
    diffusers_parts,
    diffusers_pixart,
    diffusers_unet,
    selftest,
)
from .policy import Policy

_FAMILIES = (
    *(comfy_flux, comfy_hunyuan, comfy_lumina, comfy_pixart, comfy_qwen, comfy_sd3),
    *(comfy_unet, comfy_wan),
    *(diffusers_flux, diffusers_hunyuan, diffusers_parts, diffusers_pixart, diffusers_unet),
    selftest,
)
BY_CLASS: dict[str, Policy] = {
    name: policy for family in _FAMILIES for policy in family.POLICIES for name in policy.classes
}


def policy_for(model: nn.Module) -> Policy | None:
    return BY_CLASS.get(f"{type(model).__module__}.{type(model).__qualname__}")
