"""Sequence parallel for a model whose tokens cannot be split: attention alone is, by heads."""

from functools import partial

from torch import Tensor

from ...layers.attention import Attention
from ...layers.sequence.attention_alone import attend_by_heads
from ...nested import Inputs
from ...overrides import Overrides
from ...plan import token_degree, token_ratios
from ..mode import ExecutionMode
from .technique import Forward, Installation, Technique


class SplitAttentionAlone(Technique):
    """Gives each rank some heads of each large attention, and leaves all else whole."""

    def applies(self) -> bool:
        return self._model_plan.attention_alone is not None and token_degree(self._plan) > 1

    def check(self) -> None:
        if self._plan.ulysses != token_degree(self._plan):
            assert self._model_plan.policy
            raise ValueError(
                f"Only the attention of {self._model_plan.family} can be split, by heads, since "
                f"{self._model_plan.policy.unsplit_because}. Use Ulysses alone."
            )

    def install(self, installation: Installation) -> None:
        alone = self._model_plan.attention_alone
        assert alone
        self._group, self._is_unsplit = installation.mesh.tokens, False
        self._codec = installation.codec
        for layer in alone.layers_of(installation.model):
            forward = partial(alone.seam, self._attend, layer.forward)
            installation.overrides.set(layer, "forward", forward)

    def run(self, forward: Forward, inputs: Inputs, mode: ExecutionMode) -> object:
        with Overrides() as overrides:
            overrides.set(self, "_is_unsplit", mode.unsplit)
            return forward(inputs)

    def _attend(self, attention: Attention) -> Tensor:
        if self._is_unsplit:
            return attention.run()
        return attend_by_heads(self._group, token_ratios(self._plan), attention, self._codec)
