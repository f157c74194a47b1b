"""From the device list that a person typed to one device for each worker."""

import re
import unicodedata

import torch

from ..plan import Plan, describe

MAX_WORKERS = 32
_EXAMPLE = "Write auto, or a list such as: cuda:0, cuda:1"


def parse_devices(text: str) -> tuple[str, ...]:
    """The listed devices in torch's spelling. Empty for `auto`."""
    plain = re.sub(r"\s*:\s*", ":", unicodedata.normalize("NFKC", text).lower())
    words = [word for word in re.split(r"""[\s,;\[\]()'"]+""", plain) if word]
    if words in ([], ["auto"]):
        return ()
    devices = []
    for word in words:
        if gpu := re.fullmatch(r"(?:cuda:)?([0-9]{1,3})", word):
            devices.append(f"cuda:{int(gpu[1])}")
        elif re.fullmatch(r"cpu(:[0-9]+)?", word):
            devices.append("cpu")
        else:
            raise ValueError(f"Unknown device {word!r} in {text!r}. {_EXAMPLE}")
    if "cpu" in devices and set(devices) != {"cpu"}:
        raise ValueError(f"{text!r} mixes CPUs and GPUs. List only GPUs, or only cpu.")
    return tuple(devices)


def visible_gpus() -> list[str]:
    """The name of each card, by its index."""
    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def check_visible(devices: tuple[str, ...], gpus: list[str]) -> None:
    for device in devices:
        if device != "cpu" and int(device.removeprefix("cuda:")) >= len(gpus):
            raise ValueError(f"There is no device {device}. {_visibility(gpus)} {_EXAMPLE}")


def choose_devices(
    listed: tuple[str, ...], plan: Plan, host: torch.device, gpus: list[str]
) -> tuple[str, ...]:
    """One device for each rank. `listed` is empty for `auto`."""
    count = plan.world_size
    need = f"The plan ({describe(plan)}) takes {count} workers"
    if count > MAX_WORKERS:
        raise ValueError(f"{need}, and the limit is {MAX_WORKERS}. Degrees multiply: lower one.")
    if listed == ("cpu",) or (not listed and host.type == "cpu"):
        return ("cpu",) * count
    if listed:
        check_visible(listed, gpus)
        if len(listed) < count:
            raise ValueError(
                f"{need}, but Set Devices lists {len(listed)}. List more, or lower the degree. "
                f"{_visibility(gpus)}"
            )
        return listed[:count]
    if host.type != "cuda":
        raise ValueError(
            f"Workers run on CUDA or the CPU, and ComfyUI is on {host.type}. "
            "Bypass Distri's nodes, or use Set Devices with cpu."
        )
    if len(gpus) < count:
        raise ValueError(
            f"{need}, each with its own GPU. {_visibility(gpus)} Degrees multiply: lower one."
        )
    main_first = sorted(range(len(gpus)), key=lambda index: index != (host.index or 0))
    return tuple(f"cuda:{index}" for index in main_first[:count])


def _visibility(gpus: list[str]) -> str:
    cards = ", ".join(f"cuda:{index} ({name})" for index, name in enumerate(gpus)) or "none"
    return (
        f"Visible GPUs: {cards}. ComfyUI's --cuda-device flag and CUDA_VISIBLE_DEVICES hide "
        "cards; start without them to use more."
    )
