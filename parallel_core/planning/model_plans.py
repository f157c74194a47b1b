"""Which plans a model can run."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from ..engine.model_plan import ModelPlan
from ..plan import DEGREES, Plan, micro_batches_of

CheckShards = Callable[[nn.Module, Plan], None]


class ModelPlans:
    """The plans that have been checked against one network, so that each is checked only once.

    It lives as long as the model does, in the process that plans. It holds the network weakly,
    because in the host the network holds it. `check_shards` raises ValueError if the format of
    the weights keeps a plan from cutting them.
    """

    def __init__(self, network: nn.Module, check_shards: CheckShards | None = None) -> None:
        self._network, self._check_shards = weakref.ref(network), check_shards
        self._checked: dict[Plan, ModelPlan] = {}
        self._refusals: dict[Plan, str | None] = {}

    @property
    def network(self) -> nn.Module:
        network = self._network()
        assert network is not None, "the model has been freed"
        return network

    def forget(self) -> None:
        """Check every plan anew, as the network has got another inferred policy."""
        self._checked, self._refusals = {}, {}

    def checked(self, plan: Plan) -> ModelPlan:
        """Raise ValueError, with the reason, if the model has no policy for `plan`."""
        if plan not in self._checked:
            self._checked[plan] = ModelPlan(self.network, plan)
        return self._checked[plan]

    def can_run(self, plan: Plan) -> bool:
        """Whether the model has a policy for `plan`, and its weights can be cut as that asks."""
        return self._refusal(plan) is None

    def allows(self, shape: Sequence[int], plan: Plan) -> bool:
        """Whether the model can run `plan` on a latent of `shape`."""
        return self.refusal(shape, plan) is None

    def refusal(self, shape: Sequence[int], plan: Plan) -> str | None:
        """Return the message with which `plan` would be refused on a latent of `shape`, if any."""
        # The two axes are checked separately, since many plans then share each check.
        by_tokens = Plan(ulysses=plan.ulysses * plan.ring, patch=plan.patch)
        parts = [by_tokens, Plan(tp=plan.tp)]
        if micro_batches_of(plan) > 1:
            parts.append(replace(by_tokens, tp=plan.tp, micro_batches=plan.micro_batches))
        if refusal := next(filter(None, map(self._refusal, parts)), None):
            return refusal
        try:
            for part in parts:
                self.checked(part).check_latent(shape)
        except ValueError as error:
            return str(error)
        return None

    def with_tokens_split(self, base: Plan = Plan()) -> ModelPlan:  # noqa: B008  Plan is frozen.
        """Return a plan with the cache of `base` that splits the tokens, if the model allows that.

        Such a plan names the layers whose work and memory any split of the tokens would divide.
        """
        degrees: dict[str, Any] = dict.fromkeys(DEGREES, 1)
        unsplit = replace(base, shares=(), **degrees)
        split = replace(unsplit, patch=2)
        return self.checked(split if self.can_run(split) else unsplit)

    def _refusal(self, plan: Plan) -> str | None:
        if plan not in self._refusals:
            try:
                self.checked(plan)
                if self._check_shards and plan.tp > 1:
                    self._check_shards(self.network, plan)
            except ValueError as error:
                self._refusals[plan] = str(error)
            else:
                self._refusals[plan] = None
        return self._refusals[plan]
