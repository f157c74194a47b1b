"""What the planner must know of one of ComfyUI's denoisers: its plans, work and weights."""

import logging
import sys
from collections.abc import Mapping

import comfy.ldm.modules.attention
import comfy.ops
import torch
from torch import nn

from .. import nested
from ..engine.model_plan import ModelPlan, sharding_for
from ..layers.attention import COMFY_KERNELS, OVERRIDE
from ..layers.weight_guard import call_all_linears
from ..nested import Inputs
from ..overrides import Overrides
from ..plan import Plan
from ..planning.memory import WeightBytes
from ..planning.model_plans import ModelPlans
from ..planning.trace import trace
from ..planning.work import By, Load, Work
from ..planning.workload import weight_bytes
from .dequantising import dequantising_loads
from .formats import format_of, is_quantised
from .loader import network_of, seam_of

log = logging.getLogger("distri")


def model_plans_of(denoiser: nn.Module) -> ModelPlans:
    return ModelPlans(network_of(denoiser), _check_quantised_shards)


def _check_quantised_shards(network: nn.Module, plan: Plan) -> None:
    if not any(map(is_quantised, network.parameters())):
        return
    for rank in range(plan.tp):
        for (layer, name), spec in sharding_for(network, plan, rank).specs.items():
            weight = getattr(layer, name)
            format_of(weight).check_cut(name, weight, spec)


def deferring_cancel() -> Overrides:
    """Keep ComfyUI's layers from raising the user's cancel within a trace.

    In an older ComfyUI that is an `Exception`, which would be kept as the model's own failure.
    """
    overrides = Overrides()
    overrides.set(comfy.ops, "run_every_op", lambda: None)
    return overrides


def work_of(denoiser: nn.Module, model_plan: ModelPlan, inputs: Inputs) -> Work | None:
    """Trace a call. Return None if the model reads its data to decide what to compute."""
    network, own_forward = network_of(denoiser), getattr(type(denoiser), seam_of(denoiser))
    # Of ComfyUI's attention functions, only this one takes meta tensors.
    attention = comfy.ldm.modules.attention.attention_pytorch
    options = {OVERRIDE: lambda _, *args, **kwargs: attention(*args, **kwargs)}
    inputs = inputs | {"transformer_options": options | {"cond_or_uncond": [0]}}
    dequantising = dequantising_loads(network, nested.tensors(inputs)[0].dtype)

    def forward(named: Inputs) -> object:
        return own_forward(denoiser, **named)

    with deferring_cancel() as overrides:
        call_all_linears(network, overrides)
        # Some layers pass no options on, so the names that they call are replaced too.
        for module in {sys.modules[type(layer).__module__] for layer in network.modules()}:
            for name in vars(module).keys() & COMFY_KERNELS:
                overrides.set(module, name, attention)
        try:
            return trace(network, model_plan, forward, inputs, dequantising)
        except Exception as error:  # A model's code may fail in any way on the meta device.
            log.info("Distri: the work of %s can only be guessed (%r)", model_plan.family, error)
            return None


def guessed_work(network: nn.Module, inputs: Inputs) -> Work:
    """Take the model for linears on tokens of 2 by 2 latent pixels, which only CFG divides."""
    latent, work = nested.tensors(inputs)[0], Work()
    tokens = latent[:, 0].numel() / 4
    products = Load(matmul=2 * tokens * sum(w.numel() for w in network.parameters()))
    work.loads[By.NONE] = sum(dequantising_loads(network, latent.dtype).values(), products)
    return work


def placed_weight_bytes(
    denoiser: nn.Module, dtypes: Mapping[str, torch.dtype], model_plans: ModelPlans
) -> WeightBytes:
    """Count the weights in the `dtypes` that they take on a device, and not in the file's."""
    sizes = {
        id(weight): format_of(weight).placed_bytes(weight, dtypes.get(name, weight.dtype))
        for name, weight in denoiser.named_parameters()
    }
    return weight_bytes(model_plans, sizes)
