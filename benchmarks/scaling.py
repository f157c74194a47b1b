"""Projects speed-ups with the planner. Nothing is measured.

The first table is for two ordinary cards at CFG 1. The second, and the chart, are for up to eight
fast ones. The work is traced at the real shapes, in 16 bits, and every model is taken to fit one
card. The baseline is the projection for one card.
"""

# ruff: noqa: E402  The environment and ComfyUI come before the imports that need them.

import argparse
import math
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import environment

environment.enter()
import torch

import random_models

random_models.import_comfy()
from chart import Panel, draw
from families import FAMILIES
from parallel_core import Plan
from parallel_core.comm.transport import SHARED_MEMORY
from parallel_core.plan import compression_of
from parallel_core.planning.choice import Allows, Option, all_options
from parallel_core.planning.machine import Device, Link, Machine, Speed
from parallel_core.planning.workload import Workload
from report import parse_size
from workload import Case

# These speeds are assumed for an H200 with cuDNN's attention and CUDA graphs.
SPEED = Speed(
    matmul=650e12, convolution=500e12, attention=600e12, memory=3e12,
    upload=50e9, kernel=2e-6, launch=25e-6,
)  # fmt: skip
LINKS = {
    "free links": Link(math.inf, 0),
    "NVLink": Link(300e9, 15e-6),
    "PCIe, 12 GB/s": Link(12e9, 30e-6),
    "PCIe, 3 GB/s": Link(3e9, 30e-6),
}
WORK = {
    "SDXL 2048²": ("sdxl", "2048"),
    "Flux 1024²": ("flux", "1024"),
    "HunyuanVideo 848x480x61": ("hunyuan", "848x480x61"),
    "Wan 14B 832x480x81": ("wan", "832x480x81"),
}
CARDS = (1, 2, 4, 8)

# These are assumed too: one rate in FLOP/s for all three kinds of work, and the memory's.
ORDINARY_CARDS = {
    "RTX 3090": Speed(60e12, 60e12, 60e12, 0.8e12, upload=12e9, kernel=2e-6, launch=25e-6),
    "RTX 4090": Speed(150e12, 150e12, 150e12, 0.9e12, upload=12e9, kernel=2e-6, launch=25e-6),
}
ORDINARY_RATES = (12e9, 6e9, 3e9)
# Each has a model, its size, and the number of pictures.
ORDINARY_WORK = {
    "Flux 1024²": ("flux", "1024", 1),
    "Qwen-Image 1024²": ("qwen", "1024", 1),
    "Wan 14B 832x480x81": ("wan", "832x480x81", 1),
    "SDXL 1024²": ("sdxl", "1024", 1),
    "Flux 1024², a batch of four": ("flux", "1024", 4),
}


@cache
def network_of(name: str) -> torch.nn.Module:
    """The planner holds a network weakly, so this keeps it. Its weights take no memory."""
    return random_models.build(name, torch.float16)


def traced(name: str, size: str, pictures: int = 1) -> tuple[Workload, Allows]:
    case = Case(FAMILIES[name], parse_size(size, FAMILIES[name]), pictures)
    return case.for_the_planner(network_of(name), torch.float16)


def best_of_two(workload: Workload, allows: Allows, machine: Machine) -> list[Option]:
    """Return one card, the best exact plan on two, and the best that may use 4bit as well."""
    options = all_options(workload, machine, allows, approximate=True)
    fresh = [option for option in options if option.plan.patch_mode == "sync"]
    one, *pairs = sorted(fresh, key=lambda o: (o.plan.world_size, o.prediction.seconds))
    codecs = (["none"], ["none", "4bit"])
    return [one, *(next(o for o in pairs if compression_of(o.plan) in own) for own in codecs)]


def two_cards(without_nccl: bool, explain: bool) -> None:
    # Shared memory's latency is as measured between two CPU ranks. NCCL's is assumed.
    transport, latency = (SHARED_MEMORY, 100e-6) if without_nccl else (None, 30e-6)
    print(
        f"Projected, not measured: two cards against one, at CFG 1, over "
        f"{'shared memory' if without_nccl else 'NCCL'}. Each cell has: exact / with 4bit.\n"
    )
    rates = " | ".join(f"{rate / 1e9:g} GB/s" for rate in ORDINARY_RATES)
    print(f"| Work | Cards | One card | {rates} |\n" + "|---" * 6 + "|")
    details = []
    for title, work in ORDINARY_WORK.items():
        workload, allows = traced(*work)
        for card, speed in ORDINARY_CARDS.items():
            devices, cells = (Device("cuda:0", speed), Device("cuda:1", speed)), []
            for rate in ORDINARY_RATES:
                machine = Machine(devices, Link(rate, latency), transport=transport)
                one, *pairs = best_of_two(replace(workload, prompts=1), allows, machine)
                alone = one.prediction.seconds
                cells.append(" / ".join(f"{alone / o.prediction.seconds:.2f}" for o in pairs))
                details += [
                    f"{title}, {card}, {rate / 1e9:g} GB/s, {_breakdown(o, alone)}" for o in pairs
                ]
            print(f"| {title} | {card} | {alone * 1e3:.0f} ms | {' | '.join(cells)} |", flush=True)
    print("", *(dict.fromkeys(details) if explain else ()), sep="\n")


def _breakdown(option: Option, alone: float) -> str:
    step = option.prediction
    overhead = step.seconds - step.waiting - alone / 2
    return (
        f"{option}: {step.seconds * 1e3:.0f} ms = {alone / 2 * 1e3:.0f} for half the work + "
        f"{overhead * 1e3:.0f} of overhead + {step.waiting * 1e3:.0f} of waiting; "
        f"{step.hidden * 1e3:.0f} more of transfers are hidden"
    )


def fastest_plans(name: str, size: str) -> dict[tuple[str, bool], list[Option]]:
    """Return the best option for each of `CARDS`, by link and by whether `displaced` may run."""
    family, (workload, model_allows) = FAMILIES[name], traced(name, size)

    def allows(plan: Plan) -> bool:
        is_shown = plan.patch_mode != "distrifusion" and compression_of(plan) == "none"
        return plan.world_size in CARDS and is_shown and model_allows(plan)

    devices, found = tuple(Device(f"cuda:{index}", SPEED) for index in range(CARDS[-1])), {}
    for stale in (False, True) if family.is_unet else (False,):
        for label, link in LINKS.items():
            options = all_options(workload, Machine(devices, link), allows, approximate=stale)
            options.sort(key=lambda option: option.prediction.seconds)
            found[label, stale] = [
                next(o for o in options if o.plan.world_size == n) for n in CARDS
            ]
    return found


def many_cards(output: Path) -> None:
    card = (
        f"H200-class cards: {SPEED.matmul / 1e12:g}, {SPEED.convolution / 1e12:g} and "
        f"{SPEED.attention / 1e12:g} TFLOP/s for linears, convolutions and attention, "
        f"{SPEED.memory / 1e12:g} TB/s of memory; NVLink at {LINKS['NVLink'].rate / 1e9:g} GB/s"
    )
    print(f"Projected, not measured, against the projection for one card. {card}.\n")
    print("| Work | Link | One card | 2 cards | 4 cards | 8 cards |\n" + "|---" * 6 + "|")
    panels: dict[str, Panel] = {title: {} for title in WORK}
    for title, (name, size) in WORK.items():
        for (link, stale), options in fastest_plans(name, size).items():
            alone = options[0].prediction.seconds
            gains = panels[title][link, stale] = [alone / o.prediction.seconds for o in options]
            cells = [f"{gain:.2f}: {option}" for gain, option in zip(gains, options, strict=True)]
            label = f"{title}, `displaced` allowed" if stale else title
            row = [label, link, f"{alone * 1e3:.0f} ms"]
            print("|", " | ".join([*row, *cells[1:]]), "|", flush=True)
    output.write_text(draw(panels, CARDS, card), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=environment.ROOT / "docs" / "scaling.svg")
    parser.add_argument("--two-cards", action="store_true", help="only the first table")
    parser.add_argument("--without-nccl", action="store_true", help="the first table for Windows")
    parser.add_argument("--explain", action="store_true", help="each cell's plan and its times")
    user = parser.parse_args()
    with torch.inference_mode():
        two_cards(user.without_nccl, user.explain)
        if not user.two_cards:
            many_cards(user.output)
