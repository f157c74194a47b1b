"""Divides a transformer's tokens among the ranks, for sequence and for patch parallelism."""

from collections.abc import Sequence

from ...caching.skipping import Phase
from ...layers import model_patches
from ...layers.sequence.split_stack import SplitStacks, idle_attention
from ...layers.sequence.stack_pass import SplitAttention
from ...layers.sequence.tokens import check_token_count
from ...layers.sequence.ulysses_ring import SequenceAttention
from ...nested import Inputs
from ...plan import micro_batches_of, token_degree, token_ratios
from ..mode import ExecutionMode
from .technique import Forward, Installation, Technique


class TokenSplit(Technique):
    """Cuts the tokens at a stack's first block, and gathers them after its last.

    A subclass says how self-attention reaches the other ranks' tokens.
    """

    NAME: str  # This begins the sentence of a refusal.

    def check(self) -> None:
        model_plan = self._model_plan
        if model_plan.policy and (reason := model_plan.policy.unsplit_because):
            model_plan.refuse(self.NAME, f"{model_plan.family}, and infers none, since {reason}")
        if not (model_plan.policy and model_plan.policy.stacks):
            model_plan.refuse(self.NAME, model_plan.family)
        try:
            model_plan.find_blocks()
        except LookupError as reason:
            model_plan.refuse(self.NAME, f"this {model_plan.family}: {reason}")

    def check_latent(self, shape: Sequence[int]) -> None:
        model_plan = self._model_plan
        assert model_plan.policy
        tokens = model_plan.policy.tokens(model_plan.model, shape)
        check_token_count(model_plan.family, tokens, token_degree(self._plan))

    def install(self, installation: Installation) -> None:
        model_plan, group = self._model_plan, installation.mesh.tokens
        ratios = token_ratios(self._plan)
        self._stacks = SplitStacks(
            model_plan.family, model_plan.blocks, model_plan.between, group, ratios
        )
        self._stacks.wrap_attention(installation.overrides)
        installation.stacks.append(self._stacks)

    def finish_install(self, installation: Installation) -> None:
        # The cut lies around the feature cache, which therefore keeps only this rank's tokens.
        self._stacks.wrap_blocks(installation.overrides)

    def run(self, forward: Forward, inputs: Inputs, mode: ExecutionMode) -> object:
        if mode.unsplit:
            with self._stacks.unsplit():
                return forward(inputs)
        if mode.phase is Phase.SKIP:
            return self._run_with(idle_attention, forward, inputs)
        return self._compute(forward, inputs, mode)

    @property
    def image_tokens(self) -> int | None:
        return self._stacks.image_tokens

    def _compute(self, forward: Forward, inputs: Inputs, mode: ExecutionMode) -> object:
        """Call `_run_with`, with this technique's attention."""
        raise NotImplementedError

    def _run_with(self, attention: SplitAttention, forward: Forward, inputs: Inputs) -> object:
        # The stacks cut a ControlNet's lists of residuals in place, so they get copies.
        copies: list[list[object]] = []

        def copy_lists(residuals: Sequence[object] | dict[str, Sequence[object]]) -> object:
            if isinstance(residuals, dict):
                return {key: copy_lists(row) for key, row in residuals.items()}
            copies.append(list(residuals))
            return copies[-1]

        model_plan = self._model_plan
        given = [name for name in model_plan.residuals if inputs.get(name) is not None]
        inputs = inputs | {name: copy_lists(inputs[name]) for name in given}
        sites, blocks = model_plan.sites, model_plan.blocks
        gathers_each = any(site.between_blocks for site in model_patches.sites_in(inputs, sites))
        with self._stacks.serving(attention, copies, gathers_each):
            return forward(model_patches.on_all_tokens(inputs, sites, self._stacks, blocks))


class SequenceParallel(TokenSplit):
    """Ulysses, ring attention, or both. Exact."""

    NAME = "Sequence"

    def applies(self) -> bool:
        # Micro-batches, and a cache that predicts single layers, need the seam on one rank too.
        owners = token_degree(self._plan) * micro_batches_of(self._plan)
        needs_attention = owners > 1 or self._model_plan.predicts_layers
        return self._plan.patch == 1 and needs_attention and not self._model_plan.attention_alone

    def check(self) -> None:
        if token_degree(self._plan) > 1:  # On one rank, the technique that needs this one refuses.
            super().check()

    def install(self, installation: Installation) -> None:
        super().install(installation)
        plan, group = self._plan, installation.mesh.tokens
        self._attention = SequenceAttention(
            group, plan.ulysses, token_ratios(plan), installation.codec
        )

    def _compute(self, forward: Forward, inputs: Inputs, mode: ExecutionMode) -> object:
        return self._run_with(self._attention, forward, inputs)
