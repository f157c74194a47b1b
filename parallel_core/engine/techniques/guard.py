"""Refuses a model that reads a wrapped layer's weight and so goes round the wrapper."""

from contextlib import ExitStack

from ...layers.weight_guard import WeightGuard
from ...nested import Inputs
from ..mode import ExecutionMode
from .technique import Forward, Installation, Technique


class GuardWeights(Technique):
    """Keeps a `WeightGuard` on each of one rank's networks during a pass. Every plan has it."""

    def install(self, installation: Installation) -> None:
        self._guards = [
            WeightGuard(network, installation.wrapped_layers, installation.overrides)
            for network in installation.networks
        ]

    def run(self, forward: Forward, inputs: Inputs, mode: ExecutionMode) -> object:
        with ExitStack() as stack:
            for guard in self._guards:
                stack.enter_context(guard.watching())
            return forward(inputs)
