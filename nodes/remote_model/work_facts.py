"""Describes a run's work by all that makes the time of a step, to find its stored comparisons.

The seed, the number of steps, the prompt's words and the values of the weights make none of it.
"""

import weakref
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import comfy.model_management
from comfy.model_base import BaseModel
from torch import Tensor

from ...parallel_core import nested, torch_flags
from ...parallel_core.comfyui.formats import format_of
from ...parallel_core.comfyui.setup import compute_dtype
from ...parallel_core.layers.attention import OVERRIDE
from ...parallel_core.layers.model_patches import model_patches_in
from ...parallel_core.nested import Inputs
from ...parallel_core.runtime.host.comparison_subject import WorkFacts
from ...parallel_core.runtime.host.json_file import digest
from ...parallel_core.runtime.host.prover import Prover
from ...parallel_core.runtime.job import Job
from .capture_inputs import step_from_call
from .comfy_types import Cond, Options, StepConds
from .controlnet import controlnets_of

_WORTH_NAMING = 0.1  # A format is named if it holds this part of a model's values.


@dataclass(frozen=True)
class StepOutline:
    """The sizes of a step, with none of its values. Only the key reads the `details`."""

    latent_shape: tuple[int, ...]
    prompts: int
    controlnets: int
    has_code: bool
    details: object


def outline_of_step(conds: StepConds, x: Tensor, model_options: Options) -> StepOutline:
    """Describe a step before ComfyUI batches its prompts."""
    entries = [cond for row in conds for cond in row or ()]
    controlnets = [
        (type(own).__name__, type(getattr(own, "control_model", None)).__name__)
        for own in controlnets_of(conds)
    ]
    options = model_options.get("transformer_options", {})
    code, is_wrapped = _code_in(options), "model_function_wrapper" in model_options
    prompts, names = [*map(_outline_of_prompt, entries)], sorted(map(str, options))
    details = prompts, controlnets, code, names, is_wrapped
    return StepOutline(tuple(x.shape), len(entries), len(controlnets), bool(code), details)


def outline_of_call(inputs: Inputs) -> StepOutline:
    """Describe a step from a batched call, for a sampler that calls the model by itself."""
    step = step_from_call(inputs)
    code = _code_in(step.options)
    return StepOutline(tuple(step.latent.shape), step.prompts, 0, bool(code), (step.kind, code))


class WorkDescriber:
    """Describes the work of one model's runs. It lives as long as the model, held weakly."""

    def __init__(self, model: BaseModel, prover: Prover) -> None:
        self._model, self._prover = weakref.proxy(model), prover

    def facts(self, job: Job, step: StepOutline) -> WorkFacts:
        plan, memory = job.plan, comfy.model_management
        cache = (plan.cache_threshold, plan.cache_interval, plan.cache_order, plan.cache_per_block)
        key = digest(
            self._prover.structure,
            replace(job.source, kind="", path="", stamp=None, inferred=None),
            job.replacements and job.replacements.digest,
            (job.resident_lora_bytes, job.resident_percent),
            [spec.nbytes for spec in job.controlnets],
            (plan.cache, plan.cache != "none" and cache, plan.compile),
            step,
            torch_flags.current(),
            # These two make the time of stock ComfyUI.
            (memory.get_torch_device_name(memory.get_torch_device()), memory.vram_state),
        )
        return WorkFacts(
            key=key,
            family=type(self._model.model_config).__name__,
            weight_formats=self._weight_formats,
            compute_dtype=str(compute_dtype(self._model)).removeprefix("torch."),
            latent_shape=step.latent_shape,
            prompts=step.prompts,
            controlnets=step.controlnets,
            has_code=step.has_code or job.replacements is not None,
        )

    @cached_property
    def _weight_formats(self) -> tuple[str, ...]:
        values: Counter[str] = Counter()
        for weight in self._model.diffusion_model.parameters():
            values[format_of(weight).name(weight)] += weight.shape.numel()
        least = _WORTH_NAMING * values.total()
        return tuple(name for name, count in values.most_common() if count >= least)


def _outline_of_prompt(cond: Cond) -> object:
    """Pictures, such as references, count by their sizes. Text and its masks follow the words."""
    pictures = {
        name: shapes
        for name, value in sorted(cond.get("model_conds", {}).items())
        if name != "c_crossattn" and "mask" not in name
        if (shapes := [tuple(t.shape) for t in _tensors_of(value) if t.ndim > 3])
    }
    return pictures, cond.get("area"), [name for name in ("gligen", "hooks") if cond.get(name)]


def _tensors_of(model_cond: object) -> list[Tensor]:
    return nested.tensors(getattr(model_cond, "cond", None))  # A pack may have a class of its own.


def _code_in(options: Options) -> list[tuple[str, str]]:
    """Name each function that a node has put into the model's call, after its site."""
    found = [(site, code) for site, _, code in model_patches_in({"transformer_options": options})]
    found += [(OVERRIDE, options[OVERRIDE])] if OVERRIDE in options else []
    return [(site, getattr(code, "__qualname__", type(code).__qualname__)) for site, code in found]
