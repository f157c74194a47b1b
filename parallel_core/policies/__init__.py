"""A model family is data: a policy that says which layers split how.

Policies name classes and import none, so a family that has moved cannot break the others.
docs/policies.md says how to add one.
"""

from importlib import import_module

from torch import nn

from .inferred import ATTRIBUTE
from .policy import Policy, class_name

# Each of these modules has a tuple named `POLICIES`.
_FAMILIES = (
    "comfy_chroma",
    "comfy_controlnets",
    "comfy_cosmos",
    "comfy_flux",
    "comfy_hunyuan",
    "comfy_krea",
    "comfy_ltx",
    "comfy_lumina",
    "comfy_minimax",
    "comfy_pixart",
    "comfy_qwen",
    "comfy_sd3",
    "comfy_unet",
    "comfy_wan",
    "comfy_wan_variants",
    "diffusers_flux",
    "diffusers_hunyuan",
    "diffusers_parts",
    "diffusers_pixart",
    "diffusers_unet",
    "selftest",
)
BY_CLASS: dict[str, Policy] = {
    name: policy
    for family in _FAMILIES
    for policy in import_module(f".{family}", __name__).POLICIES
    for name in policy.classes
}


def policy_for(model: nn.Module) -> Policy | None:
    """Return the policy that was inferred for the model, or else one that names its exact class."""
    return vars(model).get(ATTRIBUTE) or BY_CLASS.get(class_name(model))
