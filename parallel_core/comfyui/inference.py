"""Infers a policy for one of ComfyUI's denoisers, from one of its calls."""

from torch import nn

from .. import nested
from ..engine.techniques.technique import Forward
from ..inference.infer import infer_policy
from ..nested import CONTROLNETS, Inputs
from ..policies.inferred import InferredPolicy
from .loader import network_of, seam_of
from .trace import deferring_cancel

_OPTIONS = "transformer_options"


def without_code(inputs: Inputs) -> Inputs:
    """Leave out what other nodes have added to a call. None of it may learn of a trace."""
    options = {
        name: value
        for name, value in (inputs.get(_OPTIONS) or {}).items()
        if all(isinstance(leaf, nested.PLAIN_TYPES) for leaf in nested.leaves(value))
    }
    own = {name: value for name, value in inputs.items() if name != CONTROLNETS}
    return own | {_OPTIONS: {"cond_or_uncond": [0]} | options}


def infer_for(
    denoiser: nn.Module, inputs: Inputs, known: InferredPolicy | None = None
) -> InferredPolicy:
    """`known` is the result for a call that differed only in its sizes, if there was one."""
    network, forward = network_of(denoiser), own_forward(denoiser)
    with deferring_cancel():
        return infer_policy(network, forward, without_code(inputs), known)


def own_forward(denoiser: nn.Module) -> Forward:
    """Return the class's innermost forward, since the host has replaced the instance's."""
    method = getattr(type(denoiser), seam_of(denoiser))
    return lambda named: method(denoiser, **named)
