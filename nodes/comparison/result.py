"""Makes a comparison's result of its two sides, with notes on what the figures cover."""

import math
from collections.abc import Iterator, Sequence
from statistics import median

import torch
from torch import Tensor

from ...parallel_core.hardware.devices import is_cpu
from ...parallel_core.runtime.host.status_keys import RunSummary
from .keys import Result, SecondsPerStep
from .obstacles import CannotCompare
from .peak_memory import by_card
from .schedule import first_stale_step
from .sides import Sides, Stock
from .timing import Timing


def result_of(run: RunSummary, sides: Sides, stock: Stock, plan: Timing) -> Result:
    timed = _computed_steps(plan, stock.timing)
    seconds = median(plan.seconds_of(timed))
    stock_seconds = median(stock.timing.seconds_of(timed)) if stock.timing.seconds else None
    notes = [*_notes_on_steps(run, sides, plan, timed), *_notes_on_sides(sides, stock)]
    # The run has shown its own warnings, but a repeat may have lost a transport or its graphs.
    warnings = (text for repeat in plan.runs for text in repeat.summary()["warnings"])
    notes += dict.fromkeys(text for text in warnings if text not in run["warnings"])
    difference = None
    if plan.latent is not None and stock.timing.latent is not None:
        difference = _relative_error(plan.latent, stock.timing.latent)
        if difference is None:
            notes.append("The results cannot be compared, as one of them is not finite.")
    return Result(
        plan=run["plan"],
        steps=len(plan.seconds_of(timed)),
        seconds_per_step=SecondsPerStep(plan=seconds, stock=stock_seconds),
        gain=stock_seconds and stock_seconds / seconds,
        stock_is=stock.state,
        peak_memory=by_card(sides.devices, str(sides.device), plan.peaks, stock.timing.peaks),
        difference=difference,
        notes=notes,
    )


def _computed_steps(plan: Timing, stock: Timing) -> list[int]:
    """A cancelled run has not shown which later steps a cache skips, so the repeats must tell."""
    shortened = {step for run in (*plan.runs, *stock.runs) for step in run.shortened_steps}
    timed = {step for step, _ in plan.seconds}
    if timed <= shortened:
        raise CannotCompare(
            "A cache has skipped all the steps that were timed. Let a run get further, or bypass "
            "the cache, and then compare."
        )
    return sorted(timed - shortened)


def _relative_error(actual: Tensor, expected: Tensor) -> float | None:
    """JSON has no way to write what is not finite."""
    distance = (actual.double() - expected).norm()
    error = float(distance and distance / expected.double().norm())
    return error if math.isfinite(error) else None


def _notes_on_steps(
    run: RunSummary, sides: Sides, timing: Timing, timed: Sequence[int]
) -> Iterator[str]:
    schedule, plan, repeat = sides.schedule, sides.plan, timing.runs[-1]
    yield (
        f"The times are those of {_in_words(timed)}, after a warm-up. The results are "
        f"compared at step {schedule.steps}."
    )
    if plan.cache != "none":
        cached = sorted(repeat.cached_steps)
        skipped = _in_words(cached) if cached else "none of the steps compared"
        yield (
            f"The feature cache skipped {skipped}. Only computed steps are timed, so what it "
            "saves is not in the gain."
        )
    if run["skipped_elsewhere"] or repeat.progress.skipped_elsewhere:
        yield "Another node skips steps on both sides. Only computed steps are timed."
    if (stale := first_stale_step(plan)) is not None:
        if timed[0] >= stale:
            yield f"The plan is exact up to step {stale}, and those steps may gain less."
        else:
            yield f"The plan is exact up to step {stale}, and the times include such steps."
    if not run["exact"] and schedule.steps < (run["total_steps"] or 0):
        yield "The plan is approximate, so the finished pictures may differ more."


def _notes_on_sides(sides: Sides, stock: Stock) -> Iterator[str]:
    if stock.remark:
        yield stock.remark
    if stock.state == "streamed" and sides.device.type != "cpu":
        yield (
            "One card streamed without dynamic VRAM, and straight from the file. A stock loader "
            "may stream faster, so the real gain may be smaller."
        )
    if sides.plan.compile:
        yield "Only the plan was compiled, so the gain includes that of TorchCompileModel."
    if sides.device.type == "cpu":
        yield (
            f"Stock ComfyUI ran on {torch.get_num_threads()} of the CPU's threads. Its attention "
            "is slower there than the workers', unless it has --use-pytorch-cross-attention."
        )
    elif str(sides.device) not in sides.devices:
        yield f"Stock ComfyUI ran on its own card, {sides.device}, where the plan has no worker."
    if any(map(is_cpu, sides.devices)):
        yield (
            "On the CPU, memory is the resident size of a process, with Python and torch: each "
            "worker's under the plan, and ComfyUI's for one card."
        )


def _in_words(steps: Sequence[int]) -> str:
    *others, last = (str(step + 1) for step in steps)
    return f"steps {', '.join(others)} and {last}" if others else f"step {last}"
