"""Where a device is. One on another machine is written `MACHINE/cuda:0`."""

from collections.abc import Sequence
from typing import Any

from ..plan import Plan


class RemoteDevice(str):
    """A device of a machine that has joined, with what that machine has said of it."""

    peer: Any  # the link to that machine
    name: str
    total: float  # bytes
    has_bf16: bool


def is_cpu(device: str) -> bool:
    return local_name(device) == "cpu"


def local_name(device: str) -> str:
    return device.rpartition("/")[2]


def machine_of(device: str) -> str:
    """Empty for this one."""
    return device.rpartition("/")[0]


def spans_machines(devices: Sequence[str], group_size: int) -> bool:
    """Whether any run of `group_size` ranks does."""
    groups = (devices[start : start + group_size] for start in range(0, len(devices), group_size))
    return any(len(set(map(machine_of, group))) > 1 for group in groups)


def intra_node_size(plan: Plan) -> int:
    """The consecutive ranks that trade activations in every layer, and wait for them."""
    return plan.tp * plan.ulysses


def need_other_workers(running: Sequence[str], wanted: Sequence[str]) -> bool:
    """Workers can be added or left idle, but no rank can change its device."""
    return any(map(str.__ne__, running, wanted))
