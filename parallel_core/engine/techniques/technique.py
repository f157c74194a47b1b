"""What all techniques have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from torch import nn

from ...caching.decision import Agree
from ...comm.codecs import Codec, codec_for
from ...comm.mesh import Mesh
from ...layers.branch_state import Signature, StepInfo
from ...layers.sequence.split_stack import SplitStacks
from ...nested import Inputs
from ...overrides import Overrides
from ..mode import ExecutionMode

if TYPE_CHECKING:
    from ..model_plan import ModelPlan

Forward = Callable[[Inputs], object]


@dataclass(frozen=True)
class Installation:
    """What the techniques share while they wrap one rank's model."""

    mesh: Mesh
    overrides: Overrides  # Every change goes through this, so that it can be undone.
    model: nn.Module
    networks: "dict[nn.Module, ModelPlan]"  # The model, and the ControlNets that run within it.
    # The layers whose result is right only if their `forward` is called. Techniques add theirs.
    wrapped_layers: list[nn.Module] = field(default_factory=list)
    stacks: list[SplitStacks] = field(default_factory=list)  # A split of the tokens adds its own.

    @cached_property
    def codec(self) -> Codec:
        """All techniques send through this one object, since `residual` counts a call's parts."""
        return codec_for(self.networks[self.model].plan)


@dataclass(frozen=True)
class PendingCall:
    """What a technique may base its decision on. All of it is the same on every rank."""

    step_info: StepInfo
    signature: Signature
    inputs: Inputs
    probe: Callable[[ExecutionMode], object]  # Runs a pass, perhaps by replaying a graph.
    agree: Agree


class Technique:
    """One technique, for one model under one plan. Each method does nothing unless overridden.

    The checks need neither weights nor ranks, and run on a new object in any process. An object
    that is installed belongs to one rank's `SplitModel`, and lives as long as that does.
    """

    def __init__(self, model_plan: "ModelPlan") -> None:
        self._model_plan, self._plan = model_plan, model_plan.plan

    def applies(self) -> bool:
        """Whether the plan asks for this technique. If not, no other method is called."""
        return True

    def check(self) -> None:
        """Raise a `ValueError` with a remedy if the model cannot take this technique."""

    def check_latent(self, shape: Sequence[int]) -> None:
        """Raise a `ValueError` with a remedy if a latent of this shape cannot be split."""

    def install(self, installation: Installation) -> None:
        """Wrap the model's layers, around the wrappers of the earlier techniques."""

    def finish_install(self, installation: Installation) -> None:
        """Add what must lie around the later techniques too. This is called in reverse order."""

    def forget(self) -> None:
        """Drop all that is kept from one call to the next."""

    def decide(self, call: PendingCall, mode: ExecutionMode) -> ExecutionMode:
        """Add this technique's decision to those of the techniques around it."""
        return mode

    def awaits_buffers(self, step_info: StepInfo, signature: Signature) -> bool:
        """Whether a later call of this run will allocate large buffers, outside any graph."""
        return False

    def run(self, forward: Forward, inputs: Inputs, mode: ExecutionMode) -> object:
        """Run one pass, in which `forward` is the model inside the earlier techniques.

        A CUDA graph may replace this method, so it may depend on nothing but its arguments.
        """
        return forward(inputs)

    @property
    def image_tokens(self) -> int | None:
        """How many image tokens the last pass divided among the ranks, if it divided any."""
        return None
