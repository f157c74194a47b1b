"""A rank of `distri bench` without ComfyUI: one model's calls, unsplit and then split."""

import itertools
import statistics
import time
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..comm.group import Group
from ..library import parallelize
from ..plan import Plan
from .models import COMMON, SMALL, Size

_WARM_CALLS = 3  # These choose kernels, lay out stale buffers and capture the CUDA graph.


@torch.no_grad()
def time_plan(
    device: str,
    *,
    name: str,
    size: Size,
    dtype: str,
    plan: dict[str, Any],
    repeats: int,
    pictures: int,
) -> tuple[float, float]:
    """Return the seconds of a call on rank 0 alone, and those of a call on all ranks."""
    if device == "cpu":
        torch.set_num_threads(1)
    torch.manual_seed(0)
    model, precision, world = (COMMON | SMALL)[name], getattr(torch, dtype), Group.of(None)
    network = _filled(model.empty(precision), device)
    inputs = model.inputs(network, model.prompts * pictures, size, precision, device)
    start, steps = inputs["timestep"].float(), itertools.count()

    def seconds() -> float:
        inputs["timestep"] = start - 1e-4 * next(steps)  # It falls, as within one run.
        started = time.perf_counter()
        network(**inputs)
        if device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    def median() -> float:
        return statistics.median([seconds() for _ in range(_WARM_CALLS + repeats)][_WARM_CALLS:])

    world.all_true(True)  # This is a barrier on the CPU, which keeps no GPU busy.
    whole = median() if dist.get_rank() == 0 else 0.0
    world.all_true(True)
    parallelize(network, replace(Plan(**plan), warmup_steps=0))
    return whole, median()


def _filled(network: nn.Module, device: str) -> nn.Module:
    """Random weights of the right scale time like real ones, and zeros do not."""
    network.to_empty(device=device)
    for tensor in (*network.parameters(), *network.buffers()):
        if tensor.ndim > 1:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
        else:
            tensor.fill_(0.5)
    return network
