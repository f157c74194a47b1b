"""Runs a transformer's ControlNets before their denoiser, each as a split model of its own.

A ControlNet has the denoiser's plan, less the cache. So it has its own tokens, stale history and
codec's base, within the denoiser's call and graph. A UNet's ControlNet needs none of this, as it
lies on the UNet's bands and shares its techniques.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from torch import Tensor

from .. import nested
from ..caching.predictor import FeatureCache
from ..caching.skipping import Phase
from ..comm.group import Group
from ..layers.model_patches import BLOCKS, model_patches_in
from ..layers.sequence import residuals
from ..nested import CONTROLNET, CONTROLNETS, Inputs, Residuals
from ..plan import split, token_ratios
from .mode import ExecutionMode
from .model_plan import ModelPlan
from .techniques.technique import Forward, PendingCall
from .uploads import without_uploads

if TYPE_CHECKING:
    from .split_model import SplitModel

# This is the structure of some residuals, and for each tensor in it the number of its feature.
_Outline = tuple[object, list[int]]


class SplitControlNets:
    """Turns the ControlNets' arguments in a call into the denoiser's residuals.

    Each rank's split model has one, for as long as it lives.

    Attributes:
        splits: Each ControlNet's split model, by its number.
    """

    def __init__(
        self, denoiser: ModelPlan, group: Group, splits: Mapping[int, "SplitModel"]
    ) -> None:
        self.splits = splits
        self._denoiser, self._group, self._ratios = denoiser, group, token_ratios(denoiser.plan)
        # For each cache, what it has recorded of each ControlNet in the chain.
        self._outlines: WeakKeyDictionary[FeatureCache, dict[int, _Outline]] = WeakKeyDictionary()

    def decide(self, call: PendingCall, mode: ExecutionMode) -> ExecutionMode:
        """Add the ControlNets' modes to the denoiser's.

        They decide from the denoiser's signature, so all are stale or exact in the same calls.
        """
        modes = []
        for link, entry in enumerate(self._chain(call.inputs)):
            # A chain may hold one network twice, as a union with two types.
            step_info = call.step_info._replace(branch=(call.step_info.branch, link))
            own = replace(call, step_info=step_info, inputs=entry)
            modes.append(self.splits[entry["number"]].mode_for(own, mode.phase))
        return replace(mode, controlnets=tuple(modes))

    def with_residuals(self, forward: Forward, inputs: Inputs, mode: ExecutionMode) -> Inputs:
        """Return the denoiser's own inputs, whose residuals are as a host would have cut them."""
        chain = self._chain(inputs)
        if not chain:
            return inputs
        inputs = {name: value for name, value in inputs.items() if name != CONTROLNETS}
        if mode.phase is Phase.PROBE:  # It ends before the first residual is added.
            return inputs
        image_tokens = self._image_tokens(inputs, mode)
        modes = mode.controlnets or [ExecutionMode(unsplit=mode.unsplit)] * len(chain)
        # ControlNets that run in the host come first in a chain.
        total = self._from_host(inputs["control"] or {}, image_tokens)
        for link, (entry, own_mode) in enumerate(zip(chain, modes, strict=True)):
            if mode.cache and mode.phase is Phase.SKIP:
                own = self._predict(mode.cache, link)
            else:
                own = self._compute(forward, entry, own_mode, image_tokens)
                if mode.cache:
                    self._record(mode.cache, link, own)
            total = residuals.summed(total, own)
        if image_tokens is None:
            return inputs | {"control": total}
        last = self._denoiser.last_block_index
        return inputs | {"control": residuals.map_inner(lambda r: (r, image_tokens), total, last)}

    def _chain(self, inputs: Inputs) -> list[Inputs]:
        return [entry for entry in inputs.get(CONTROLNETS, ()) if entry["number"] in self.splits]

    def _image_tokens(self, inputs: Inputs, mode: ExecutionMode) -> int | None:
        """Count the tokens that the denoiser will divide. With None, its residuals are whole."""
        may_add_tokens = any(site != BLOCKS for site, *_ in model_patches_in(inputs))
        if self._group.size == 1 or mode.unsplit or may_add_tokens:
            return None
        policy, model = self._denoiser.policy, self._denoiser.model
        assert policy
        references = nested.tensors([inputs.get(name) for name in policy.references])
        images = [nested.tensors(inputs)[0], *references]
        return sum(policy.tokens(model, image.shape) for image in images)

    def _from_host(self, given: Any, image_tokens: int | None) -> Residuals:
        """The host sends a residual whole, or once it knows the tokens, as (part, their count)."""
        if image_tokens is None:
            return given
        own = split(image_tokens, self._ratios)[self._group.rank]

        def part_of(residual: Tensor | tuple[Tensor, int]) -> Tensor:
            return residual[0] if isinstance(residual, tuple) else residual[:, own.start : own.stop]

        return residuals.map_inner(part_of, given, self._denoiser.last_block_index)

    def _compute(
        self, forward: Forward, entry: Inputs, mode: ExecutionMode, image_tokens: int | None
    ) -> Residuals:
        controlnet = self.splits[entry["number"]]
        with without_uploads(controlnet.model_plan.model, controlnet.model_plan.policy):
            own: Any = controlnet.run(forward, entry | {CONTROLNET: True}, mode)
        if self._group.size == 1 or mode.unsplit:
            return own
        group, tokens, last = self._group, controlnet.image_tokens, self._denoiser.last_block_index
        assert tokens
        if image_tokens is None:
            return residuals.gathered(own, group, self._ratios, tokens)
        return residuals.for_denoiser(own, group, self._ratios, tokens, image_tokens, last)

    def _record(self, cache: FeatureCache, link: int, own: Residuals) -> None:
        """Keep the residuals that a skipped call needs, so that it can skip the ControlNet too.

        The cached effect of a stack holds those that are added within it, which is all but the
        last block's. If single layers are predicted, it holds none.
        """
        kept: object = own
        if not self._denoiser.predicts_layers:
            kept = residuals.map_inner(lambda _: None, own, self._denoiser.last_block_index)
        features, numbers = nested.distinct(nested.tensors(kept))
        for number, feature in enumerate(features):
            cache.record(_feature_name(link, number), feature)
        self._outlines.setdefault(cache, {})[link] = (nested.tree_spec(kept), numbers)

    def _predict(self, cache: FeatureCache, link: int) -> Residuals:
        spec, numbers = self._outlines[cache][link]
        features = {number: cache.predict(_feature_name(link, number)) for number in set(numbers)}
        return nested.unflatten(spec, (features[number] for number in numbers))


def _feature_name(link: int, number: int) -> str:
    return f"residual {number} of ControlNet {link}"
