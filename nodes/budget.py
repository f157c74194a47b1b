"""What a run takes on each worker's device, beside the weights."""

import math
from collections.abc import Sequence
from typing import Any

from ..parallel_core.fit import Fit
from ..parallel_core.plan import Plan, token_shares
from ..parallel_core.runtime.job import Need

_LEAST_ON_A_GPU = 0.8 * 2**30  # for activations, as stock ComfyUI allows


class Budget:
    def __init__(self, model: Any, fit: Fit, plan: Plan) -> None:
        """`model` is ComfyUI's `BaseModel`."""
        self._model, self._fit, self._plan = model, fit, plan

    def activations(self, shape: Sequence[int], **conds: Any) -> float:
        """A rank's share of ComfyUI's estimate. Under TP the residual stream stays whole."""
        stock: Any = type(self._model)
        return stock.memory_required(self._model, shape, **conds) / token_shares(self._plan)

    def kept(self, shape: Sequence[int]) -> tuple[float, float]:
        """A transformer's stale buffers and cache, for a call with a latent of `shape`."""
        dtype = self._model.manual_cast_dtype or self._model.get_dtype()
        stale, cached = self._fit.kept_values(shape)
        return stale * dtype.itemsize, cached * dtype.itemsize

    def need(self, latent_shape: Sequence[int], conds: dict[str, Any], on_gpu: bool) -> Need:
        plan, extras = self._plan, self._extra_shapes(conds)
        one_prompt = self.activations(latent_shape, cond_shapes=extras)
        growth = one_prompt / self.activations(latent_shape)  # by reference images
        # A UNet's rank keeps all bands' keys and values: for SDXL, about twice their activations.
        stale = 2 * plan.patch / plan.tp if self._fit.banding and self._fit.keeps_history else 0
        prompts = math.ceil(max(len(conds), 1) / plan.cfg)
        kept = prompts * (stale * one_prompt + growth * sum(self.kept(latent_shape)))
        return Need(
            least=max(one_prompt, _LEAST_ON_A_GPU * on_gpu) + kept,
            wanted=2 * prompts * one_prompt + kept,  # twice: graphs and eager calls share no memory
        )

    def _extra_shapes(self, conds: dict[str, Any]) -> dict[str, list[Any]]:
        """The largest of each kind of conditioning that ComfyUI counts as tokens."""
        largest: dict[str, list[Any]] = {}
        for cond in (cond for row in conds.values() for cond in row):
            for name, shape in self._model.extra_conds_shapes(**cond).items():
                largest[name] = [max([shape, *largest.get(name, [])], key=math.prod)]
        return largest
