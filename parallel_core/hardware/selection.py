"""From the device list that a person typed to one device for each worker."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch

from ..plan import Plan, check_shares, describe, layout_of
from .devices import RemoteDevice, intra_node_size, is_cpu, machine_of, spans_machines
from .gpus import gpu_named, local_gpus

MAX_WORKERS = 32
_EXAMPLE = "Write auto, or a list such as: cuda:0, cuda:1"


class _Wanted(NamedTuple):
    """How many devices are needed, and which of them belong on one machine."""

    workers: int
    node_size: int  # So many consecutive ranks must share a machine.
    replica_size: int  # So many share one if they can.
    need: str  # This begins the sentence of an error.


def _words(text: str) -> list[str]:
    """Split a typed list into its words. `auto` gives none."""
    plain = re.sub(r"\s*:\s*", ":", unicodedata.normalize("NFKC", text).lower())
    words = [word for word in re.split(r"""[\s,;\[\]()'"]+""", plain) if word]
    return [] if words == ["auto"] else words


def parse_shares(text: str, listed: tuple[str, ...]) -> tuple[float, ...]:
    """Read shares such as `2, 1`, `2:1` or `60% 40%`. `auto` gives none."""
    words = _words(re.sub("[:/%]", " ", unicodedata.normalize("NFKC", text).replace("\u2212", "-")))
    try:
        numbers = [float(word) for word in words]
    except ValueError:
        raise ValueError(
            f"The shares {text!r} are not numbers. Write auto, or one for each device, as: 2, 1"
        ) from None
    if numbers and listed not in ((), ("cpu",)) and len(numbers) != len(listed):
        raise ValueError(
            f"There are {len(numbers)} shares for {len(listed)} devices. Give one for each, with "
            "a point for decimals, or write auto."
        )
    return check_shares(numbers)


def parse_devices(text: str) -> tuple[str, ...]:
    """Return the listed devices in torch's spelling. `auto` gives none."""
    devices = []
    for word in _words(text):
        machine, slash, word = word.rpartition("/")
        if gpu := re.fullmatch(r"(?:cuda:)?([0-9]{1,3})", word):
            devices.append(f"{machine}{slash}cuda:{int(gpu[1])}")
        elif re.fullmatch(r"cpu(:[0-9]+)?", word):
            devices.append(f"{machine}{slash}cpu")
        else:
            raise ValueError(f"Unknown device {word!r} in {text!r}. {_EXAMPLE}")
    if len(set(map(is_cpu, devices))) > 1:
        raise ValueError(f"{text!r} mixes CPUs and GPUs. List only GPUs, or only cpu.")
    return tuple(devices)


def visible_gpus() -> list[str]:
    """The name of each GPU, by its index."""
    return [gpu.name for gpu in local_gpus()]


def name_of(device: str) -> str:
    if isinstance(device, RemoteDevice):
        return device.name
    return "CPU" if device == "cpu" else gpu_named(device).name


def devices_on_offer(
    listed: tuple[str, ...],
    shares: int,
    host: torch.device,
    gpus: list[str],
    joined: Sequence[RemoteDevice] = (),
) -> tuple[str, ...]:
    """The devices that Auto may choose from. `shares` counts the shares that the user gave."""
    on_cpu = listed == ("cpu",) or (not listed and host.type == "cpu")
    others = 0 if listed else sum(is_cpu(device) == on_cpu for device in joined)
    if on_cpu:
        count = shares or max(1 + others, 2)  # More local workers would share the same cores.
    elif listed:
        count = len(listed)
    else:
        count = max(len(gpus), 1) + others
    if shares not in (0, count):
        raise ValueError(
            f"There are {shares} shares, and Auto has {count} devices to choose from. Give one "
            "share for each, or list the devices that they are for."
        )
    return any_devices(listed, min(count, MAX_WORKERS), host, gpus, joined)


def check_visible(
    devices: tuple[str, ...], gpus: list[str], joined: Sequence[RemoteDevice] = ()
) -> None:
    """A name can only pick among the machines that have joined. It never opens a connection."""
    for device in devices:
        if "/" in device:
            if device not in joined:
                raise ValueError(
                    f"No machine with a device {device} has joined. Those of other machines are: "
                    f"{', '.join(joined) or 'none'}. Start `distri worker` there. {_EXAMPLE}"
                )
        elif device != "cpu" and int(device.removeprefix("cuda:")) >= len(gpus):
            raise ValueError(f"There is no device {device}. {describe_visible(gpus)} {_EXAMPLE}")


def choose_devices(
    listed: tuple[str, ...],
    plan: Plan,
    host: torch.device,
    gpus: list[str],
    joined: Sequence[RemoteDevice] = (),
) -> tuple[str, ...]:
    """Choose a device for each rank. `listed` is empty for `auto`. `joined` are remote devices."""
    need = f"The plan ({describe(plan)}) takes {plan.world_size} workers"
    wanted = _Wanted(plan.world_size, intra_node_size(plan), layout_of(plan).replica_size, need)
    return _choose(listed, wanted, host, gpus, joined)


def any_devices(
    listed: tuple[str, ...],
    count: int,
    host: torch.device,
    gpus: list[str],
    joined: Sequence[RemoteDevice] = (),
) -> tuple[str, ...]:
    """Choose `count` devices before there is a plan. They may lie on any machines."""
    return _choose(
        listed, _Wanted(count, 1, count, f"Auto takes {count} workers"), host, gpus, joined
    )


def _choose(
    listed: tuple[str, ...],
    wanted: _Wanted,
    host: torch.device,
    gpus: list[str],
    joined: Sequence[RemoteDevice],
) -> tuple[str, ...]:
    count, node_size, replica_size, need = wanted
    if count > MAX_WORKERS:
        raise ValueError(f"{need}, and the limit is {MAX_WORKERS}. Degrees multiply: lower one.")
    if listed == ("cpu",):
        return ("cpu",) * count
    if listed:
        check_visible(listed, gpus, joined)
        if len(listed) < count:
            raise ValueError(
                f"{need}, but Set Devices lists {len(listed)}. List more, or lower the degree. "
                f"{describe_visible(gpus)}"
            )
        if spans_machines(listed[:count], node_size):
            raise ValueError(
                f"{need}, and Set Devices parts a group of them. {_machine_rule(node_size)}"
            )
        by_name = {str(device): device for device in joined}
        return tuple(by_name.get(device, device) for device in listed[:count])
    if host.type not in ("cpu", "cuda"):
        raise ValueError(
            f"Workers run on CUDA or the CPU, and ComfyUI is on {host.type}. "
            "Bypass Distri's nodes, or use Set Devices with cpu."
        )
    others = [device for device in joined if is_cpu(device) == (host.type == "cpu")]
    if host.type == "cpu":  # Local workers would share the cores, so use as few as can be.
        there = _in_whole_groups(others, node_size)[: count - node_size]
        return (*["cpu"] * (count - len(there)), *there)
    main_first = sorted(range(len(gpus)), key=lambda index: index != (host.index or 0))
    offered = [*(f"cuda:{index}" for index in main_first), *others]
    for size in (replica_size, node_size):
        if len(found := _in_whole_groups(offered, size)) >= count:
            return tuple(found[:count])
    elsewhere = (
        f" Other machines have {', '.join(others)}. {_machine_rule(node_size)}" if others else ""
    )
    raise ValueError(
        f"{need}, each with its own GPU. {describe_visible(gpus)}{elsewhere} "
        "Degrees multiply: lower one."
    )


def _in_whole_groups(devices: Sequence[str], size: int) -> list[str]:
    """Leave out each machine's last few devices, whose group would span two machines."""
    machines = [list(own) for _, own in groupby(devices, machine_of)]
    return [device for own in machines for device in own[: len(own) // size * size]]


def _machine_rule(size: int) -> str:
    return (
        f"Tensor parallel and Ulysses talk too much for a network, so each {size} workers in a row "
        "must be on one machine. Between machines use ring, or Distri Auto Parallel."
    )


def describe_visible(gpus: list[str]) -> str:
    cards = ", ".join(f"cuda:{index} ({name})" for index, name in enumerate(gpus)) or "none"
    return (
        f"Visible GPUs: {cards}. If a card is missing, unset CUDA_VISIBLE_DEVICES and start "
        "ComfyUI with --cuda-device all, or in releases that lack that, with --cuda-device 0,1. "
        "If you have just installed this pack on Windows, close ComfyUI and start it anew, since "
        "the Manager's restart keeps cards hidden."
    )
