"""Projects the speed-up on 2, 4 and 8 cards with the planner, and draws it. Nothing is measured.

The work is traced at the real shapes, in 16 bits, and every model is taken to fit one card. The
baseline is the projection for one card.
"""

# ruff: noqa: E402  The environment and ComfyUI come before the imports that need them.

import argparse
import math
import sys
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
from parallel_core.planning.choice import Option, all_options
from parallel_core.planning.machine import Device, Link, Machine, Speed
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


def fastest_plans(name: str, size: str) -> dict[tuple[str, bool], list[Option]]:
    """Return the best option for each of `CARDS`, by link and by whether `displaced` may run."""
    family, network = FAMILIES[name], random_models.build(name, torch.float16)
    case = Case(family, parse_size(size, family))
    workload, model_allows = case.for_the_planner(network, torch.float16)

    def allows(plan: Plan) -> bool:
        return plan.world_size in CARDS and plan.patch_mode != "distrifusion" and model_allows(plan)

    devices, found = tuple(Device(f"cuda:{index}", SPEED) for index in range(CARDS[-1])), {}
    for stale in (False, True) if family.is_unet else (False,):
        for label, link in LINKS.items():
            options = all_options(workload, Machine(devices, link), allows, approximate=stale)
            options.sort(key=lambda option: option.prediction.seconds)
            found[label, stale] = [
                next(o for o in options if o.plan.world_size == n) for n in CARDS
            ]
    return found


def main(output: Path) -> None:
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
    with torch.inference_mode():
        main(parser.parse_args().output)
