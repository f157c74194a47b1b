"""ComfyUI's own CFG split beside ours. It lives in the sampler, so whole steps are timed."""

import importlib.util
from typing import TYPE_CHECKING

import torch

from parallel_core import Plan
from parallel_core.comfyui.source import Source
from steps import remote_model, step_seconds
from workload import Case

if TYPE_CHECKING:  # ComfyUI can be imported only after `import_comfy`.
    from comfy.model_patcher import ModelPatcher


def obstacle(case: Case, on_gpu: bool) -> str | None:
    if not importlib.util.find_spec("comfy.multigpu"):
        return "this ComfyUI has none"
    if not case.family.guided:
        return "this model has no CFG"
    return None if on_gpu and torch.cuda.device_count() > 1 else "it takes two GPUs"


def compare(stock: "ModelPatcher", source: Source, case: Case, repeats: int) -> None:
    from comfy.multigpu import create_multigpu_deepclones

    one_card = step_seconds(stock, case, repeats)
    # ComfyUI's node MultiGPU_WorkUnits does nothing but make these clones.
    contenders = {
        "ComfyUI's": lambda: create_multigpu_deepclones(stock, 2),
        "Distri's": lambda: remote_model(source, Plan(cfg=2)),
    }
    for name, make in contenders.items():
        seconds = step_seconds(make(), case, repeats)
        print(
            f"  measured    {name}: {seconds * 1e3:.1f} ms a step against stock's "
            f"{one_card * 1e3:.1f} ms: {one_card / seconds:.2f} times"
        )
