"""Turns the command's options into a `Case`, and runs it under each plan."""

import argparse
import math
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

import random_models
from counting import count
from environment import CACHE
from families import FAMILIES, Family
from parallel_core import Plan
from parallel_core.cli import options
from parallel_core.comfyui.setup import compute_dtype
from parallel_core.comfyui.source import Source
from parallel_core.plan import describe
from savings import offload_cost, skip_cost
from workload import Case, pack_host

if TYPE_CHECKING:  # ComfyUI can be imported only after `import_comfy`.
    from comfy.model_patcher import ModelPatcher


def parse_plan(text: str) -> Plan:
    """The steady state is what is timed, so the warm-up is cut short."""
    return replace(options.parse_plan(text), warmup_steps=0)


def parse_size(text: str, family: Family) -> tuple[int, ...]:
    """Return the latent's frames, if it has any, height and width."""
    width, height, frames = options.parse_pixels(text)
    if min(width, height) < 64:
        raise ValueError(f"--size {text}: write at least 64 pixels, as 1024 or as 1216x832")
    if frames and not family.video:
        raise ValueError(f"--size {text}: this model makes no video, so leave out the frames")
    per_frame, per_cell = family.compression
    cells = height // per_cell, width // per_cell
    return (math.ceil((frames or 1) / per_frame), *cells) if family.video else cells


def family_of_checkpoint(stock: "ModelPatcher") -> Family:
    config = stock.model.model_config.unet_config
    if "model_channels" not in config:
        raise ValueError("--model: a file must be an SD or SDXL checkpoint")
    extras: dict[str, tuple[int, ...]] = (
        {"y": (config["adm_in_channels"],)} if config["adm_in_channels"] else {}
    )
    return Family("", {}, config["context_dim"], channels=config["in_channels"], extras=extras)


def main(user: argparse.Namespace) -> None:
    on_gpu = torch.cuda.is_available() and not user.cpu and not user.count_only
    name = user.model or ("sdxl" if on_gpu else "sdxl-small")
    size = user.size or ("1024" if on_gpu else "512")
    plans = [parse_plan(text) for text in user.plan]
    if name not in FAMILIES and (user.count_only or not Path(name).is_file()):
        raise ValueError(f"--model {name}: use a file, or one of {', '.join(FAMILIES)}")
    if user.gguf and (name not in FAMILIES or user.count_only):
        raise ValueError("--gguf times a random model, so it takes no file and no --count-only")
    if min(user.repeats, user.pictures) < 1 or min(user.link) <= 0:
        raise ValueError("--repeats, --pictures and --link must be above zero")

    def case_of(family: Family) -> Case:
        return Case(family, parse_size(size, family), user.pictures)

    case = case_of(FAMILIES[name]) if name in FAMILIES else None

    def for_each_plan(run: Callable[[Plan], None]) -> None:
        for plan in plans:
            print(f"\n{describe(plan)}, ranks: {plan.world_size}", flush=True)
            run(plan)

    # ComfyUI's other kernels ask the device for its free memory, which the meta device lacks.
    flags = {"use_pytorch_cross_attention": True} if user.count_only or user.same_attention else {}
    random_models.import_comfy("cuda" if on_gpu else "cpu", **flags)
    import comfy.sd

    import against_plain
    import controlnet
    import gguf_speed
    import own_split
    from timing import Timing

    pictures = f", {user.pictures} pictures" if user.pictures > 1 else ""
    print(f"{name} at {size}{pictures}, one denoiser call; torch {torch.__version__}")
    CACHE.mkdir(exist_ok=True)
    scratch = tempfile.TemporaryDirectory(dir=CACHE, ignore_cleanup_errors=True)
    with torch.inference_mode(), scratch as folder:
        if case and user.count_only:
            return for_each_plan(partial(count, case))
        if case:
            path = Path(folder, "diffusion_models", "random.safetensors")
            source = Source("diffusion_models", str(random_models.write_model_quickly(path, name)))
            if user.gguf:
                source = gguf_speed.converted(source, user.gguf)
                return for_each_plan(
                    partial(gguf_speed.compare, source, case, repeats=user.repeats)
                )
            stock = comfy.sd.load_diffusion_model(source.path)
        else:
            source = Source("checkpoints", str(Path(name).resolve()))
            stock = comfy.sd.load_checkpoint_guess_config(source.path, False, False)[0]
            case = case_of(family_of_checkpoint(stock))
        timing = Timing(stock, source, case, user)

        def measure(plan: Plan) -> None:
            if user.resident is not None or user.cap:
                offload_cost(source, case, plan, user.repeats, user.resident, user.cap)
            elif user.against_plain:
                dtype, device = compute_dtype(stock.model), stock.load_device
                against_plain.compare(source, case, plan, dtype, device, user.repeats)
            elif user.controlnet:
                controlnet.compare(stock, source, case, plan, user.repeats)
            elif plan.cache != "none":
                skip_cost(source, case, plan, user.repeats)
            else:
                timing.run(plan)

        try:
            for_each_plan(measure)
            if any(plan.cfg > 1 for plan in plans) and not user.against_plain:
                print("\nComfyUI's own CFG split beside ours, through the sampler", flush=True)
                if reason := own_split.obstacle(case, on_gpu):
                    print(f"  measured    not run: {reason}")
                else:
                    own_split.compare(stock, source, case, user.repeats)
        finally:
            pack_host().session.close()
