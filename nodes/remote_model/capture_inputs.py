"""Describes a run's first step to the planner: one prompt's arguments, and how many there are."""

import comfy.samplers
from comfy.model_base import BaseModel
from torch import Tensor

from ...parallel_core import nested
from ...parallel_core.comfyui.denoiser_arguments import arguments_of
from ...parallel_core.nested import Inputs
from .auto_plan import Step
from .call_builder import chunks_in
from .comfy_types import CondsByPrompt, Options, StepConds


def step_from_conds(
    model: BaseModel,
    conds: StepConds,
    x: Tensor,
    sigma: Tensor,
    model_options: Options,
    run_conds: CondsByPrompt,
) -> Step | None:
    """Describe a step before ComfyUI batches it, or return None if it would make no call.

    The step's largest prompt is taken as far as the denoiser.
    """
    each = (comfy.samplers.get_area_and_mult(c, x, sigma) for row in conds for c in row or ())
    parts = [part for part in each if part]
    if not parts:
        return None
    largest = max(parts, key=lambda part: part.input_x.numel())
    conditioning = comfy.samplers.cond_cat([largest.conditioning])
    if not (inputs := arguments_of(model, largest.input_x, sigma, conditioning)):
        return None
    options = model_options.get("transformer_options", {})
    return Step(inputs, len(parts), options, _has_controlnet_or_gligen(run_conds))


def step_from_call(inputs: Inputs) -> Step:
    """Describe a step from a batched call, for a sampler that calls the model by itself."""
    batch, chunks = len(nested.tensors(inputs)[0]), chunks_in(inputs)
    first_chunk = nested.take_samples(inputs, batch, range(max(batch // chunks, 1)))
    options = inputs.get("transformer_options") or {}
    return Step(first_chunk | {"transformer_options": {}}, chunks, options)


def _has_controlnet_or_gligen(conds: CondsByPrompt) -> bool:
    return any(cond.keys() & {"control", "gligen"} for row in conds.values() for cond in row or ())
