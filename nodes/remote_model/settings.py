"""What the nodes of a workflow have asked for, and the plan and devices that follow from it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from ...parallel_core.caching.decision import unused_by_cache
from ...parallel_core.hardware.devices import RemoteDevice
from ...parallel_core.hardware.selection import choose_devices, devices_on_offer, visible_gpus
from ...parallel_core.plan import Plan, shares_in_effect
from .auto_plan import Auto
from .set_node_warnings import SetNode, warnings_of

log = logging.getLogger("distri")


@dataclass(frozen=True)
class Settings:
    """What the Set nodes have chosen. A patcher holds it as an attachment, which clones inherit."""

    plan: Plan = field(default_factory=Plan)
    devices: tuple[str, ...] = ()  # Empty means "auto".
    resident_percent: int | None = None  # None keeps as many blocks on the device as fit.
    shares: tuple[float, ...] = ()  # Empty means "auto".
    auto: bool = False  # If true, the planner chooses the split.
    allow_approximate: bool = False  # If true, the planner may choose an approximate mode.
    # This is what the nodes' input says: 0 leaves it to the planner. None means no such node.
    micro_batches: int | None = None
    # These are the Set nodes that the model has come through.
    nodes: tuple[SetNode, ...] = ()
    warnings: tuple[str, ...] = ()  # These tell of how the model was loaded.

    @property
    def node_ids(self) -> tuple[str | None, ...]:
        return tuple(node.node_id for node in self.nodes)

    def all_warnings(self) -> tuple[str, ...]:
        return (*self.warnings, *warnings_of(self.nodes), *unused_by_cache(self.plan))

    def devices_from(
        self, host_device: torch.device, joined: Sequence[RemoteDevice]
    ) -> tuple[str, ...]:
        """One device for each rank of the plan. `joined` are the devices of other machines."""
        return choose_devices(self.devices, self.plan, host_device, visible_gpus(), joined)

    def resolved(
        self, host_device: torch.device, joined: Sequence[RemoteDevice]
    ) -> tuple[Plan, tuple[str, ...], Auto | None]:
        """Return the plan with its shares, its devices, and what Auto may choose from.

        Under Auto the plan is that of one worker, until a run's first step has shown its work.
        """
        listed, shares = self.devices, self.shares
        devices = self.devices_from(host_device, joined)
        if self.auto:
            offered = devices_on_offer(listed, len(shares), host_device, visible_gpus(), joined)
            return self.plan, devices, Auto(offered, self.allow_approximate, shares)
        if len(listed) > len(devices):
            log.warning(
                "Distri: Set Devices lists %d devices, and the plan takes only the first %d, so "
                "the rest idle. Raise a degree, or use Distri Auto Parallel",
                len(listed),
                len(devices),
            )
            shares = shares[: len(devices)]
        plan = replace(self.plan, shares=shares)
        if len(set(shares)) > 1 and len(set(shares_in_effect(plan))) == 1:
            log.warning(
                "Distri: the shares have no effect, since both halves of CFG parallel get the same "
                "work. For unequal cards use batch, sequence, patch or tensor parallel."
            )
        return plan, devices, None
