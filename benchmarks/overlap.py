"""One of the two ranks of slow_link.py. It runs the workers' own engine, over real groups."""

import argparse
import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import TypedDict

import torch
import torch.distributed as dist

import random_models
from families import FAMILIES
from parallel_core import Plan
from parallel_core.comfyui.source import Source
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import build_mesh
from parallel_core.engine.model_plan import sharding_for
from parallel_core.overrides import Overrides
from report import parse_plan, parse_size
from two_ranks import join, timed
from workload import Call, Case, as_one_rank


class _Event(TypedDict):
    """An entry of a Chrome trace. Its times are in microseconds."""

    ts: float
    dur: float


def transfers_of(call: Call) -> Call:
    """Return a function that repeats the collectives of `call`, with no compute between them."""
    seen: list[Callable[[], dist.Work | None]] = []

    def noting(method: Callable[..., dist.Work | None]) -> Callable[..., dist.Work | None]:
        def noted(*args: object, **kwargs: object) -> dist.Work | None:
            seen.append(partial(method, *args, **kwargs))
            return method(*args, **kwargs)

        return noted

    with Overrides() as overrides:
        for name in ("_transfer", "_all_to_all", "_sum", "_start_sum"):
            overrides.set(Group, name, noting(getattr(Group, name)))
        call()
    return lambda: [work.wait() for start in seen if (work := start())]


def overlapped_share(call: Call, rate: float, path: Path) -> float:
    """Return the fraction of the collectives' time during which an operator ran as well."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        timed(call, rate)
    profile.export_chrome_trace(str(path))
    events = [e for e in json.loads(path.read_text())["traceEvents"] if e["ph"] == "X"]
    main = next(e["tid"] for e in events if e["name"] == "aten::linear")

    def ticks(chosen: list[_Event]) -> set[int]:
        """Return the intervals of 10 microseconds that these events cover."""
        spans = ((round(e["ts"] / 10), round((e["ts"] + e["dur"]) / 10)) for e in chosen)
        return {tick for span in spans for tick in range(*span)}

    # The first and the last collective are those of `timed`.
    moving = sorted((e for e in events if e["name"].startswith("gloo:")), key=lambda e: e["ts"])
    busy = ticks([e for e in events if e["name"].startswith("aten::") and e["tid"] == main])
    return len(ticks(moving[1:-1]) & busy) / len(ticks(moving[1:-1]))


def prepared(plan: Plan, user: argparse.Namespace, stack: ExitStack) -> tuple[str, Call, Call, int]:
    """Return the work in words, a call in its steady state, its transfers, and their bytes."""
    from parallel_core.comfyui.worker_model import WorkerModel

    name = user.model or ("sd15-small" if plan.patch > 1 else "flux-small")
    family, cpu = FAMILIES[name], torch.device("cpu")
    size = user.size or ("256" if family.is_unet else "768")
    path = user.folder / "diffusion_models" / f"{name}.safetensors"
    if dist.get_rank() == 0 and not path.exists():
        random_models.write_model_quickly(path, name)
    dist.barrier()
    mesh, source = build_mesh(plan), Source("diffusion_models", str(path))
    model = WorkerModel(source, cpu, lambda net: sharding_for(net, plan, mesh.tp.rank).specs)
    model.place()
    inputs = Case(family, parse_size(size, family)).inputs(model.network, torch.float32, cpu)
    call, _ = stack.enter_context(as_one_rank(model, plan, mesh, inputs))
    timed(call, None)
    before, transfers = mesh.traffic.snapshot(), transfers_of(call)
    moved = mesh.traffic.since(before)
    return f"{name} at {size}", call, transfers, moved.blocking_bytes + moved.background_bytes


def compare(texts: list[str], user: argparse.Namespace, stack: ExitStack) -> None:
    plans = {text: prepared(parse_plan(text), user, stack) for text in texts}
    _, call, transfers, nbytes = plans[texts[0]]
    wanted = median(timed(call, None) for _ in range(3)) / 2
    rate = -Group.of(None).all_reduce_min(-nbytes) / wanted
    # Headers and latency take time too, so the rate is corrected once by a measurement.
    rate *= median(timed(transfers, rate) for _ in range(3)) / wanted
    rows: dict[str, list[list[float]]] = {text: [] for text in texts}
    for _ in range(user.repeats):
        for text, (_, call, transfers, _) in plans.items():
            rows[text].append([timed(call, None), timed(call, rate), timed(transfers, rate)])
    first = median(row[1] for row in rows[texts[0]])
    for text, (work, call, transfers, nbytes) in plans.items():
        free, slow, alone = map(median, zip(*rows[text], strict=True))
        hidden = sorted(1 - (row[1] - row[0]) / row[2] for row in rows[text])
        # The free link takes this long too, so even `sync` seems to hide that much.
        least = median(timed(transfers, None) for _ in range(3))
        lines = [
            f"\n{text}: {work}, {rate / 1e6:.1f} MB/s each way; medians of {user.repeats}",
            f"  counted     {nbytes / 1e6:.1f} MB received by a rank per call",
            f"  measured    {free * 1e3:.0f} ms on the free link, {slow * 1e3:.0f} ms throttled",
            f"  measured    {alone * 1e3:.0f} ms for the transfers alone: {alone / free:.0%} of it",
            f"  measured    {least * 1e3:.0f} ms for them on the free link",
            f"  measured    {median(hidden):.0%} hidden, from {hidden[0]:.0%} to {hidden[-1]:.0%}",
        ]
        if text != texts[0]:
            lines.append(f"  measured    {first / slow:.2f} times as fast as {texts[0]}, throttled")
        if user.trace and dist.get_rank() == 0:
            path = user.trace.with_stem(f"{user.trace.stem}-{user.plan.index(text) + 1}")
            share = overlapped_share(call, rate, path)
            lines.append(f"  measured    operators ran in {share:.0%} of gloo's time, in {path}")
        elif user.trace:
            timed(call, rate)
        if dist.get_rank() == 0:
            print(*lines, sep="\n", flush=True)


@torch.inference_mode()
def run_rank(user: argparse.Namespace) -> None:
    kinds: dict[tuple[int, int, int, str], list[str]] = {}
    for text in user.plan:
        plan = parse_plan(text)
        if plan.world_size != 2 or plan.cfg * plan.batch > 1 or user.repeats < 1:
            raise SystemExit(f"--plan {text}: use two ranks that talk, and one repeat or more.")
        kinds.setdefault((plan.tp, plan.patch, plan.ring, plan.patch_mode), []).append(text)
    random_models.import_comfy(use_pytorch_cross_attention=True)
    join(user.transport)
    for texts in kinds.values():
        with ExitStack() as stack:
            compare(texts, user, stack)
    dist.destroy_process_group()
