"""What the planner expects of common models on a machine. Nothing here is measured."""

from functools import partial

import torch
from torch import Tensor

from .. import nested
from ..comfyui.common_models import ComfyModel
from ..plan import Plan
from ..planning.advice import Advice, choose
from ..planning.choice import all_options
from ..planning.machine import Machine
from ..planning.model_plans import ModelPlans
from ..planning.trace import trace
from ..planning.workload import Workload, build_workload, weight_bytes
from .models import Model
from .options import parse_pixels


# The weights must be made in inference mode too, because the trace replaces their views.
@torch.inference_mode()
def forecast(model: Model, machine: Machine, dtype: torch.dtype, uses_graphs: bool) -> Advice:
    """Choose the best exact plan for `model` at its usual size. Raise ValueError if none fits."""
    network = model.empty(dtype)
    inputs = model.inputs(network, 1, parse_pixels(model.size), dtype, "cpu")
    latent, model_plans = nested.tensors(inputs)[0], ModelPlans(network)
    work = trace(network, model_plans.with_tokens_split(), lambda named: network(**named), inputs)
    workload = build_workload(model_plans, work, latent, model.prompts, uses_graphs=uses_graphs)
    return _best(workload, machine, model_plans, latent)


@torch.inference_mode()
def forecast_in_comfyui(
    model: ComfyModel, machine: Machine, dtype: torch.dtype, uses_graphs: bool
) -> Advice:
    """Do the same for one of ComfyUI's models, as Distri Auto Parallel would."""
    from ..comfyui.trace import work_of  # It imports ComfyUI, which the caller has set up.

    network, inputs = model.empty(dtype), model.inputs(dtype)
    latent, model_plans = nested.tensors(inputs)[0], ModelPlans(network)
    work = work_of(network, model_plans.with_tokens_split(), inputs)
    if work is None:
        raise ValueError("Its work cannot be counted in this release of ComfyUI.")
    sizes = {id(weight): weight.nbytes for weight in network.parameters()}
    for block in model_plans.checked(Plan()).streamable() if model.is_eight_bit else ():
        sizes |= {id(weight): weight.numel() for weight in block.parameters() if weight.ndim > 1}
    weights = weight_bytes(model_plans, sizes)
    workload = build_workload(
        model_plans, work, latent, model.prompts, weights=weights, uses_graphs=uses_graphs
    )
    return _best(workload, machine, model_plans, latent)


def _best(workload: Workload, machine: Machine, model_plans: ModelPlans, latent: Tensor) -> Advice:
    exact = partial(all_options, allows=partial(model_plans.allows, latent.shape))
    return choose(
        workload, machine, exact, approximate_options_for=partial(exact, approximate=True)
    )


def in_words(advice: Advice) -> str:
    seconds = float(f"{advice.option.prediction.seconds:.3g}")
    gain = f"{advice.speedup:.2f} times" if advice.speedup else "fits no single card"
    text = f"{gain}, {seconds:g} s a step, by {advice.option}"
    if other := advice.if_approximate:
        ratio = advice.option.prediction.seconds / other.prediction.seconds
        faster = (
            f"{advice.speedup * ratio:.2f} times" if advice.speedup else f"{ratio - 1:.0%} faster"
        )
        text += f"; the link holds it back, and {other} would be {faster}"
    return text
