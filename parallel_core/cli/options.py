"""What several commands and the benchmark read from a command line."""

import argparse
import ast
import dataclasses
import difflib
import json
import re
import unicodedata
from contextlib import suppress
from typing import Any

import torch

from ..hardware.selection import MAX_WORKERS, parse_devices
from ..plan import Plan, describe


def parse_plan(text: str) -> Plan:
    """Read a text such as `patch=2,cfg=2`, in any case. Spaces and semicolons separate too."""
    plain = re.sub(r"\s*([=:])\s*", r"\1", unicodedata.normalize("NFKC", text).lower())
    known, fields = [field.name for field in dataclasses.fields(Plan)], dict[str, Any]()
    listing = f"The fields are: {', '.join(known)}"
    try:
        for item in re.findall(r"[^\s,;]+", re.sub("['\"]", "", plain)):
            typed, _, value = item.partition("=")
            name = typed.replace("-", "_")
            if name not in known:
                guess = difflib.get_close_matches(name, known, 1)
                hint = f" (did you mean {guess[0]}?)" if guess else ""
                raise ValueError(f"there is no field {typed!r}{hint}. {listing}")
            if not value:
                raise ValueError(f"{name} has no value. {listing}")
            if name in fields:
                raise ValueError(f"{name} is given twice")
            is_list = name == "shares"
            fields[name] = [*map(parse_value, value.split(":"))] if is_list else parse_value(value)
        if not fields:
            raise ValueError(f"it is empty. {listing}")
        return Plan(**fields)
    except ValueError as error:
        reason = str(error).rstrip(".")
        raise ValueError(
            f"--plan {text}: {reason}. Write it as patch=2,cfg=2 or as ring=2,shares=2:1"
        ) from None


def parse_value(text: str) -> object:
    """Read a value as JSON or as a Python literal. If it is neither, return the text itself."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            return parse(text)
    return text


def parse_pixels(text: str) -> tuple[int, int, int | None]:
    """Return the width, the height and, for a video, the frames."""
    size = re.fullmatch(r"(\d+)(?:x(\d+)(?:x(\d+))?)?", text.lower().replace("\u00d7", "x"))
    if not size or not all(int(number) for number in size.groups("1")):
        raise ValueError(f"--size {text}: write pixels, as 1024, 1216x832 or 848x480x61")
    return int(size[1]), int(size[2] or size[1]), int(size[3]) if size[3] else None


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def add_devices(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--devices", default="auto", help="cpu, or a list such as 0,2 (default: all GPUs, or cpu)"
    )


def listed_or_all_gpus(text: str) -> list[str]:
    """Read a list of devices, without checking it. `auto` is every GPU, and so may be none."""
    return list(parse_devices(text)) or _all_gpus()


def _all_gpus() -> list[str]:
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def offered_devices(text: str) -> list[str]:
    """Read `--devices`. In the result, a lone `cpu` stands for any number of CPU workers."""
    devices, gpus = listed_or_all_gpus(text), _all_gpus()
    for device in devices:
        if device not in ("cpu", *gpus):
            raise ValueError(f"There is no {device}. Visible GPUs: {', '.join(gpus) or 'none'}.")
    return devices or ["cpu"]


def devices_for(plan: Plan, offered: list[str]) -> list[str]:
    """Return one of the offered devices for each rank."""
    most = MAX_WORKERS if offered == ["cpu"] else len(offered)
    if plan.world_size > most:
        raise ValueError(
            f"The plan ({describe(plan)}) takes {plan.world_size} workers, and there can be {most} "
            f"on {', '.join(offered)}. Degrees multiply: lower one."
        )
    if offered == ["cpu"]:
        return ["cpu"] * plan.world_size
    return offered[: plan.world_size]


def dtype_for(device: str) -> str:
    """Name the dtype to compute in. GPUs before Ampere are slow at bfloat16."""
    if device == "cpu":
        return "float32"
    return "bfloat16" if torch.cuda.get_device_capability(device)[0] >= 8 else "float16"
