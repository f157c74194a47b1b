"""The machine as the planner sees it: speeds that are measured once and kept, and free memory."""

import json
import logging
import math
import os
import platform
import statistics
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from ...comm.transport import SHARED_MEMORY, transports_for
from ...env import memory_limit, transport_setting
from ...hardware.devices import is_cpu, machine_of
from ...hardware.selection import name_of
from ...planning.machine import Device, Link, Machine, Speed
from ..job import Host
from .pool import WorkerError
from .session import Session

_METHOD = 1  # another way of measuring makes the kept figures void
_PROBE_BYTES = 1.5e9
_ALIKE = 1.15  # cards of one name that differ by less than this are taken as equal

log = logging.getLogger("distri")


class HardwareProfiler:
    def __init__(self, host: Host, session: Session, file: Path) -> None:
        self._host, self._session, self._file = host, session, file
        self._unsaved: dict[str, Any] = {}
        self._free: dict[str, float] = {}  # by GPU, as last seen, with what we hold there
        self._unusable: set[str] = set()

    def of_usable(self, devices: Sequence[str], dtype: torch.dtype) -> Machine:
        """Less any card on which a worker fails, as when another program has filled it."""
        if not self._session.devices:
            self._unusable.clear()
        while True:
            usable = [device for device in devices if device not in self._unusable] or devices
            try:
                return self.machine(usable, dtype)
            except (WorkerError, torch.cuda.OutOfMemoryError) as error:
                failed_device = self._session.worker_group.failed_device or ""
                if (
                    self._session.was_stopped
                    or failed_device not in usable
                    or len(set(usable)) == 1
                ):
                    raise
                log.warning(
                    "Distri: Auto leaves out %s until the workers stop: %s", failed_device, error
                )
                self._unusable.add(failed_device)

    def forget_rooms(self) -> None:
        self._free.clear()

    def machine(self, devices: Sequence[str], dtype: torch.dtype) -> Machine:
        """It starts workers only on devices that it has not seen yet."""
        key, kept = _key(devices, dtype), self._read()
        if key in kept and not _is_whole(kept[key], len(devices)):
            log.warning("Distri: %s is damaged, so the devices are measured again", self._file)
            del kept[key]
        if key not in kept:
            kept[key] = _plain(_evened(self.measure(devices, dtype)))
            is_linked = len(devices) == 1 or kept[key]["link"] is not None
            self._write(kept, key, works=is_linked and not self._session.worker_group.broken)
        machine, rooms = _parsed(kept[key], devices), self.rooms(devices)
        return replace(
            machine, devices=tuple(replace(c, free_bytes=rooms[c.name]) for c in machine.devices)
        )

    def measure(self, devices: Sequence[str], dtype: torch.dtype) -> Machine:
        log.info("Distri: measuring %s, once", ", ".join(devices))
        measuring = partial(
            self._session.apart, devices, "measuring", needs=[_PROBE_BYTES] * len(devices)
        )
        try:
            with measuring() as ask:
                found = ask("measure", dtype=dtype)
        except (WorkerError, ValueError) as error:
            if len(devices) == 1 or self._session.was_stopped:
                raise
            log.warning("Distri: the links cannot be measured: %s", error)
            with measuring(joined=False) as ask:
                found = ask("measure", dtype=dtype)
        cards = (Device(d, Speed(*speed)) for d, (speed, _) in zip(devices, found, strict=True))
        links = [Link(*link) for _, link in found if link]
        shared = len(set(devices)) < len(devices)
        alone = self.measure(devices[:1], dtype).devices[0].speed if shared else None
        own = tuple(takewhile(lambda device: not machine_of(device), devices))
        inner = self.measure(own, dtype).link if 1 < len(own) < len(devices) else None
        return Machine(
            tuple(cards), min(links, key=lambda link: link.rate, default=None), alone, inner
        )

    def rooms(self, devices: Sequence[str]) -> dict[str, float]:
        """With all else unloaded that can be. CPU workers have no limit but the user's."""
        if is_cpu(devices[0]):
            return dict.fromkeys(devices, memory_limit())
        # Only the workers that run, if that will do: others would have to be started again.
        running = self._session.devices
        has_seen = running and not is_cpu(running[0]) and self._free.keys() >= set(devices)
        asked = running if has_seen else devices
        with self._session.apart(asked, "measuring", joined=False) as ask:
            answers = list(zip(asked, ask("room"), strict=True))
        for device, (free, _) in answers:
            ours = sum(held for other, (_, held) in answers if other == device)
            spare = self._host.spare_bytes(device) - self._host.reserved_bytes(device)
            self._free[device] = free + ours + spare
        return {d: min(self._free[d] / devices.count(d), memory_limit()) for d in devices}

    def _read(self) -> dict[str, Any]:
        try:
            return {**json.loads(self._file.read_text(encoding="utf-8")), **self._unsaved}
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, TypeError, RecursionError):
            if not self._unsaved:
                log.warning("Distri: %s is damaged, so the devices are measured again", self._file)
        return dict(self._unsaved)

    def _write(self, kept: dict[str, Any], key: str, works: bool) -> None:
        """A link that failed, or fell back, is not kept past a restart."""
        self._unsaved[key] = kept[key]
        if not works:
            return
        scratch = self._file.with_suffix(f".{os.getpid()}")
        lasting = {k: v for k, v in kept.items() if k == key or k not in self._unsaved}
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            scratch.write_text(json.dumps(lasting, indent=1), encoding="utf-8")
            scratch.replace(self._file)
            del self._unsaved[key]
        except OSError as error:
            log.warning("Distri: the measurements last only until a restart: %s", error)


def _key(devices: Sequence[str], dtype: torch.dtype) -> str:
    names = [f"{device} {name_of(device)}" for device in devices]
    if is_cpu(devices[0]):
        names.append(f"{torch.get_num_threads()} threads")
    transport = transport_setting() or "any transport"
    if len(devices) > 1 and transports_for(devices)[0] == SHARED_MEMORY:
        transport = SHARED_MEMORY.name  # without NCCL, a figure for "any transport" is gloo's
    facts = [platform.node(), *names, dtype, transport, torch.__version__, f"method {_METHOD}"]
    return ", ".join(map(str, facts))


def _evened(machine: Machine) -> Machine:
    """So that noise does not give equal cards unequal shares."""

    def alike(a: Device, b: Device) -> bool:
        close = 1 / _ALIKE < a.speed.matmul / b.speed.matmul < _ALIKE
        return a.name == b.name or (name_of(a.name) == name_of(b.name) and close)

    cards = []
    for card in machine.devices:
        figures = (astuple(other.speed) for other in machine.devices if alike(card, other))
        cards.append(Device(card.name, Speed(*map(statistics.mean, zip(*figures, strict=True)))))
    return replace(machine, devices=tuple(cards))


def _plain(machine: Machine) -> dict[str, Any]:
    return {
        "speeds": [vars(card.speed) for card in machine.devices],
        "link": machine.link and vars(machine.link),
        "alone": machine.alone and vars(machine.alone),
        "inner": machine.inner and vars(machine.inner),
    }


def _parsed(entry: Any, devices: Sequence[str]) -> Machine:
    speeds = (Speed(**speed) for speed in entry["speeds"])
    return Machine(
        tuple(Device(*pair) for pair in zip(devices, speeds, strict=True)),
        None if entry["link"] is None else Link(**entry["link"]),
        None if entry["alone"] is None else Speed(**entry["alone"]),
        None if entry.get("inner") is None else Link(**entry["inner"]),
    )


def _is_whole(entry: Any, count: int) -> bool:
    try:
        machine = _parsed(entry, [""] * count)
        parts = filter(
            None,
            (machine.link, machine.inner, machine.alone, *(card.speed for card in machine.devices)),
        )
        return all(1e-12 < figure < math.inf for part in parts for figure in vars(part).values())
    except (AttributeError, KeyError, TypeError, ValueError):
        return False
