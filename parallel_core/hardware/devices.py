"""Where a device is. One on another machine is written `MACHINE/cuda:0`."""

from collections.abc import Sequence
from typing import Any

from ..plan import Plan


class RemoteDevice(str):
    """A device of a machine that has joined, with what that machine has said of it."""

    peer: Any  # This is the hub's link to that machine.
    name: str
    total: float  # This is its memory, in bytes.
    has_bf16: bool


def is_cpu(device: str) -> bool:
    return local_name(device) == "cpu"


def local_name(device: str) -> str:
    return device.rpartition("/")[2]


def machine_of(device: str) -> str:
    """The name of the device's machine, which is empty for this one."""
    return device.rpartition("/")[0]


def spans_machines(devices: Sequence[str], group_size: int) -> bool:
    """Whether any group of `group_size` consecutive ranks lies on more than one machine."""
    groups = (devices[start : start + group_size] for start in range(0, len(devices), group_size))
    return any(len(set(map(machine_of, group))) > 1 for group in groups)


def intra_node_size(plan: Plan) -> int:
    """How many consecutive ranks must share a machine, as they communicate in every layer."""
    return plan.tp * plan.ulysses


def need_other_workers(running: Sequence[str], wanted: Sequence[str]) -> bool:
    """Whether a rank would change its device. Workers can be added or left idle, but not moved."""
    return any(map(str.__ne__, running, wanted))
