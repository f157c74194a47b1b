"""What the planner expects of common models on a machine. Nothing here is measured."""

from functools import cache

import torch

from ..engine.model_plan import ModelPlan, sharding_for
from ..plan import Plan
from ..planning.advice import Advice, choose
from ..planning.choice import Option, all_options
from ..planning.machine import Machine
from ..planning.trace import trace
from ..planning.work import Workload
from .models import Model
from .options import parse_pixels

_LIVE_ACTIVATIONS = 24  # of the widest attention's size, at a call's peak. An estimate


@torch.inference_mode()  # for the weights too, whose views the trace replaces
def forecast(model: Model, machine: Machine, dtype: torch.dtype, replays: bool) -> Advice:
    """Raises if no plan fits. ComfyUI's workers have `replays`, and the library has not."""
    network = model.empty(dtype)
    inputs = model.inputs(network, 1, parse_pixels(model.size), dtype, "cpu")
    shape = next(iter(inputs.values())).shape
    work = trace(network, ModelPlan(network, Plan(patch=2)), lambda named: network(**named), inputs)

    @cache
    def allows(plan: Plan) -> bool:
        try:
            ModelPlan(network, plan).check_latent(shape)
        except ValueError:
            return False
        return True

    def options_for(workload: Workload, machine: Machine) -> list[Option]:
        return all_options(workload, machine, allows)

    weights = sum(weight.nbytes for weight in network.parameters())
    blocks = [
        sum(w.nbytes for w in b.parameters()) for b in ModelPlan(network, Plan()).streamable()
    ]
    cuts = sharding_for(network, Plan(tp=2), 0).specs
    workload = Workload(
        work,
        model.prompts,
        weights,
        cuttable=sum(getattr(*slot).nbytes for slot in cuts),
        least_weights=weights - sum(blocks) + 2 * max(blocks),
        activations=_LIVE_ACTIVATIONS * max(attention.nbytes for attention in work.attention),
        replays=replays,
    )
    return choose(workload, machine, options_for)


def in_words(advice: Advice) -> str:
    seconds = float(f"{advice.option.prediction.seconds:.3g}")
    gain = f"{advice.speedup:.2f} times" if advice.speedup else "fits no single card"
    return f"{gain}, {seconds:g} s a step, by {advice.option}"
