"""What a host asks of the workers, and what they need from it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from ..comfyui.lora import Patches
from ..comfyui.source import Source
from ..layers.branch_state import StepInfo
from ..layers.patch.bands import Bands
from ..nested import Inputs
from ..plan import Plan, cfg_group_plan, tp_ratios
from .patch_serializer import SerializedPatches


class Host(Protocol):
    def describe(self) -> dict[str, Any] | None:
        """The arguments of `imitate_host`, or None if there is no ComfyUI."""

    def check_cancel(self) -> None:
        """Raise if the user has cancelled."""

    def is_cancelled(self) -> bool:
        """The same, for where an exception has no node to end."""

    def progress(self, total: int) -> Callable[[], None]:
        """Show a bar, and return the function that advances it."""

    def make_room(self, devices: Sequence[str], nbytes: int) -> None:
        """Free `nbytes` for each of `devices` that is the host's own."""

    def spare_bytes(self, device: str) -> float:
        """What `make_room` could free there."""

    def reserved_bytes(self, device: str) -> float:
        """What to leave free on a GPU."""


@dataclass(frozen=True, eq=False)
class ControlNetSpec:
    """A ControlNet that the workers run."""

    number: int
    config: dict[str, Any]
    weights: dict[str, Tensor]
    nbytes: int  # on a device

    def share_of(self, plan: Plan) -> float:
        """The bytes on the rank that has the most."""
        heads = tp_ratios(plan)
        return self.nbytes * max(heads) / sum(heads)


@dataclass(frozen=True)
class Job:
    model_id: Hashable
    source: Source
    patches_id: Hashable
    patches: Patches
    plan: Plan
    devices: tuple[str, ...]
    resident_percent: int | None = None  # None keeps as many blocks on the device as fit
    controls: tuple[ControlNetSpec, ...] = ()

    @property
    def team(self) -> Plan:
        return cfg_group_plan(self.plan)


@dataclass(frozen=True)
class Call:
    """One team's part of a denoiser call."""

    job: Job
    inputs: Inputs
    step_info: StepInfo
    functions: SerializedPatches | None = None  # entries for `transformer_options`
    patches: Sequence[Any] = ()  # those among them, for messages
    bands: Callable[[int], Bands] | None = None  # as each band's ranks see them, in a UNet
    last_block: int | None = None  # in a transformer: its residual is added to all tokens
    unsplit: bool = False  # every rank takes all bands or tokens
    half: tuple[range, int, list[int], bool] | None = None  # the arguments of `BatchPadding`
