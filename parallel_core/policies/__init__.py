"""A model family is data: a policy that says which layers split how."""

from torch import nn

from .comfy_unet import COMFY_UNET
from .diffusers_unet import DIFFUSERS_CONDITIONAL_UNET, DIFFUSERS_UNET
from .policy import Policy

_BY_CLASS = {
    name: policy
    for policy in (COMFY_UNET, DIFFUSERS_CONDITIONAL_UNET, DIFFUSERS_UNET)
    for name in policy.classes
}


def policy_for(model: nn.Module) -> Policy | None:
    return _BY_CLASS.get(f"{type(model).__module__}.{type(model).__qualname__}")
