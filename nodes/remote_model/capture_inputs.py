"""Describes a run's first step to the planner: one prompt's arguments, and how many there are."""

from dataclasses import dataclass
from typing import Any

import comfy.samplers
from comfy.model_base import BaseModel
from torch import Tensor

from ...parallel_core import nested
from ...parallel_core.comfyui.denoiser_arguments import arguments_of
from ...parallel_core.layers.attention import OVERRIDE
from ...parallel_core.layers.model_patches import model_patches_in
from ...parallel_core.nested import Inputs
from ...parallel_core.proof.proof_inputs import kind_of_call
from .call_builder import chunks_in
from .comfy_types import CondsByPrompt, Options, StepConds

_DEFAULT_STEPS = 20  # A sampler that shows no sigmas is taken to make this many.


@dataclass(frozen=True)
class Step:
    """A run's first step, which shows the planner the work.

    Attributes:
        inputs: The denoiser's arguments for one prompt.
        prompts: The number of prompts in the step.
        options: ComfyUI's `transformer_options`.
        is_guided: Whether the run has a ControlNet, or GLIGEN, which is code.
        has_replacements: Whether a pack has replaced some of the model's code.
    """

    inputs: Inputs
    prompts: int
    options: dict[str, Any]
    is_guided: bool = False
    has_replacements: bool = False

    @property
    def latent(self) -> Tensor:
        return nested.tensors(self.inputs)[0]

    @property
    def steps(self) -> int:
        sigmas = self.options.get("sample_sigmas")
        return _DEFAULT_STEPS if sigmas is None else max(len(sigmas) - 1, 1)

    @property
    def kind(self) -> str:
        """Steps of one kind make the same kinds of calls, whatever their sizes."""
        return f"a step of {self.prompts} {self.is_guided} {kind_of_call(self.inputs)}"

    @property
    def kind_and_size(self) -> tuple[str, tuple[int, ...]]:
        return self.kind, tuple(self.latent.shape)

    @property
    def model_patches(self) -> list[tuple[str, object]]:
        """Each model patch, after its site."""
        found = model_patches_in({"transformer_options": self.options})
        return [(site, patch) for site, _, patch in found]

    @property
    def has_code(self) -> bool:
        """Whether other nodes have put functions of their own into the model's call."""
        return bool(self.model_patches) or OVERRIDE in self.options or self.has_replacements

    @property
    def stays_on_this_machine(self) -> bool:
        """Code may not go to another machine, and a ControlNet's output is too large to."""
        return self.has_code or self.is_guided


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
