"""What a run takes on each worker's device, beside the weights."""

import math
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from ...parallel_core.comfyui.setup import compute_dtype
from ...parallel_core.engine.model_plan import ModelPlan
from ...parallel_core.hardware.devices import is_cpu
from ...parallel_core.layers.branch_state import StepInfo
from ...parallel_core.plan import token_ratios
from ...parallel_core.planning.memory import MemoryNeed
from ...parallel_core.runtime.job import Job

_LEAST_ON_A_GPU = 0.8 * 2**30  # for activations, as stock ComfyUI allows


class Budget:
    """For one run. `model` is ComfyUI's `BaseModel`."""

    def __init__(
        self,
        model: Any,
        model_plan: ModelPlan,
        job: Job,
        latent_shape: Sequence[int],
        conds: dict[str, Any],
    ) -> None:
        self._model = weakref.proxy(model)  # the model holds its run
        self._estimate = type(model).memory_required
        self._model_plan, self._plan, self._on_gpu = (
            model_plan,
            job.plan,
            not is_cpu(job.devices[0]),
        )
        self._controls = job.controls
        weights = token_ratios(job.plan)
        self._tokens = max(weights) / sum(weights)  # of the rank with the most
        self._prompts = math.ceil(max(len(conds), 1) / job.plan.cfg)
        self._one_prompt = self.activations(latent_shape, cond_shapes=self._extra_shapes(conds))
        self._growth = self._one_prompt / self.activations(latent_shape)  # by reference images
        self._repeats: Counter[tuple[Hashable, float]] = Counter()
        self._branches: dict[Hashable, tuple[float, float]] = {}

    def activations(self, shape: Sequence[int], **conds: Any) -> float:
        """A rank's share of ComfyUI's estimate. Under TP the residual stream stays whole."""
        return self._estimate(self._model, shape, **conds) * self._tokens

    @property
    def control_bytes(self) -> float:
        """For a ControlNet in the host: it is unsplit, and about half of the model."""
        return self._one_prompt / self._tokens * self._prompts * self._plan.cfg / 2

    def unsplit(self, shape: Sequence[int]) -> tuple[float, float, float]:
        """For the planner: one prompt's activations, the least on any rank, and its cache."""
        least = _LEAST_ON_A_GPU * self._on_gpu
        return self._one_prompt / self._tokens, least, self.kept(shape)[1] / self._tokens

    def kept(self, shape: Sequence[int]) -> tuple[float, float]:
        """A transformer's stale buffers and cache, for a call with a latent of `shape`."""
        dtype = compute_dtype(self._model)
        stale, cached = (
            n * dtype.itemsize * self._growth for n in self._model_plan.kept_values(shape)
        )
        return stale, cached

    def kept_with(
        self, shape: Sequence[int], step_info: StepInfo, chunks: int
    ) -> tuple[float, float]:
        """That for all calls so far and this one. Only they show how many branches there are."""
        branch = (step_info.branch, tuple(shape))
        self._repeats[branch, step_info.time] += 1  # a two-call sampler has two of each
        self._branches[branch, self._repeats[branch, step_info.time]] = self.kept(shape)
        prompts = {branch for branch, _ in self._repeats}
        halves = self._plan.cfg if chunks > 1 or len(prompts) > 1 else 1
        stale, cached = (
            sum(sizes) / halves for sizes in zip(*self._branches.values(), strict=True)
        )
        return stale, cached

    def need(self, kept: float) -> MemoryNeed:
        plan, all_prompts = self._plan, self._prompts * self._one_prompt
        if self._model_plan.banding and self._model_plan.keeps_history:
            # All bands' keys and values: for SDXL, about twice their activations, and half as
            # much for each ControlNet.
            kept += (2 + len(self._controls)) * plan.patch / plan.tp * all_prompts
        kept += sum(control.share_of(plan) for control in self._controls)
        floor = _LEAST_ON_A_GPU * self._on_gpu
        return MemoryNeed(
            min_bytes=max(self._one_prompt, floor) + kept,
            preferred_bytes=2 * all_prompts + kept,  # Graphs and eager calls share no memory.
            fixed_bytes=floor + kept,
        )

    def _extra_shapes(self, conds: dict[str, Any]) -> dict[str, list[Any]]:
        """The largest of each kind of conditioning that ComfyUI counts as tokens."""
        largest: dict[str, list[Any]] = {}
        for cond in (cond for row in conds.values() for cond in row):
            for name, shape in self._model.extra_conds_shapes(**cond).items():
                largest[name] = [max([shape, *largest.get(name, [])], key=math.prod)]
        return largest
