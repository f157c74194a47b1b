"""What a codec or micro-batches cost on a free link: a rank share with them, and one without."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from statistics import median

import torch

from parallel_core import Plan
from parallel_core.comfyui.setup import route_attention
from parallel_core.comfyui.source import Source
from parallel_core.comfyui.worker_model import WorkerModel
from parallel_core.engine.engine import Engine
from parallel_core.engine.model_plan import sharding_for
from parallel_core.engine.sdpa_autotune import FastestAttention
from parallel_core.plan import with_compression
from workload import Call, Case, as_one_rank, busiest_rank, seconds

# The `residual` codec's first calls make its bases. An eager call and a capture follow.
_WARM_CALLS = 5


def compare(
    source: Source, case: Case, plan: Plan, dtype: torch.dtype, device: torch.device, repeats: int
) -> None:
    """Time two engines in turns. They share one copy of the weights, so one is always suspended."""
    plain = replace(with_compression(plan, "none"), micro_batches=1)
    if plain == plan:
        print("  rank share  not run: this plan has neither compression nor micro-batches")
        return
    torch.set_num_threads(1)
    model = WorkerModel(source, device, lambda network: sharding_for(network, plan, 0).specs)
    inputs = case.inputs(model.network, dtype, device)
    model.place()
    on_gpu = device.type == "cuda"
    with route_attention(FastestAttention()) if on_gpu else nullcontext(), ExitStack() as stack:
        timers, engines = [], []
        for each in (plain, plan):
            mesh = busiest_rank(model.network, each, case.size[-2])
            call, engine = stack.enter_context(
                as_one_rank(model, each, mesh, inputs, case.pictures)
            )
            timers.append(_timer(call, engine, stack.enter_context(ExitStack())))
            engines.append(engine)
        for _ in range(_WARM_CALLS if on_gpu else 2):
            for timer in timers:
                timer()
        turns = [[timer() for timer in timers] for _ in range(repeats)]
        reasons = {engine.last_call()["eager_because"] for engine in engines} - {None}
    model.release()
    without, ours = map(median, zip(*turns, strict=True))
    eager = "".join(f"; eager, as {reason}" for reason in reasons if on_gpu)
    print(
        f"  rank share  {ours * 1e3:.1f} ms against {without * 1e3:.1f} ms with neither "
        f"compression nor micro-batches: {ours / without - 1:+.1%}{eager}"
    )


def _timer(call: Call, engine: Engine, suspension: ExitStack) -> Callable[[], float]:
    """Suspend the engine. Return a function that resumes it for one call, and times that."""
    suspension.enter_context(engine.suspended())

    def timed() -> float:
        suspension.close()
        taken = seconds(call)
        suspension.enter_context(engine.suspended())
        return taken

    return timed
