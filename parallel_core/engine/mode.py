"""What is decided about a call before it runs."""

from dataclasses import dataclass, field

from ..caching.predictor import FeatureCache
from ..caching.skipping import Phase
from ..layers.bases import BaseMode
from ..layers.patch.stale import StaleMode


@dataclass(frozen=True)
class ExecutionMode:
    """Everything that one pass through the model depends on, beside its inputs and weights.

    Techniques decide this first and then run without deciding anything, so the mode is also the
    key of the CUDA graph that may replace the pass.
    """

    stale_mode: StaleMode = field(default_factory=StaleMode)
    base_mode: BaseMode = field(default_factory=BaseMode)
    cache: FeatureCache | None = None
    phase: Phase = Phase.COMPUTE
    unsplit: bool = False  # If true, every rank computes all bands or tokens.
    # If a transformer's ControlNets keep state, these are their own modes, in the chain's order.
    controlnets: tuple["ExecutionMode", ...] = ()

    @property
    def name(self) -> str:
        if self.unsplit:
            return "unsplit"
        if self.phase is Phase.COMPUTE:
            return "stale" if self.stale_mode.stale else "exact"
        return "skipped" if self.phase is Phase.SKIP else "probe"

    @property
    def retired(self) -> bool:
        """Whether a buffer of this mode has been given up, which makes its graph useless."""
        states = (self.stale_mode.history, self.base_mode.bases, self.cache, *self.controlnets)
        return any(state and state.retired for state in states)
