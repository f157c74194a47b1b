"""What a run takes on each worker's device, beside the weights."""

import math
from collections.abc import Sequence
from typing import Any

from ..parallel_core.fit import Fit
from ..parallel_core.plan import Plan, token_shares


class Budget:
    def __init__(self, model: Any, fit: Fit, plan: Plan) -> None:
        """`model` is ComfyUI's `BaseModel`."""
        self._model, self._fit, self._plan = model, fit, plan

    def activations(self, shape: Sequence[int], **conds: Any) -> float:
        """A rank's share of ComfyUI's estimate. Under TP the residual stream stays whole."""
        stock: Any = type(self._model)
        return stock.memory_required(self._model, shape, **conds) / token_shares(self._plan)

    def kept(self, shape: Sequence[int], references: Sequence[Any] = ()) -> float:
        """What a transformer keeps from step to step for a call with a latent of `shape`."""
        growth = 1 + sum(math.prod(image.shape[2:]) for image in references) / math.prod(shape[2:])
        dtype = self._model.manual_cast_dtype or self._model.get_dtype()
        return self._fit.kept_values(shape) * dtype.itemsize * growth

    def working(self, latent_shape: Sequence[int]) -> int:
        """For cond and uncond together."""
        plan, shape = self._plan, [2 // self._plan.cfg * latent_shape[0], *latent_shape[1:]]
        # A UNet's rank keeps all bands' keys and values: for SDXL, about twice their activations.
        stale = 2 * plan.patch / plan.tp if self._fit.banding and self._fit.keeps_history else 0
        # Activations twice, as graphs and eager calls share no memory.
        return int(self.activations(shape) * (2 + stale) + self.kept(shape))
