"""Refuses a model that reads a wrapped layer's weight and so goes round the wrapper."""

from contextlib import ExitStack

from ...layers.weight_guard import WeightGuard
from ...nested import Inputs
from ...overrides import Overrides
from ..mode import ExecutionMode
from .technique import Forward, Installation, Technique


class GuardWeights(Technique):
    """Keeps a `WeightGuard` on each of one rank's networks during a pass. Every plan has it."""

    def install(self, installation: Installation) -> None:
        self._is_watching = False
        self._guards = [
            WeightGuard(network, installation.wrapped_layers, installation.overrides)
            for network in installation.networks
        ]

    def run(self, forward: Forward, inputs: Inputs, mode: ExecutionMode) -> object:
        if self._is_watching:  # The blocks are a pass of their own, within the forward.
            return forward(inputs)
        with ExitStack() as stack:
            stack.enter_context(Overrides()).set(self, "_is_watching", True)
            for guard in self._guards:
                stack.enter_context(guard.watching())
            return forward(inputs)
