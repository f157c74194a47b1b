"""Tells the memory model what ComfyUI knows of a run: its activations, prompts and ControlNets."""

import math
import weakref
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from comfy.model_base import BaseModel
from torch import Tensor

from ...parallel_core import nested
from ...parallel_core.comfyui.dequantising import adapted_bytes, dequantised_bytes
from ...parallel_core.comfyui.setup import compute_dtype
from ...parallel_core.engine.model_plan import ModelPlan
from ...parallel_core.hardware.devices import is_cpu
from ...parallel_core.layers.branch_state import StepInfo
from ...parallel_core.planning.controlnets import ControlNetSize, with_controlnets
from ...parallel_core.planning.memory import (
    CONTROLNET_FRACTION,
    MIN_ACTIVATIONS_ON_A_GPU,
    Footprint,
    MemoryNeed,
    RankMemory,
    StateBytes,
    footprint_of,
)
from ...parallel_core.policies.comfy_host import UNCOUNTED_REFERENCES
from ...parallel_core.runtime.job import Job

Shape = Sequence[int]
# ComfyUI's conditionings, by their name in the guider, such as "positive".
Conds = Mapping[str, Sequence[Mapping[str, Any]]]


class Budget:
    """What one run takes on each worker's device, beside the weights.

    It lives in the host, for one run under one plan. The formulas are in `planning/memory.py`.
    """

    def __init__(
        self, model: BaseModel, model_plan: ModelPlan, job: Job, latent_shape: Shape, conds: Conds
    ) -> None:
        self._model = weakref.proxy(model)  # The model holds its run, which holds this budget.
        # The instance's own method has been replaced by one that asks this budget.
        self._estimate = type(model).memory_required
        self._model_plan, self._plan = model_plan, job.plan
        self._controlnets = [
            ControlNetSize(c.nbytes, c.blocks, c.width, c.is_second_model) for c in job.controlnets
        ]
        self._min_activations = 0 if is_cpu(job.devices[0]) else MIN_ACTIVATIONS_ON_A_GPU
        self._prompts = math.ceil(max(len(conds), 1) / job.plan.cfg)  # A replica has these.
        dtype = compute_dtype(model)
        self._dequantised = dequantised_bytes(model.diffusion_model, dtype)
        self._adapted = adapted_bytes(model.diffusion_model, dtype, job.lora_patches)

        entries = [cond for row in conds.values() for cond in row]
        self._text_tokens = _longest_text(entries)
        self._activations = self._estimate(
            model, latent_shape, cond_shapes=_largest_extra_shapes(model, entries)
        )
        self._activations *= 1 + _most_uncounted_values(entries) / math.prod(latent_shape[1:])
        self._growth = self._activations / self._estimate(model, latent_shape)
        self._memory = self._memory_for(_unpacked_guess(model, latent_shape))

        # Calls are counted by branch and sigma. States are kept by branch and that count.
        self._calls: Counter[tuple[Hashable, float]] = Counter()
        self._states: dict[tuple[Hashable, int], StateBytes] = {}

    def footprint(self, model_plan: ModelPlan, shape: Shape) -> Footprint:
        """Return what one prompt takes, in the layers that `model_plan` enters."""
        itemsize = compute_dtype(self._model).itemsize
        counted = footprint_of(
            model_plan, shape, itemsize, text_tokens=self._text_tokens, growth=self._growth
        )
        own = replace(
            counted,
            activations=self._activations,
            min_activations=self._min_activations,
            dequantised=self._dequantised,
            adapted=self._adapted,
        )
        return with_controlnets(own, model_plan, shape, self._controlnets)

    def activations(self, shape: Shape, **conds: object) -> float:
        """Return the largest part that any rank has of ComfyUI's estimate for this batch."""
        fraction = self._memory.token_fraction * self._memory.picture_fraction
        return self._estimate(self._model, shape, **conds) * fraction

    @property
    def host_controlnet_bytes(self) -> float:
        """The activations of a ControlNet that runs in the host, where nothing is split."""
        return self._activations * self._prompts * self._plan.cfg * CONTROLNET_FRACTION

    def state_bytes(self) -> StateBytes:
        """Return the state to set aside before the first call.

        A transformer's state is large, so only that of one prompt is taken for certain, and
        `record_call` finds the rest. A UNet's is set aside for all prompts at once.
        """
        return self._memory.state(self._prompts if self._model_plan.banding else 1)

    def record_call(
        self, shape: Shape, step_info: StepInfo, chunks: int, shares_pictures: bool = False
    ) -> StateBytes:
        """Record this call, and return what a rank keeps for all branches seen so far.

        The number of branches is known only as calls arrive. `chunks` is the number of prompts
        in the call's batch, and `shares_pictures` tells whether batch parallel cuts it.
        """
        branch = (step_info.branch, tuple(shape))
        # A sampler such as Heun calls twice at one sigma, and each call has a state of its own.
        self._calls[branch, step_info.time] += 1
        # A batch that is not cut counts as a single picture, all of which is on one rank.
        pictures = shape[0] // chunks if shares_pictures else 1
        footprint = replace(self.footprint(self._model_plan, shape), pictures=pictures)
        state = RankMemory(footprint, self._plan).state()
        self._states[branch, self._calls[branch, step_info.time]] = state
        branches = {branch for branch, _ in self._calls}
        halves = self._plan.cfg if chunks > 1 or len(branches) > 1 else 1
        kinds = zip(*self._states.values(), strict=True)
        return StateBytes(*(sum(sizes) / halves for sizes in kinds))

    def need(self, state_bytes: float) -> MemoryNeed:
        """Return the run's whole need, given the state that has been counted so far."""
        return self._memory.need(self._prompts, state_bytes)

    def _memory_for(self, shape: Shape) -> RankMemory:
        return RankMemory(self.footprint(self._model_plan, shape), self._plan)


def is_packed(model: BaseModel, shape: Shape) -> bool:
    """Whether the sampler has flattened several latents, as video and audio, to `[B, 1, values]`.

    Their own shapes then show only in the denoiser's calls.
    """
    return len(shape) == 3 and shape[1] == 1 < model.latent_format.latent_channels


def _unpacked_guess(model: BaseModel, shape: Shape) -> Shape:
    """For a packed latent, return one square frame with about as many tokens."""
    if not is_packed(model, shape):
        return shape
    channels = model.latent_format.latent_channels
    side = math.ceil(math.sqrt(shape[2] / channels))
    return (shape[0], channels, 1, side, side)


def _longest_text(conds: Sequence[Mapping[str, Any]]) -> int:
    texts = [text for cond in conds if isinstance(text := cond.get("cross_attn"), Tensor)]
    return max((text.shape[1] for text in texts if text.ndim == 3), default=0)


def _most_uncounted_values(conds: Sequence[Mapping[str, Any]]) -> int:
    """Return the most values that any prompt has in references which ComfyUI does not count."""
    references = (nested.tensors(list(map(cond.get, UNCOUNTED_REFERENCES))) for cond in conds)
    return max((sum(latent.numel() for latent in own) for own in references), default=0)


def _largest_extra_shapes(
    model: BaseModel, conds: Sequence[Mapping[str, Any]]
) -> dict[str, list[Shape]]:
    """Return the largest of each kind of conditioning that ComfyUI counts as tokens."""
    largest: dict[str, list[Shape]] = {}
    for cond in conds:
        for name, shape in model.extra_conds_shapes(**cond).items():
            largest[name] = [max([shape, *largest.get(name, [])], key=math.prod)]
    return largest
