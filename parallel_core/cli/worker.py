"""Offer this machine's GPUs to a ComfyUI on another one."""

import argparse
import logging
import platform
import re
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.epilog = (
        "Set DISTRI_SECRET as on that machine. Use this only on a network that you trust."
    )
    add("address", metavar="HOST:PORT", help="that machine, and the port of its DISTRI_LISTEN")
    add("--comfyui", type=Path, required=True, metavar="DIR", help="the same release, on this one")
    add("--models", type=Path, nargs="+", metavar="DIR", help="in place of its models folder")
    add("--devices", default="auto", help="such as cuda:0,cuda:1 or cpu,cpu (default: all GPUs)")
    add("--name", help="by which Set Devices knows this machine (default: its host name)")


def run(arguments: argparse.Namespace) -> int:
    from ..env import read_secret
    from ..runtime.network.agent import Offer, work_for
    from ..runtime.network.channel import Refused
    from ..runtime.network.files import ModelFolders
    from ..runtime.network.identity import parse_address

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    try:
        address, secret = parse_address(arguments.address), read_secret()
        comfyui = arguments.comfyui.resolve()
        if not (comfyui / "comfy" / "sd.py").is_file():
            raise ValueError(f"{comfyui} holds no ComfyUI. Give the folder that has its main.py.")
        roots = [root.resolve() for root in arguments.models or [comfyui / "models"]]
        if missing := [root for root in roots if not root.is_dir()]:
            raise ValueError(f"There is no folder {missing[0]}. Name the models' with --models.")
        name, devices = _name(arguments.name), _devices(arguments.devices)
        work_for(address, secret, Offer(name, devices, comfyui, ModelFolders(roots)))
    except Refused as error:
        print(f"distri worker: {arguments.address} refused this machine: {error}.", file=sys.stderr)
    return 1


def _name(given: str | None) -> str:
    from ..runtime.network.hub import NAME

    if given is None:
        return (
            re.sub("[^a-z0-9-]", "", platform.node().lower().partition(".")[0]).strip("-")[:63]
            or "worker"
        )
    if not NAME.fullmatch(given.lower()):
        raise ValueError(f"The name {given!r} will not do. Use letters, digits and hyphens.")
    return given.lower()


def _devices(text: str) -> tuple[str, ...]:
    from ..hardware.devices import machine_of
    from ..hardware.selection import check_visible, visible_gpus
    from .options import listed_or_all_gpus

    devices = tuple(listed_or_all_gpus(text))
    if any(map(machine_of, devices)):
        raise ValueError("--devices takes this machine's own, such as cuda:0,cuda:1.")
    if not devices:
        raise ValueError("torch sees no GPU here. To offer the CPU, add --devices cpu.")
    check_visible(devices, visible_gpus())
    return devices
