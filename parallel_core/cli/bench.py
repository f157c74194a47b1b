"""Measure the speed-up of some plans on this machine, with random weights."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch

from ..engine.model_plan import ModelPlan
from ..plan import describe, is_exact
from . import options, timing
from .launcher import run_on_ranks
from .models import COMMON, SMALL

_SCRIPT = Path("benchmarks", "run.py")
_CHECKOUT = Path(__file__).resolve().parents[2]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help=f"{', '.join(COMMON | SMALL)} (default: sdxl, or sdxl-small on a CPU). "
        "With ComfyUI, whatever its benchmark takes")  # fmt: skip
    add("--size", help="pixels, as 1024, 1216x832 or, with frames, 848x480x61")
    add("--plan", nargs="+", help="such as cfg=2 or tp=2,ulysses=2 (default: some for your cards)")
    add("--pictures", type=options.positive, default=1, metavar="N", help="in the batch")
    add("--repeats", type=options.positive, default=5)
    add("--cpu", action="store_true", help="even if there is a GPU")
    one_of = parser.add_mutually_exclusive_group().add_argument
    one_of("--comfyui", type=Path, metavar="DIR",
           help="time the nodes in this ComfyUI, which has the pack. Use its Python")  # fmt: skip
    one_of("--library", action="store_true", help="time parallelize, even in a checkout")


def run(arguments: argparse.Namespace) -> int:
    offered = options.offered_devices("cpu" if arguments.cpu else "auto")
    on_cpu = offered == ["cpu"]
    name = arguments.model or ("sdxl-small" if on_cpu else "sdxl")
    is_unet = name.startswith(("sd15", "sdxl")) or Path(name).is_file()
    guided = not name.startswith(("flux", "hunyuan"))
    devices = 2 if on_cpu else len(offered)
    plans = arguments.plan or default_plans(devices, is_unet, guided, arguments.pictures)
    for text in plans:
        options.parse_plan(text)  # A bad plan is refused before anything starts.
    if arguments.comfyui or ((_CHECKOUT / _SCRIPT).is_file() and not arguments.library):
        return _in_comfyui(arguments, name, plans, on_cpu)
    return _in_the_library(arguments, name, plans, offered)


def default_plans(devices: int, is_unet: bool, guided: bool, pictures: int = 1) -> list[str]:
    """List each kind of split on two devices, and then the usual one on four, eight and all."""
    by_tokens = "patch" if is_unet else "ulysses"
    plans = [f"{by_tokens}=2", "tp=2"]
    if guided:
        plans.insert(0, "cfg=2")
    if pictures > 1:
        plans.insert(0, f"batch={min(max(devices, 2), pictures)}")
    for count in sorted(n for n in {4, 8, devices} if 2 < n <= devices):
        if guided and count % 2 == 0:
            plans.append(f"cfg=2,{by_tokens}={count // 2}")
        else:
            plans.append(f"{by_tokens}={count}")
    return plans


def _in_comfyui(arguments: argparse.Namespace, name: str, plans: list[str], on_cpu: bool) -> int:
    """Run the pack's own benchmark, which times the nodes."""
    script, variables = _CHECKOUT / _SCRIPT, dict(os.environ)
    if folder := arguments.comfyui:
        if not (folder / "comfy").is_dir():
            raise ValueError(f"--comfyui {folder}: name the folder that holds ComfyUI's main.py.")
        packs = [p.parent for p in sorted(folder.glob("custom_nodes/*/parallel_core"))]
        scripts = [pack / _SCRIPT for pack in (*packs, _CHECKOUT) if (pack / _SCRIPT).is_file()]
        if not scripts:
            raise ValueError(
                f"{folder} has no ComfyUI-Distri in custom_nodes. Install it there, or leave "
                "--comfyui out to time the library."
            )
        script = scripts[0]
        variables |= {"COMFYUI_DIR": str(folder.resolve()), "DISTRI_CURRENT_ENV": "1"}
    flags = ["--model", name, "--repeats", str(arguments.repeats), "--plan", *plans]
    if on_cpu:
        flags.append("--cpu")
    if arguments.pictures > 1:
        flags += ["--pictures", str(arguments.pictures)]
    if arguments.size:
        flags += ["--size", arguments.size]
    return subprocess.call([sys.executable, str(script), *flags], env=variables)


def _in_the_library(
    arguments: argparse.Namespace, name: str, texts: list[str], offered: list[str]
) -> int:
    """Time `parallelize` on one of diffusers' models."""
    model = (COMMON | SMALL).get(name)
    if model is None:
        raise ValueError(f"--model {name}: use one of {', '.join(COMMON | SMALL)}.")
    pixels = arguments.size or model.size
    size = options.parse_pixels(pixels)
    if size[0] % 16 or size[1] % 16 or (size[2] and name != "hunyuan"):
        raise ValueError(f"--size {pixels}: use multiples of 16, and frames only for a video.")
    plans, network = list(map(options.parse_plan, texts)), model.empty(torch.float32)
    for plan in plans:
        ModelPlan(network, plan)  # This raises if the model cannot run the plan.
        if plan.cache != "none":
            raise ValueError(
                "What a cache skips depends on trained weights. Time it with distri generate."
            )
    on_cpu, dtype = offered == ["cpu"], options.dtype_for(offered[0])
    most = (os.cpu_count() or 1) if on_cpu else len(offered)
    hardware = "CPU, a thread for each rank" if on_cpu else torch.cuda.get_device_name(offered[0])
    print(f"{name} at {pixels} in {dtype}, one call of diffusers' model; torch {torch.__version__}")
    print(f"{most} x {hardware}; medians of {arguments.repeats}")
    for plan in plans:
        kind = "exact" if is_exact(plan) else "approximate"
        print(f"\n{describe(plan)}, {kind}, ranks: {plan.world_size}", flush=True)
        if plan.world_size > most:
            print(f"  measured    not run: it takes {plan.world_size} devices")
            continue
        whole, split = run_on_ranks(
            timing.time_plan,
            options.devices_for(plan, offered),
            name=name,
            size=size,
            dtype=dtype,
            plan=vars(plan),
            repeats=arguments.repeats,
            pictures=arguments.pictures,
        )
        times = f"{split * 1e3:.1f} ms against {whole * 1e3:.1f} ms unsplit"
        print(f"  measured    {times}: {whole / split:.2f} times")
    return 0
