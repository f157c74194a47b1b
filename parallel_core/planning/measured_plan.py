"""What a comparison with one card has found, as the planner takes it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..plan import Plan, describe


@dataclass(frozen=True)
class MeasuredPlan:
    """A step of one work under a plan, beside the same step in stock ComfyUI.

    Attributes:
        plan: The plan, with its shares.
        devices: One for each rank.
        seconds: How long the step took under the plan.
        stock_seconds: How long it took in stock ComfyUI. None means that it did not fit one card.
        is_streamed: Whether the plan offloaded weights. Free memory decides that at each run.
        is_stock_streamed: Whether stock ComfyUI did.
    """

    plan: Plan
    devices: tuple[str, ...]
    seconds: float
    stock_seconds: float | None
    is_streamed: bool = False
    is_stock_streamed: bool = False

    @property
    def gain(self) -> float | None:
        return self.stock_seconds and self.stock_seconds / self.seconds

    def is_of(self, plan: Plan, devices: Sequence[str], is_streamed: bool) -> bool:
        """Plans that read alike run alike, whatever their fields that have no effect."""
        is_same_place = (self.devices, self.is_streamed) == (tuple(devices), is_streamed)
        return is_same_place and describe(self.plan) == describe(plan)

    def __str__(self) -> str:
        """The figure, as the end of a sentence."""
        if self.gain is None:
            return f"{in_seconds(self.seconds)} for a step"
        return f"{self.gain:.2f} times the speed of stock ComfyUI on one card"


def in_seconds(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.0f} ms"
