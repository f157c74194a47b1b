"""Runs each block through `torch.compile`. Exact, but for rounding."""

from ... import nested
from ...layers.compiled import CompiledBlocks
from ...nested import Inputs
from ..mode import ExecutionMode
from .technique import Forward, Installation, Technique


class Compile(Technique):
    """Compiles one rank's blocks, and pauses that for calls which hold a node's code."""

    def applies(self) -> bool:
        return self._plan.compile

    def install(self, installation: Installation) -> None:
        model_plans = installation.networks.values()
        blocks = [block for model_plan in model_plans for block in model_plan.compilable()]
        has_policy = self._model_plan.has_written_policy
        self._compiled = CompiledBlocks(blocks, installation.overrides, has_policy=has_policy)

    def finish_install(self, installation: Installation) -> None:
        self._compiled.shield_replacements()

    def run(self, forward: Forward, inputs: Inputs, mode: ExecutionMode) -> object:
        # Code from a node may keep state that a compiler would freeze, and is new at each call.
        options = inputs.get("transformer_options") or {}
        self._compiled.is_paused = any(map(callable, nested.leaves(options)))
        return forward(inputs)
