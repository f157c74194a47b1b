"""The machine as the planner sees it: speeds that are measured once and kept, and free memory."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import partial
from itertools import takewhile
from pathlib import Path

import torch

from ...comm.transport import Transport
from ...env import memory_limit
from ...hardware.devices import is_cpu, machine_of
from ...hardware.selection import name_of
from ...planning.machine import Device, Link, Machine, Speed
from .interface import Host
from .measurements import MeasurementFile
from .pool import WorkerError
from .session import Session

_MEASURING_BYTES = 1.5e9
_ALIKE = 1.15  # Cards of one name that differ by less than this factor are taken as equal.

log = logging.getLogger("distri")


class HardwareProfiler:
    """Has the session's workers measure their devices. It lives in the host, beside the session."""

    def __init__(self, host: Host, session: Session, file: Path) -> None:
        self._host, self._session, self._measurements = host, session, MeasurementFile(file)
        # This is what each GPU had free when it was last seen, with all that could be unloaded.
        self._free_bytes: dict[str, float] = {}
        # These stay out of Auto's plans until the workers stop. Each value is the error.
        self._unusable: dict[str, str] = {}
        self._link_errors: dict[tuple[str, ...], str] = {}  # The keys are devices.

    def of_usable(self, devices: Sequence[str], dtype: torch.dtype) -> Machine:
        """As `machine`, less any card whose worker fails, as when another program has filled it."""
        if not self._session.devices:
            self._unusable.clear()
        while True:
            usable = [device for device in devices if device not in self._unusable] or devices
            for device in (device for device in devices if device not in usable):
                log.warning(
                    "Distri: Auto leaves out %s, whose worker has failed. To try it again, stop "
                    "the workers. %s",
                    device,
                    self._unusable[device],
                )
            try:
                return self.machine(usable, dtype)
            except (WorkerError, torch.cuda.OutOfMemoryError) as error:
                failed = self._session.worker_group.failed_device or ""
                if self._session.was_stopped or failed not in usable or len(set(usable)) == 1:
                    raise
                self._unusable[failed] = str(error)

    def machine(self, devices: Sequence[str], dtype: torch.dtype) -> Machine:
        """The kept speeds and the free memory. Workers start only for what is not known yet."""
        machine = self._measurements.get(devices, dtype, self.transport_for(devices))
        if machine is None:
            if any(map(machine_of, self._session.devices)) and not any(map(machine_of, devices)):
                # These workers have the network's transport, and the run will start others.
                self._session.close()
            machine = _evened(self.measure(devices, dtype))
            # A link that failed is tried anew after a restart.
            is_lasting = len(devices) == 1 or machine.link is not None
            # Measuring may have given a transport up, so the figure is that of the next.
            self._measurements.put(machine, dtype, self.transport_for(devices), is_lasting)
        if machine.link is None:
            self._warn_of_link(devices)
        free = self.free_bytes(devices)
        with_memory = (replace(device, free_bytes=free[device.name]) for device in machine.devices)
        return replace(machine, devices=tuple(with_memory), transport=self.transport_for(devices))

    def transport_for(self, devices: Sequence[str]) -> Transport:
        """The transport that would join these devices now: the best that has not failed."""
        return self._session.worker_group.usable_transports(devices)[0]

    def measure(self, devices: Sequence[str], dtype: torch.dtype) -> Machine:
        """Measure now. If the workers cannot be joined, the result has speeds and no link."""
        log.info("Distri: measuring %s, once", ", ".join(devices))
        measuring = partial(
            self._session.auxiliary, devices, "measuring", needs=[_MEASURING_BYTES] * len(devices)
        )
        try:
            with measuring() as workers:
                results = workers.measure(dtype)
        except (WorkerError, ValueError) as error:
            if len(devices) == 1 or self._session.was_stopped:
                raise
            self._link_errors[tuple(devices)] = str(error)
            self._warn_of_link(devices)
            with measuring(joined=False) as workers:
                results = workers.measure(dtype)
        speeds = [Speed(**result["speed"]) for result in results]
        links = [Link(**result["link"]) for result in results if result["link"]]
        alone = inner = None
        if len(set(devices)) < len(devices):  # Workers that share a device slow each other down.
            alone = self.measure(devices[:1], dtype).devices[0].speed
        local = tuple(takewhile(lambda device: not machine_of(device), devices))
        if 1 < len(local) < len(devices):  # The slowest link is then the network's, and not theirs.
            inner = self.measure(local, dtype).link
        slowest = min(links, key=lambda link: link.rate, default=None)
        return Machine(
            tuple(map(Device, devices, speeds)), slowest, alone, inner, self.transport_for(devices)
        )

    def free_bytes(self, devices: Sequence[str]) -> dict[str, float]:
        """What each worker could have with all else unloaded. A CPU has only the user's limit."""
        if is_cpu(devices[0]):
            return dict.fromkeys(devices, memory_limit())
        # If every device was seen before, only running workers are asked, so that none restarts.
        running = self._session.devices
        has_seen_all = running and not is_cpu(running[0]) and self._free_bytes.keys() >= {*devices}
        asked = running if has_seen_all else devices
        with self._session.auxiliary(asked, "measuring", joined=False) as workers:
            reports = list(zip(asked, workers.gpu_memory(), strict=True))
        for device, gpu in reports:
            ours = sum(report["reserved"] for other, report in reports if other == device)
            hosts = self._host.reclaimable_bytes(device) - self._host.reserved_bytes(device)
            self._free_bytes[device] = gpu["free"] + ours + hosts
        return {d: min(self._free_bytes[d] / devices.count(d), memory_limit()) for d in devices}

    def forget_free_bytes(self) -> None:
        self._free_bytes.clear()

    def _warn_of_link(self, devices: Sequence[str]) -> None:
        if error := self._link_errors.get(tuple(devices)):
            log.warning(
                "Distri: the link between the cards cannot be measured, so Auto shares no picture "
                "among them until ComfyUI restarts: %s",
                error,
            )


def _evened(machine: Machine) -> Machine:
    """Give alike cards their mean speed, so that noise does not give them unequal shares."""

    def alike(a: Device, b: Device) -> bool:
        is_close = 1 / _ALIKE < a.speed.matmul / b.speed.matmul < _ALIKE
        return a.name == b.name or (name_of(a.name) == name_of(b.name) and is_close)

    devices = []
    for device in machine.devices:
        figures = (astuple(other.speed) for other in machine.devices if alike(device, other))
        means = map(statistics.mean, zip(*figures, strict=True))
        devices.append(Device(device.name, Speed(*means)))
    return replace(machine, devices=tuple(devices))
