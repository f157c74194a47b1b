"""What the planner expects of common models on a machine. Nothing here is measured."""

from functools import partial

import torch

from .. import nested
from ..planning.advice import Advice, choose
from ..planning.choice import all_options
from ..planning.machine import Machine
from ..planning.model_plans import ModelPlans
from ..planning.trace import trace
from ..planning.workload import build_workload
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
    allows = partial(model_plans.allows, latent.shape)
    return choose(workload, machine, partial(all_options, allows=allows))


def in_words(advice: Advice) -> str:
    seconds = float(f"{advice.option.prediction.seconds:.3g}")
    gain = f"{advice.speedup:.2f} times" if advice.speedup else "fits no single card"
    return f"{gain}, {seconds:g} s a step, by {advice.option}"
