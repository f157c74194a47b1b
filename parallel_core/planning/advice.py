"""The planner's choice, or its review of a hand-made plan, with the reasons in words."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..hardware.memory import gigabytes
from ..plan import Plan, compression_of, is_exact, micro_batches_of, token_degree, with_compression
from .choice import (
    MARGIN,
    Allows,
    Option,
    all_options,
    assess,
    closest_to_fitting,
    fastest,
    on_one_device,
    prefer_loaded,
    with_micro_batches,
)
from .machine import Link, Machine
from .measured_plan import in_seconds
from .workload import Workload

# Advice about devices that the user does not have supposes this link, and at most so many.
_PCIE = Link(12e9, 30e-6)
_MAX_DEVICES = 8
# Advice names a slow link, or another plan, only where that makes so much of a difference.
_WORTH_SAYING = 1.15
CLEARLY_SLOWER = 0.95  # The user is warned of a plan with less than this of one card's speed.

Options = Callable[[Workload, Machine], Sequence[Option]]


@dataclass(frozen=True)
class Advice:
    """`speedup` is predicted, against one worker. It is None if the job fits no single device.

    `if_approximate` is what a run that a slow link holds back could take, if it were allowed to.
    """

    option: Option
    speedup: float | None
    reason: str | None = None
    warning: str | None = None
    if_approximate: Option | None = None


def choose(
    workload: Workload,
    machine: Machine,
    options_for: Options,
    loaded: Option | None = None,
    approximate_options_for: Options | None = None,
) -> Advice:
    """Choose among `options_for(workload, machine)`. Raise ValueError if none fits.

    `loaded` is the option whose weights the workers hold already. `approximate_options_for` is
    given if the user allows only exact plans, and lists what the reason may advise.
    """
    listed = options_for(workload, machine)
    options = _without_measured_losers(workload, listed)
    ideal = fastest(options)
    if ideal is None:
        raise ValueError(_shortfall(workload, machine, options, options_for))
    best = prefer_loaded(workload, ideal, options, loaded)
    single = fastest([option for option in options if option.plan.world_size == 1])
    # A guider's other model may rule one worker out, though the job would fit its device.
    single = single or on_one_device(workload, machine)
    speedup = single.uncalibrated_seconds / best.uncalibrated_seconds if single else None
    sentences = [
        _measurement(best) or f"A step should take {_seconds(best)}{_against(best, single)}."
    ]
    sentences += _other_measurements(best, listed, options)
    if best.prediction.seconds > MARGIN * ideal.prediction.seconds:
        sentences.append(f"Changing to {ideal} would cost more in loading than it gains.")
    elif second := _runner_up(best, options):
        if not second.measured:
            time = f"{_seconds(second)}{_why(second)}"
            sentences.append(f"The next best, {second}, would take {time}.")
    elif best.plan.world_size == 1 and any(option.plan.world_size > 1 for option in options):
        sentences.append("No split fits the free memory of the other devices.")
    if_approximate = None
    if slow_link := _slow_link(ideal, options):
        sentences.append(slow_link)
        if approximate_options_for:
            if_approximate = _clearly_faster(approximate_options_for(workload, machine), ideal)
    if if_approximate:
        sentences.append(
            f"With {if_approximate} a step would take {_seconds(if_approximate)}"
            f"{_against(if_approximate, single) if single else ''}. To allow it, turn on "
            "allow_approximate in Distri Auto Parallel."
        )
    if workload.prompts == 1 and len(machine.devices) > 1:
        sentences.append("This run has no CFG to split.")
    if len(machine.devices) == 1:
        sentences.append(_gain_of_a_second_device(workload, machine, best, options_for))
    elif machine.link is None:
        sentences.append("No transport joins these devices, so they cannot share an image.")
    return Advice(best, speedup, " ".join(sentences), if_approximate=if_approximate)


def review(
    workload: Workload,
    plan: Plan,
    machine: Machine,
    loaded: Option | None = None,
    *,
    allows: Allows = lambda _: True,
    chooses_micro_batches: bool = False,
) -> Advice:
    """Complete a hand-made plan on all devices, and say what would be clearly faster.

    The plan gets its shares, and its micro-batches if the user has left those open. `allows` tests
    any plan that is not the user's own.
    """
    option, single = assess(workload, plan, machine), on_one_device(workload, machine)
    allows_more = allows if chooses_micro_batches else lambda _: False
    options = with_micro_batches(workload, option, allows_more)
    option = prefer_loaded(workload, fastest(options) or option, options, loaded)
    sentences = [_measurement(option), _gain_of_batch_parallel(workload, option, allows)]
    if micro_batches_of(option.plan) > micro_batches_of(plan):
        sentences.append(
            f"{option.plan.micro_batches} micro-batches hide the link behind the work: a step "
            f"should take {_seconds(option)}, against {_seconds(options[0])} without."
        )
    if slow_link := _slow_link(option, [option]):
        sentences += [slow_link, _gain_of_compression(workload, plan, option, allows_more)]
    else:
        sentences.append(_needless_compression(workload, plan, option, allows_more))
    reason = " ".join(filter(None, sentences)) or None
    if single is None:
        return Advice(option, None, reason)
    speedup, warning = single.uncalibrated_seconds / option.uncalibrated_seconds, None
    is_slower = single.prediction.seconds < CLEARLY_SLOWER * option.prediction.seconds
    if is_slower and not option.measured:  # The run itself warns of a measured loss.
        warning = (
            f"This plan is predicted to be slower than one worker: {_seconds(option)} for a step"
            f"{_why(option)}, against {_seconds(single)}. Distri Auto Parallel finds the fastest."
        )
    return Advice(option, speedup, reason, warning)


def _without_measured_losers(workload: Workload, options: Sequence[Option]) -> Sequence[Option]:
    """Leave out the splits that were measured as slower than one card, if one card can do the job.

    Their times alone would not do it, since a plan that is loaded may stay though it is slower.
    """
    calibration = workload.calibration
    if calibration and any(o.plan.world_size == 1 and o.prediction.fits for o in options):
        return [option for option in options if not calibration.is_slower_than_one_card(option)]
    return options


def _measurement(option: Option) -> str | None:
    if (measured := option.measured) is None:
        return None
    gain = f": {measured}" if measured.gain else ""
    return f"A step was measured at {in_seconds(measured.seconds)}{gain}."


def _other_measurements(
    best: Option, listed: Sequence[Option], kept: Sequence[Option]
) -> list[str]:
    """Tell of each measured plan that Auto has not taken, and whether it is ruled out."""
    sentences = (
        f"A comparison has measured {option} at {option.measured}"
        f"{'' if option in kept else ', so it is left out'}."
        for option in listed
        if option.measured and option.measured is not best.measured
    )
    return list(dict.fromkeys(sentences))


def _clearly_faster(options: Sequence[Option], than: Option) -> Option | None:
    best = fastest(options)
    is_faster = best and than.prediction.seconds > _WORTH_SAYING * best.prediction.seconds
    return best if is_faster else None


def _slow_link(best: Option, options: Sequence[Option]) -> str | None:
    """Say so if one of the options would clearly beat `best` on a link that costs nothing."""

    def compute(option: Option) -> float:
        return option.prediction.seconds - option.prediction.waiting

    ideal = min((o for o in options if o.prediction.fits), key=compute, default=best)
    link, gain = ideal.machine.link_for(ideal.plan), best.prediction.seconds / compute(ideal)
    if link is None or gain < _WORTH_SAYING:
        return None
    return (
        f"The link between the cards, at {_rate(link)}, holds this run back: without "
        f"the waiting it would be {gain:.2f} times as fast."
    )


def _gain_of_batch_parallel(workload: Workload, option: Option, allows: Allows) -> str | None:
    """Advise the best plan that shares out the pictures, if the user's plan does not."""
    if option.plan.batch > 1 or workload.pictures == 1:
        return None
    base = with_compression(option.plan, "none")
    options = all_options(workload, option.machine, lambda p: p.batch > 1 and allows(p), base=base)
    if (better := _clearly_faster(options, option)) is None:
        return None
    keeps_a_split = better.plan.world_size > better.plan.batch
    make_way = "lower the other degrees" if keeps_a_split else "bypass the present split's node"
    return (
        f"This run makes {workload.pictures} pictures at once, so {better} would take "
        f"{_seconds(better)} for a step, against {_seconds(option)}. Use Set Batch Parallel, "
        f"which is exact and needs no link, and {make_way}, since degrees multiply."
    )


def _needless_compression(
    workload: Workload, plan: Plan, option: Option, allows_more: Allows
) -> str | None:
    """Say so if the user's codec costs exactness and gains no time."""
    if compression_of(plan) == "none":
        return None
    plain = assess(workload, with_compression(plan, "none"), option.machine)
    best = fastest(with_micro_batches(workload, plain, allows_more))
    if best is None or best.prediction.seconds > MARGIN * option.prediction.seconds:
        return None
    return (
        f"Compression gains too little on this link: without it a step would take "
        f"{_seconds(best)}, against {_seconds(option)}. Turn it off, since it is approximate."
    )


def _gain_of_compression(
    workload: Workload, plan: Plan, option: Option, allows_more: Allows
) -> str | None:
    """Advise 4bit for the user's split of the tokens. Tensor parallel's sums take no codec.

    `option` is what the user's `plan` has come to, and `allows_more` tests other micro-batches.
    """
    if token_degree(plan) == 1 or compression_of(plan) not in ("none", "8bit"):
        return None
    compressed = assess(workload, with_compression(plan, "4bit"), option.machine)
    options = with_micro_batches(workload, compressed, allows_more)
    if (better := _clearly_faster(options, option)) is None:
        return None
    node = "Set Patch Parallel" if plan.patch > 1 else "Set Sequence Parallel"
    return (
        f"With compression set to 4bit in {node}, which is approximate, a step would take "
        f"{_seconds(better)}, against {_seconds(option)}."
    )


def _seconds(option: Option) -> str:
    return in_seconds(option.prediction.seconds)


def _rate(link: Link) -> str:
    return f"{link.rate / 1e9:.3g} GB/s" if link.rate >= 1e9 else f"{link.rate / 1e6:.3g} MB/s"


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
        return f", {fraction:.0%} of it waiting on a link of {_rate(link)}"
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
    return Machine(machine.devices + added, machine.link or _PCIE, transport=machine.transport)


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
    lacking = closest.prediction.lacking
    device = closest.machine.devices[closest.prediction.lacking_rank]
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
