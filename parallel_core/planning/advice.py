"""A choice or a hand-made plan, with its reasons in words."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..hardware.memory import gigabytes
from ..plan import Plan, is_exact
from .choice import Option, assess, fastest, on_one_card, steadied
from .machine import Link, Machine
from .work import Workload

_PCIE = Link(12e9, 30e-6)  # supposed, for cards that the machine does not have
_MOST_CARDS = 8

Options = Callable[[Workload, Machine], Sequence[Option]]


@dataclass(frozen=True)
class Advice:
    option: Option
    speedup: float | None  # over one worker, if the job fits one card at all
    reason: str | None = None
    warning: str | None = None


def choose(
    workload: Workload, machine: Machine, options_for: Options, last: Option | None = None
) -> Advice:
    """Raises if nothing fits. `last` is what the workers have loaded."""
    options = options_for(workload, machine)
    best = fastest(options)
    if best is None:
        raise ValueError(_shortfall(workload, machine, options, options_for))
    ideal, best = best, steadied(workload, best, options, last)
    single = fastest([option for option in options if option.plan.world_size == 1])
    speedup = single.prediction.seconds / best.prediction.seconds if single else None
    sentences = [f"A step should take {_seconds(best)}{_against(best, single)}."]
    if best.prediction.seconds > 1.05 * ideal.prediction.seconds:
        sentences.append(f"Changing to {ideal} would cost more in loading than it gains.")
    elif rival := _rival(best, options):
        sentences.append(f"The next best, {rival}, would take {_seconds(rival)}{_why(rival)}.")
    if workload.prompts == 1 and len(machine.devices) > 1:
        sentences.append("This run has no CFG to split.")
    if len(machine.devices) == 1:
        sentences.append(_gains(workload, machine, best, options_for))
    elif machine.link is None:
        sentences.append("No transport joins these devices, which leaves only CFG parallel.")
    return Advice(best, speedup, " ".join(sentences))


def review(workload: Workload, plan: Plan, machine: Machine, last: Option | None = None) -> Advice:
    """For a hand-made plan, on all of these cards."""
    option, single = assess(workload, plan, machine), on_one_card(workload, machine)
    option = steadied(workload, option, [option], last)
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
    prediction, link = option.prediction, option.machine.link_for(option.plan)
    if link and prediction.waiting > 0.1 * prediction.seconds:
        share = prediction.waiting / prediction.seconds
        return f", {share:.0%} of it waiting on a link of {link.rate / 1e9:.2g} GB/s"
    return f", streaming {gigabytes(prediction.streamed)}" if prediction.streamed else ""


def _rival(best: Option, options: Sequence[Option]) -> Option | None:
    """The best other way to use several cards."""
    even = replace(best.plan, shares=())
    return fastest(
        [o for o in options if o.plan.world_size > 1 and replace(o.plan, shares=()) != even]
    )


def _with_cards(machine: Machine, count: int) -> Machine:
    roomiest = max(machine.devices, key=lambda card: card.free_bytes)
    added = (roomiest,) * (count - len(machine.devices))
    return Machine(machine.devices + added, machine.link or _PCIE)


def _gains(workload: Workload, machine: Machine, best: Option, options_for: Options) -> str:
    pair = fastest(options_for(workload, _with_cards(machine, 2))) or best
    ratio = best.prediction.seconds / pair.prediction.seconds
    gain = (
        f"make it {ratio:.2f} times as fast, by {pair}" if pair.plan.world_size > 1 else "not help"
    )
    text = f"There is one device. A second like it, at {_PCIE.rate / 1e9:g} GB/s, would {gain}."
    if not workload.work.rows and workload.work.attention and is_exact(best.plan):
        text += " Set Feature Cache can skip steps on one card, which is approximate."
    return text


def _shortfall(
    workload: Workload, machine: Machine, options: Sequence[Option], options_for: Options
) -> str:
    closest = min(options, key=lambda option: max(option.prediction.lacking))
    lacking = max(closest.prediction.lacking)
    card = closest.machine.devices[closest.prediction.lacking.index(lacking)]
    remedies = [f"{gigabytes(lacking)} more on that device"]
    changes = {
        "bypassing Set Offload": replace(workload, resident_percent=None),
        "half the pixels or frames": replace(workload, activations=workload.activations / 2),
    }
    remedies += [name for name, other in changes.items() if fastest(options_for(other, machine))]
    for count in range(len(machine.devices) + 1, _MOST_CARDS + 1):
        if fastest(options_for(workload, _with_cards(machine, count))):
            remedies.append(f"{count} such devices")
            break
    return (
        f"No plan fits. The closest, {closest}, lacks {gigabytes(lacking)} on {card.name}, which "
        f"has {gigabytes(max(card.free_bytes, 0))}. "
        f"It would fit with {', or with '.join(remedies)}. "
        "The activations are ComfyUI's estimate, so a plan made with the Set nodes may still run."
    )
