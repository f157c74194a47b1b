"""What a host asks of the workers, and what they need from it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from ..plan import Plan
from ..weights.patches import Patches
from ..weights.source import Source


class Host(Protocol):
    def describe(self) -> dict[str, Any]:
        """The arguments of `imitate_host`."""

    def check_cancel(self) -> None:
        """Raise if the user has cancelled."""

    def progress(self, total: int) -> Callable[[], None]:
        """Show a bar, and return the function that advances it."""

    def make_room(self, devices: Sequence[str], nbytes: int) -> None:
        """Free `nbytes` for each of `devices` that is the host's own."""

    def reserved_bytes(self) -> float:
        """What to leave free on each GPU."""


@dataclass(frozen=True)
class Job:
    model_id: Hashable
    source: Source
    patches_id: Hashable
    patches: Patches
    plan: Plan
    devices: tuple[str, ...]
    resident_percent: int | None = None  # None keeps as many blocks on the device as fit

    @property
    def team(self) -> Plan:
        """The plan of the ranks that share a half of the batch."""
        return replace(self.plan, cfg=1)


@dataclass(frozen=True)
class Need:
    """Bytes that a run takes on each device, beside the weights."""

    least: float = 0  # for which weights give way
    wanted: float = 0  # for which the host's other models do
