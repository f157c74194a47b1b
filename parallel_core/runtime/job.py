"""What a host asks of the workers, and what they need from it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from ..layers.bands import Bands
from ..layers.branches import Place
from ..nested import Inputs
from ..plan import Plan
from ..weights.patches import Patches
from ..weights.source import Source
from .functions import Packed


class Host(Protocol):
    def describe(self) -> dict[str, Any]:
        """The arguments of `imitate_host`."""

    def check_cancel(self) -> None:
        """Raise if the user has cancelled."""

    def is_cancelled(self) -> bool:
        """The same, for where an exception has no node to end."""

    def progress(self, total: int) -> Callable[[], None]:
        """Show a bar, and return the function that advances it."""

    def make_room(self, devices: Sequence[str], nbytes: int) -> None:
        """Free `nbytes` for each of `devices` that is the host's own."""

    def reserved_bytes(self, device: str) -> float:
        """What to leave free on a GPU."""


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
class Call:
    """One team's part of a denoiser call."""

    job: Job
    inputs: Inputs
    place: Place
    functions: Packed | None = None  # entries for `transformer_options`
    patches: Sequence[Any] = ()  # those among them, for messages
    bands: Callable[[int], Bands] | None = None  # as each band's ranks see them, in a UNet
    unsplit: bool = False  # every rank takes all bands or tokens
    half: tuple[range, int, list[int], bool] | None = None  # the arguments of `HalfBatch`


@dataclass(frozen=True)
class Need:
    """Bytes that a run takes on each device, beside the weights."""

    least: float = 0  # for which weights give way
    wanted: float = 0  # for which the host's other models do
