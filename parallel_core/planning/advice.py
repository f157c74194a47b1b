"""The planner's choice, or its review of a hand-made plan, with the reasons in words."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..hardware.memory import gigabytes
from ..plan import Plan, is_exact
from .choice import (
    MARGIN,
    Option,
    assess,
    closest_to_fitting,
    fastest,
    on_one_device,
    prefer_loaded,
)
from .machine import Link, Machine
from .workload import Workload

# Advice about devices that the user does not have supposes this link, and at most so many.
_PCIE = Link(12e9, 30e-6)
_MAX_DEVICES = 8

Options = Callable[[Workload, Machine], Sequence[Option]]


@dataclass(frozen=True)
class Advice:
    """`speedup` is against one worker, and is None if the job fits no single device."""

    option: Option
    speedup: float | None
    reason: str | None = None
    warning: str | None = None


def choose(
    workload: Workload, machine: Machine, options_for: Options, loaded: Option | None = None
) -> Advice:
    """Choose among `options_for(workload, machine)`. Raise ValueError if none fits.

    `loaded` is the option whose weights the workers hold already.
    """
    options = options_for(workload, machine)
    ideal = fastest(options)
    if ideal is None:
        raise ValueError(_shortfall(workload, machine, options, options_for))
    best = prefer_loaded(workload, ideal, options, loaded)
    single = fastest([option for option in options if option.plan.world_size == 1])
    # A guider's other model may rule one worker out, though the job would fit its device.
    single = single or on_one_device(workload, machine)
    speedup = single.prediction.seconds / best.prediction.seconds if single else None
    sentences = [f"A step should take {_seconds(best)}{_against(best, single)}."]
    if best.prediction.seconds > MARGIN * ideal.prediction.seconds:
        sentences.append(f"Changing to {ideal} would cost more in loading than it gains.")
    elif second := _runner_up(best, options):
        sentences.append(f"The next best, {second}, would take {_seconds(second)}{_why(second)}.")
    elif best.plan.world_size == 1 and any(option.plan.world_size > 1 for option in options):
        sentences.append("No split fits the free memory of the other devices.")
    if workload.prompts == 1 and len(machine.devices) > 1:
        sentences.append("This run has no CFG to split.")
    if len(machine.devices) == 1:
        sentences.append(_gain_of_a_second_device(workload, machine, best, options_for))
    elif machine.link is None:
        sentences.append("No transport joins these devices, so they cannot share an image.")
    return Advice(best, speedup, " ".join(sentences))


def review(
    workload: Workload, plan: Plan, machine: Machine, loaded: Option | None = None
) -> Advice:
    """Find the shares of a hand-made plan on all devices, and warn if one worker is faster."""
    option, single = assess(workload, plan, machine), on_one_device(workload, machine)
    option = prefer_loaded(workload, option, [option], loaded)
    if single is None:
        return Advice(option, None)
    speedup, warning = single.prediction.seconds / option.prediction.seconds, None
    if speedup < 0.95:
        warning = (
            f"This plan is predicted to be slower than one worker: {_seconds(option)} for a step"
            f"{_why(option)}, against {_seconds(single)}. Distri Auto Parallel finds the fastest."
        )
    return Advice(option, speedup, warning=warning)


def _seconds(option: Option) -> str:
    seconds = option.prediction.seconds
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.0f} ms"


def _against(best: Option, single: Option | None) -> str:
    if single is None:
        return ", and no single card can hold this job"
    if best.plan.world_size == 1:
        return ""
    ratio = single.prediction.seconds / best.prediction.seconds
    return f", {ratio:.2f} times as fast as {single}"


def _why(option: Option) -> str:
    """Name what slows an option down, as the end of a sentence."""
    prediction, link = option.prediction, option.machine.link_for(option.plan)
    if link and prediction.waiting > 0.1 * prediction.seconds:
        fraction = prediction.waiting / prediction.seconds
        return f", {fraction:.0%} of it waiting on a link of {link.rate / 1e9:.2g} GB/s"
    return f", streaming {gigabytes(prediction.streamed)}" if prediction.streamed else ""


def _runner_up(best: Option, options: Sequence[Option]) -> Option | None:
    """Return the fastest other split over several devices."""
    split = replace(best.plan, shares=())
    return fastest(
        [o for o in options if o.plan.world_size > 1 and replace(o.plan, shares=()) != split]
    )


def _with_more_devices(machine: Machine, count: int) -> Machine:
    """Suppose `count` devices in all. The new ones are like the one with the most memory."""
    largest = max(machine.devices, key=lambda device: device.free_bytes)
    added = (largest,) * (count - len(machine.devices))
    return Machine(machine.devices + added, machine.link or _PCIE)


def _gain_of_a_second_device(
    workload: Workload, machine: Machine, best: Option, options_for: Options
) -> str:
    pair = fastest(options_for(workload, _with_more_devices(machine, 2))) or best
    gain = "not help"
    if pair.plan.world_size > 1:
        ratio = best.prediction.seconds / pair.prediction.seconds
        gain = f"make it {ratio:.2f} times as fast, by {pair}"
    text = f"There is one device. A second like it, at {_PCIE.rate / 1e9:g} GB/s, would {gain}."
    is_transformer = workload.work.attention and not workload.work.rows
    if is_transformer and is_exact(best.plan):
        text += " Set Feature Cache can skip steps on one card, which is approximate."
    return text


def _shortfall(
    workload: Workload, machine: Machine, options: Sequence[Option], options_for: Options
) -> str:
    """Say how far the closest option is from fitting, and list the changes that would do."""
    closest = closest_to_fitting(options)
    lacking = max(closest.prediction.lacking)
    device = closest.machine.devices[closest.prediction.lacking.index(lacking)]
    remedies = [f"{gigabytes(lacking)} more on that device"]
    halved = replace(workload.footprint, activations=workload.footprint.activations / 2)
    changes = {
        "bypassing Set Offload": replace(workload, resident_percent=None),
        "half the pixels or frames": replace(workload, footprint=halved),
    }
    remedies += [name for name, other in changes.items() if fastest(options_for(other, machine))]
    for count in range(len(machine.devices) + 1, _MAX_DEVICES + 1):
        if fastest(options_for(workload, _with_more_devices(machine, count))):
            remedies.append(f"{count} such devices")
            break
    return (
        f"No plan fits. The closest, {closest}, lacks {gigabytes(lacking)} on {device.name}, which "
        f"has {gigabytes(max(device.free_bytes, 0))}. "
        f"It would fit with {', or with '.join(remedies)}. "
        "The activations are ComfyUI's estimate, so a plan made with the Set nodes may still run."
    )
