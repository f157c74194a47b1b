"""ComfyUI's own CFG split beside ours. It lives in the sampler, so whole steps are timed."""

import importlib.util
from typing import Any

import torch

from parallel_core import Plan
from parallel_core.comfyui.source import Source
from steps import remote_model, step_seconds
from workload import Case


def obstacle(workload: Case, on_gpu: bool) -> str | None:
    if not importlib.util.find_spec("comfy.multigpu"):
        return "this ComfyUI has none"
    if not workload.family.guided:
        return "this model has no CFG"
    return None if on_gpu and torch.cuda.device_count() > 1 else "it takes two GPUs"


def compare(stock: Any, source: Source, workload: Case, repeats: int) -> None:
    from comfy.multigpu import create_multigpu_deepclones

    one_card = step_seconds(stock, workload, repeats)
    # The first is all that the node MultiGPU_WorkUnits does.
    contenders = {
        "ComfyUI's": lambda: create_multigpu_deepclones(stock, 2),
        "Distri's": lambda: remote_model(source, Plan(cfg=2)),
    }
    for name, make in contenders.items():
        seconds = step_seconds(make(), workload, repeats)
        print(
            f"  measured    {name}: {seconds * 1e3:.1f} ms a step against stock's "
            f"{one_card * 1e3:.1f} ms: {one_card / seconds:.2f} times"
        )
