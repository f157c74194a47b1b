"""Whole steps, through ComfyUI's sampler."""

import statistics
import time
from itertools import pairwise

import comfy.model_management
import comfy.sample
import torch
from comfy.controlnet import ControlNet
from comfy.model_patcher import ModelPatcher

from parallel_core import Plan
from parallel_core.comfyui.source import Source
from workload import Case, pack_host, pack_module


def remote_model(source: Source, plan: Plan) -> ModelPatcher:
    """Return the MODEL that the pack's nodes would make for this plan."""
    loaded = pack_module("parallel_core.comfyui.loader").load(source)
    return (
        pack_module("nodes.remote_model.patcher")
        .RemotePatcher.adopt(loaded, source, pack_host())
        .configured(**vars(plan))
    )


def step_seconds(
    patcher: ModelPatcher, case: Case, repeats: int, controlnet: ControlNet | None = None
) -> float:
    """Return the median seconds of a step, once the run is in its steady state."""
    family, ends = case.family, []
    warm = 1 if patcher.load_device.type == "cpu" else 4  # Then CUDA graphs replay.

    def prompt() -> list[list[object]]:
        pooled = {"pooled_output": torch.randn(1, family.pooled_width or 1280)}
        guide = {"control": controlnet} if controlnet else {}
        return [[torch.randn(1, family.tokens, family.context_width), pooled | guide]]

    def on_step(*_: object) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        ends.append(time.perf_counter())

    cfg = 5.0 if family.guided else 1.0
    channels = patcher.get_model_object("latent_format").latent_channels
    noise = torch.randn(case.pictures, channels, *case.size)
    comfy.sample.sample(
        patcher, noise, warm + repeats, cfg, "euler", "simple", prompt(), prompt(),
        torch.zeros_like(noise), callback=on_step, disable_pbar=True, seed=0,
    )  # fmt: skip
    comfy.model_management.unload_all_models()
    return statistics.median([after - before for before, after in pairwise(ends)][-repeats:])
