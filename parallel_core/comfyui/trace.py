"""The work and the weights of one of ComfyUI's denoisers."""

import logging
import sys
from collections.abc import Callable
from typing import Any

import comfy.ldm.modules.attention
from torch import nn

from .. import nested
from ..engine.model_plan import ModelPlan, sharding_for
from ..layers.attention import OVERRIDE
from ..nested import Inputs
from ..overrides import Overrides
from ..plan import Plan
from ..planning.trace import trace
from ..planning.work import By, Work
from . import quantised
from .loader import network_of, seam_of

log = logging.getLogger("distri")


def work_of(denoiser: nn.Module, model_plan: ModelPlan, inputs: Inputs) -> Work | None:
    """None if the model reads its data to decide what to compute."""
    network, own_forward = network_of(denoiser), getattr(type(denoiser), seam_of(denoiser))
    attention = comfy.ldm.modules.attention.attention_pytorch  # the one that takes meta tensors
    options = {OVERRIDE: lambda _, *args, **kwargs: attention(*args, **kwargs)}
    inputs = inputs | {"transformer_options": options}
    with Overrides() as overrides:
        for home in {sys.modules[type(layer).__module__] for layer in network.modules()}:
            for name in vars(home).keys() & {"optimized_attention", "optimized_attention_masked"}:
                overrides.set(home, name, attention)  # for layers that pass no options
        try:
            return trace(network, model_plan, lambda named: own_forward(denoiser, **named), inputs)
        except Exception as error:  # any model's own code, on a device that it never expected
            log.info("Distri: the work of %s can only be guessed (%r)", model_plan.family, error)
            return None


def guessed_work(network: nn.Module, inputs: Inputs) -> Work:
    """As a transformer's linears on patches of 2 by 2, which no split but CFG divides."""
    latent, work = nested.tensors(inputs)[0], Work()
    tokens = latent[:, 0].numel() / 4
    work.loads[By.NONE].matmul = 2 * tokens * sum(w.numel() for w in network.parameters())
    return work


def weight_bytes(
    denoiser: nn.Module, dtypes: dict[str, Any], fit_for: Callable[[Plan], ModelPlan | None]
) -> tuple[int, int, int]:
    """All of them; those that tensor parallel cuts; and the least that offload leaves."""
    sizes = {
        id(weight): quantised.placed_bytes(weight, dtypes.get(name, weight.dtype))
        for name, weight in denoiser.named_parameters()
    }
    plan, unsplit = Plan(tp=2), fit_for(Plan())
    assert unsplit
    cuts = sharding_for(network_of(denoiser), plan, 0).specs if fit_for(plan) else {}
    blocks = [sum(sizes[id(w)] for w in block.parameters()) for block in unsplit.streamable()]
    total = sum(sizes.values())
    least = total - sum(blocks) + 2 * max(blocks, default=0)  # two slots
    return total, sum(sizes.get(id(getattr(*slot)), 0) for slot in cuts), min(least, total)
