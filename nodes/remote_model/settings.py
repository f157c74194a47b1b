"""What the nodes of a workflow have asked for, and the plan and devices that follow from it."""

import logging
from dataclasses import dataclass, field, replace

import torch

from ...parallel_core.hardware.devices import RemoteDevice
from ...parallel_core.hardware.selection import choose_devices, devices_on_offer, visible_gpus
from ...parallel_core.plan import Plan, cfg_group_plan
from .auto_plan import Auto

log = logging.getLogger("distri")


@dataclass(frozen=True)
class Settings:
    """What the Set nodes have chosen. An attachment, as only those survive a clone."""

    plan: Plan = field(default_factory=Plan)
    devices: tuple[str, ...] = ()  # empty for auto
    resident_percent: int | None = None  # None leaves it to the free memory
    shares: tuple[float, ...] = ()  # empty for auto
    auto: bool = False  # leaves the split to the planner
    approximate: bool = False  # is allowed to it
    nodes: tuple[str | None, ...] = ()  # the ids of those that have set all this

    def devices_from(self, host: torch.device, joined: list[RemoteDevice]) -> tuple[str, ...]:
        return choose_devices(self.devices, self.plan, host, visible_gpus(), joined)

    def resolved(
        self, host: torch.device, joined: list[RemoteDevice]
    ) -> tuple[Plan, tuple[str, ...], Auto | None]:
        """Under Auto the plan is that of one worker, until a run has shown its work."""
        listed, shares, gpus = self.devices, self.shares, visible_gpus()
        devices = self.devices_from(host, joined)
        if self.auto:
            offered = devices_on_offer(listed, len(shares), host, gpus, joined)
            return self.plan, devices, Auto(offered, self.approximate, shares)
        if len(listed) > len(devices):
            log.warning("Distri: the plan takes only the first %d listed devices", len(devices))
            shares = shares[: len(devices)]
        plan = replace(self.plan, shares=shares)
        if len(set(shares)) > 1 and len(set(cfg_group_plan(plan).shares)) == 1:
            log.warning(
                "Distri: the shares have no effect, since both halves of CFG parallel get the same "
                "work. For unequal cards use sequence, patch or tensor parallel."
            )
        return plan, devices, None
