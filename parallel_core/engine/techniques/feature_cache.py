"""Feature caches: a call whose features have barely changed is predicted. Approximate."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from ... import nested
from ...caching.decision import FIRST_BLOCK, Decider, order_of, threshold_of
from ...caching.frames import FrameHistories
from ...caching.predictor import FeatureCache
from ...caching.signals import Curve
from ...caching.skipping import Phase, Skipping
from ...layers.tensor.sharding import split_layers
from ...nested import Inputs
from ...plan import token_ratios
from ..mode import ExecutionMode
from .technique import Forward, Installation, PendingCall, Technique

if TYPE_CHECKING:
    from ..model_plan import ModelPlan


class FeatureCaching(Technique):
    """Joins one rank's `Decider`, which keeps the caches, to the wrappers that skip blocks."""

    def applies(self) -> bool:
        return self._plan.cache != "none"

    def check(self) -> None:
        model_plan, policy = self._model_plan, self._model_plan.policy
        try:
            if not (policy and policy.stacks and policy.signal):
                raise LookupError("it has no stack of transformer blocks that a policy names")
            model_plan.find_blocks()
            model_plan.model.get_submodule(policy.signal.layer)
        except (LookupError, AttributeError) as reason:
            raise ValueError(
                f"{self._plan.cache} cannot skip steps of {model_plan.family}: {reason}. Set the "
                "cache to none. In ComfyUI, the stock EasyCache node serves any model."
            ) from None

    def install(self, installation: Installation) -> None:
        policy, blocks = self._model_plan.policy, self._model_plan.blocks
        assert policy and policy.signal
        self._skipping = skipping = Skipping(installation.overrides)
        if self._plan.cache == "teacache":
            skipping.watch(installation.model, policy.signal, policy.stacks[0])
        if self._model_plan.predicts_layers:
            modules = [block.module for block in self._model_plan.all_blocks]
            skipping.predict_layers(split_layers(modules, policy.shards))
        else:
            skipping.predict_stacks(blocks, but_first=self._plan.cache == "first_block")
            skipping.skip_between_blocks(self._model_plan.between)
        installation.wrapped_layers.extend(skipping.predicted_layers)
        self._mesh = installation.mesh
        self.forget()

    def forget(self) -> None:
        plan, policy = self._plan, self._model_plan.policy
        assert policy and policy.signal
        frames = FrameHistories(
            self._mesh,
            token_ratios(plan),
            order_of(plan),
            count_tokens=partial(policy.tokens, self._model_plan.model),
            is_signal_by_token=not policy.signal.is_output,
        )
        self._decider = Decider(plan, self._mesh.cpu_group, frames)

    def decide(self, call: PendingCall, mode: ExecutionMode) -> ExecutionMode:
        def probe(cache: FeatureCache) -> Tensor:
            sums = call.probe(ExecutionMode(cache=cache, phase=Phase.PROBE))
            assert isinstance(sums, Tensor)
            return sums

        curve = _curve(self._model_plan, call.inputs)
        cache, skip = self._decider.decide(call.step_info, call.signature, curve, probe, call.agree)
        return replace(mode, cache=cache, phase=Phase.SKIP if skip else Phase.COMPUTE)

    def run(self, forward: Forward, inputs: Inputs, mode: ExecutionMode) -> object:
        if mode.phase is Phase.PROBE:
            # Models write into their options, which the pass after the probe needs unchanged.
            inputs = nested.map_leaves(lambda leaf: leaf, inputs)
        return self._skipping.run(partial(forward, inputs), mode.cache, mode.phase)


def describe_cache(model_plan: "ModelPlan", inputs: Inputs) -> str:
    """The cache's method and the settings that apply to this call, for the log."""
    plan, curve = model_plan.plan, _curve(model_plan, inputs)
    if plan.cache == "taylorseer":
        return f"taylorseer (interval {plan.cache_interval}, order {plan.cache_order})"
    return f"{plan.cache} ({curve.name}, threshold {threshold_of(plan, curve):g})"


def _curve(model_plan: "ModelPlan", inputs: Inputs) -> Curve:
    if model_plan.plan.cache == "first_block":
        return FIRST_BLOCK
    assert model_plan.policy and model_plan.policy.signal
    return model_plan.policy.signal.curve(model_plan.model, inputs)
