"""Tensor parallelism: each rank holds a shard of the weights. Exact."""

from ...layers import model_patches
from ...layers.micro_batches.sums import OverlappedSums
from ...layers.tensor.sharding import split_layers
from ...nested import Inputs
from ...plan import micro_batches_of, tp_ratios
from ..mode import ExecutionMode
from .technique import Forward, Installation, Technique


class TensorParallel(Technique):
    """Corrects head counts and adds the all-reduces. The owner of the weights cuts them."""

    def applies(self) -> bool:
        return self._plan.tp > 1

    def check(self) -> None:
        policy, family = self._model_plan.policy, self._model_plan.family
        if policy is None:
            self._model_plan.refuse("Tensor", family)
        if policy.is_inferred and not policy.shards:
            reason = "no linears of its blocks pair up as columns and rows"
            self._model_plan.refuse("Tensor", f"{family}, and infers none, since {reason}")
        self._model_plan.sharding(rank=0)  # It raises if a rule does not match the model.

    def install(self, installation: Installation) -> None:
        self._group, self._ratios = installation.mesh.tp, tp_ratios(self._plan)
        for model_plan in installation.networks.values():
            sharding = model_plan.sharding(self._group.rank)
            sums = OverlappedSums(self._group)
            sharding.install(self._group, installation.overrides, sums.all_reduce)
            if micro_batches_of(self._plan) > 1 and model_plan.policy:
                layers = split_layers([model_plan.model], model_plan.policy.shards)
                if layers.gathered:
                    sums.let_modulation_pass(installation.overrides, layers.columns)
            installation.wrapped_layers.extend(sharding.wrapped_layers)

    def run(self, forward: Forward, inputs: Inputs, mode: ExecutionMode) -> object:
        sites = self._model_plan.sites
        return forward(model_patches.on_all_heads(inputs, sites, self._group, self._ratios))
