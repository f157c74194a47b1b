"""`measured.json`, which keeps the speeds of devices and links across restarts.

The file is one JSON object. A key names a machine, devices, a dtype, a transport and versions.
Its value has `speeds`, with the fields of a `Speed` for each device, and `link`, `alone` and
`inner`, each of which may be null. Released versions have written this format, so those names must
stay.
"""

import math
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ...comm.transport import SHARED_MEMORY, Transport, transports_for
from ...env import transport_setting
from ...hardware.devices import is_cpu
from ...hardware.selection import name_of
from ...planning.machine import Device, Link, Machine, Speed
from .json_file import JsonFile

_METHOD = 1  # Raise this when the way of measuring changes, so that older figures are void.


class MeasurementFile:
    """Reads and writes the file. It lives in the host, as long as its `HardwareProfiler`."""

    def __init__(self, path: Path) -> None:
        self._file = JsonFile(path, "the measurements", "the devices are measured again")

    def get(
        self, devices: Sequence[str], dtype: torch.dtype, transport: Transport
    ) -> Machine | None:
        """Return None if they have not been measured over `transport`, or the entry is damaged."""
        key, entries = _key(devices, dtype, transport), self._file.entries()
        if key not in entries:
            return None
        machine = _parsed(entries[key], devices)
        if machine is None:
            self._file.warn_of_damage()
        return machine

    def put(
        self, machine: Machine, dtype: torch.dtype, transport: Transport, is_lasting: bool
    ) -> None:
        """Keep a measurement until the process ends, and in the file too if it `is_lasting`."""
        self._file.put(_key(machine.names, dtype, transport), _plain(machine), is_lasting)


def _key(devices: Sequence[str], dtype: torch.dtype, transport: Transport) -> str:
    names = [f"{device} {name_of(device)}" for device in devices]
    if is_cpu(devices[0]):
        names.append(f"{torch.get_num_threads()} threads")
    # "any transport" stands for the first choice, as the first release wrote it. That release had
    # no shared memory, so its figure for such devices is gloo's.
    over = transport_setting() or "any transport"
    if len(devices) > 1 and (transport == SHARED_MEMORY or transport != transports_for(devices)[0]):
        over = transport.name
    facts = [platform.node(), *names, dtype, over, torch.__version__, f"method {_METHOD}"]
    return ", ".join(map(str, facts))


def _plain(machine: Machine) -> dict[str, object]:
    return {
        "speeds": [vars(device.speed) for device in machine.devices],
        "link": machine.link and vars(machine.link),
        "alone": machine.alone and vars(machine.alone),
        "inner": machine.inner and vars(machine.inner),
    }


def _parsed(entry: Any, devices: Sequence[str]) -> Machine | None:
    """Return None unless `entry` has a positive, finite number for every figure."""
    try:
        speeds = [Speed(**speed) for speed in entry["speeds"]]
        machine = Machine(
            tuple(Device(name, speed) for name, speed in zip(devices, speeds, strict=True)),
            None if entry["link"] is None else Link(**entry["link"]),
            None if entry["alone"] is None else Speed(**entry["alone"]),
            None if entry.get("inner") is None else Link(**entry["inner"]),
        )
        parts = filter(None, (machine.link, machine.inner, machine.alone, *speeds))
        figures = (figure for part in parts for figure in vars(part).values())
        return machine if all(1e-12 < figure < math.inf for figure in figures) else None
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
