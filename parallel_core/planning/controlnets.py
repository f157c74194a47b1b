"""What the ControlNets that run in the workers add to their denoiser's `Footprint`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from ..engine.model_plan import ModelPlan
from ..layers.tensor.sharding import split_layers, width_of
from ..plan import token_degree
from ..policies import policy_for
from .memory import CONTROLNET_FRACTION, Footprint


class ControlNetSize(NamedTuple):
    """One ControlNet, as far as memory goes. A UNet's has only its `nbytes`."""

    nbytes: int
    blocks: int  # A call runs so many, and each leaves a residual.
    width: int
    is_second_model: bool = False


def stack_size(network: nn.Module) -> tuple[int, int]:
    """Return the number of a ControlNet's blocks and their width, or zeros if it is a UNet's."""
    policy = policy_for(network)
    if not (policy and policy.stacks):
        return 0, 0
    blocks = [block.module for stack in policy.stacks for block in stack.blocks_of(network)]
    return len(blocks), width_of(split_layers(blocks[:1], policy.shards).rows[0], 0)


def with_controlnets(
    footprint: Footprint,
    model_plan: ModelPlan,
    shape: Sequence[int],
    controlnets: Sequence[ControlNetSize],
) -> Footprint:
    """Add the weights, attention layers and residuals of `controlnets`, for a latent of `shape`."""
    whole = sum(c.nbytes for c in controlnets if c.is_second_model)
    controlnets = [controlnet for controlnet in controlnets if not controlnet.is_second_model]
    cut = tuple(controlnet.nbytes for controlnet in controlnets)
    footprint = replace(footprint, controlnets=cut, second_models=whole)
    blocks = sum(controlnet.blocks for controlnet in controlnets)
    if not (blocks and model_plan.policy):
        return replace(footprint, controlnet_layers=CONTROLNET_FRACTION * len(controlnets))
    plan, tokens = model_plan.plan, model_plan.policy.tokens(model_plan.model, shape)
    residual = shape[0] * tokens * max(c.width for c in controlnets) * footprint.itemsize
    # A cache keeps every residual if it predicts layers, and otherwise the last block's, whole.
    features = blocks if model_plan.predicts_layers else len(controlnets) * token_degree(plan)
    history = {"none": 0, "taylorseer": plan.cache_order + 1}.get(plan.cache, 1)
    return replace(
        footprint,
        # A ControlNet's own activations are gone before the denoiser starts. Its residuals stay.
        activations=footprint.activations + blocks * residual,
        cached=footprint.cached + history * features * residual,
        controlnet_layers=blocks / max(len(model_plan.blocks), 1),
    )
