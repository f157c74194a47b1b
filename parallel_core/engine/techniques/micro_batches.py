"""Micro-batches: one part of a rank's tokens computes while another's data travel. Exact."""

import importlib.util
from collections.abc import Sequence
from typing import NoReturn

from ...caching.skipping import Phase
from ...layers.micro_batches.queue import BlockQueue
from ...layers.model_patches import sites_in
from ...layers.sequence.tokens import check_micro_batch_count
from ...layers.tensor.sharding import split_layers
from ...nested import Inputs
from ...plan import micro_batches_of, split, token_ratios
from ..mode import ExecutionMode
from .technique import Forward, Installation, Technique


class MicroBatches(Technique):
    """Queues the blocks that sequence parallel has cut. That runs on one rank too, for this."""

    def applies(self) -> bool:
        return micro_batches_of(self._plan) > 1

    def check(self) -> None:
        model_plan, policy = self._model_plan, self._model_plan.policy
        if self._plan.patch > 1:
            self._refuse("they do not work with patch parallel", ", or use sequence parallel")
        if not (policy and policy.stacks):
            self._refuse(f"the tokens of {model_plan.family} cannot be split")
        try:
            model_plan.find_blocks()
        except LookupError as reason:
            self._refuse(f"the tokens of this {model_plan.family} cannot be split: {reason}")
        if not importlib.util.find_spec("greenlet"):
            self._refuse("the package greenlet is missing", ", or run: pip install greenlet")

    def check_latent(self, shape: Sequence[int]) -> None:
        model_plan = self._model_plan
        assert model_plan.policy
        tokens = model_plan.policy.tokens(model_plan.model, shape)
        fewest = min(map(len, split(tokens, token_ratios(self._plan))))
        check_micro_batch_count(model_plan.family, fewest, self._plan.micro_batches)

    def install(self, installation: Installation) -> None:
        model_plan, between = self._model_plan, self._model_plan.between
        assert model_plan.policy
        self._queue = BlockQueue(installation.stacks[-1], self._plan.micro_batches)
        modules = [block.module for block in model_plan.blocks]
        self._queue.wrap(
            installation.overrides,
            model_plan.blocks,
            [block.module for block in between.second_blocks]
            + [layer.module for layer in between.frame_layers],
            split_layers(modules, model_plan.policy.shards).gathered,
        )

    def run(self, forward: Forward, inputs: Inputs, mode: ExecutionMode) -> object:
        # A probe ends within its first block, where it compares all of the rank's tokens.
        if mode.unsplit or mode.phase is Phase.PROBE:
            return forward(inputs)
        # These model patches need all tokens at every block, so no micro-batch could run ahead.
        if any(s.tokens or s.between_blocks for s in sites_in(inputs, self._model_plan.sites)):
            return forward(inputs)
        with self._queue.serving():
            return forward(inputs)

    def _refuse(self, reason: str, other_remedy: str = "") -> NoReturn:
        raise ValueError(
            f"micro_batches is {self._plan.micro_batches}, but {reason}. Set it to 1{other_remedy}."
        )
