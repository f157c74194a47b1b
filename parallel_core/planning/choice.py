"""Finds the fastest plan that fits, and the shares of unequal devices."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..hardware.devices import intra_node_size, machine_of, need_other_workers, spans_machines
from ..plan import Plan, describe, splits_image, tp_ratios
from .cost import Prediction, RankCost, predict
from .machine import Machine
from .workload import Workload

# Predictions are rough, so more devices or a less exact plan must be this much faster.
MARGIN = 1.05
# The share of a device that is short of memory shrinks by this factor, at most so many times.
_SHRINK_FACTOR, _MAX_SHRINKS = 0.92, 30
# These two are estimates of what it costs to change a plan.
_LOADING_RATE = 2e9  # Weights come from a cached file at this many bytes/s.
_START_SECONDS = 10  # New workers take this long to start.

# It tells whether the model, the latent and the run's model patches can take a plan.
Allows = Callable[[Plan], bool]


@dataclass(frozen=True)
class Option:
    """A plan on certain devices, one for each rank, and how it is predicted to do there."""

    plan: Plan
    machine: Machine
    prediction: Prediction

    def __str__(self) -> str:
        name = "one worker" if self.plan.world_size == 1 else describe(self.plan)
        return f"{name} with offload" if self.prediction.streamed > 0 else name


def assess(workload: Workload, plan: Plan, machine: Machine) -> Option:
    """Predict `plan` on all devices of `machine`, with the best shares unless it has its own."""
    plans = [plan] if plan.shares else [plan, *_with_unequal_shares(workload, plan, machine)]
    options = [Option(p, machine, predict(workload, p, machine)) for p in plans]
    return fastest(options) or closest_to_fitting(options)


def all_options(
    workload: Workload,
    machine: Machine,
    allows: Allows,
    *,
    approximate: bool = False,
    base: Plan = Plan(),  # noqa: B008  Plan is frozen.
    shares: Sequence[float] = (),
) -> list[Option]:
    """List every allowed plan on every useful subset of the devices, in order of preference.

    Each plan takes its cache and codec from `base`. `shares` are the user's, by device.
    """
    options = []
    for indices in _subsets(workload, machine):
        chosen = machine.only(indices)
        # Advice may suppose more devices than the user has. Those get the last share.
        chosen_shares = [shares[min(i, len(shares) - 1)] for i in indices] if shares else []
        for plan in _plans(base, len(indices), workload.prompts, approximate):
            is_linked = chosen.link_for(plan) or not splits_image(plan)
            crosses_the_network = spans_machines(chosen.names, intra_node_size(plan))
            if is_linked and not crosses_the_network and allows(plan):
                options.append(assess(workload, replace(plan, shares=chosen_shares), chosen))
    return options


def fastest(options: Sequence[Option]) -> Option | None:
    """Return the first option that fits and that no other clearly beats."""
    fitting = [option for option in options if option.prediction.fits]
    least = min((option.prediction.seconds for option in fitting), default=0)
    return next((o for o in fitting if o.prediction.seconds <= MARGIN * least), None)


def closest_to_fitting(options: Sequence[Option]) -> Option:
    return min(options, key=lambda option: max(option.prediction.lacking))


def prefer_loaded(
    workload: Workload, best: Option, options: Sequence[Option], loaded: Option | None
) -> Option:
    """Keep the `loaded` option, unless `best` gains more in this run than changing over costs."""
    if loaded is None:
        return best
    allowed = MARGIN * best.prediction.seconds
    allowed += _seconds_to_change(workload, loaded, best) / workload.steps
    for option in options:
        is_same_split = replace(option.plan, shares=()) == replace(loaded.plan, shares=())
        if is_same_split and option.machine.names == loaded.machine.names:
            prediction = predict(workload, loaded.plan, option.machine)
            if prediction.fits and prediction.seconds <= allowed:
                return Option(loaded.plan, option.machine, prediction)
    return best


def on_one_device(workload: Workload, machine: Machine) -> Option | None:
    return fastest(all_options(workload, machine, lambda plan: plan.world_size == 1))


def _seconds_to_change(workload: Workload, old: Option, new: Option) -> float:
    before, after = old.machine.names, new.machine.names
    if before == after and tp_ratios(old.plan) == tp_ratios(new.plan):
        return 0  # Every rank keeps the weights that it has.
    seconds = (workload.weights.total + sum(workload.footprint.controlnets)) / _LOADING_RATE
    if need_other_workers(before, after):
        seconds += _START_SECONDS
    return seconds


def _plans(base: Plan, ranks: int, prompts: int, approximate: bool) -> Iterator[Plan]:
    """Yield the plans for so many ranks: exact ones first, and those with less traffic first."""
    patch_modes = ("sync", "displaced", "distrifusion") if approximate else ("sync",)
    cfg_degrees = (2, 1) if prompts > 1 and ranks % 2 == 0 else (1,)
    for patch_mode in patch_modes:
        for cfg in cfg_degrees:
            for tp in _divisors(ranks // cfg):
                plan = replace(base, cfg=cfg, tp=tp, patch_mode=patch_mode)
                token_ranks = ranks // cfg // tp
                if patch_mode == "sync":  # The other modes would only repeat these plans.
                    for ring in _divisors(token_ranks):
                        yield replace(plan, ulysses=token_ranks // ring, ring=ring)
                if token_ranks > 1:
                    yield replace(plan, patch=token_ranks)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _subsets(workload: Workload, machine: Machine) -> Iterator[list[int]]:
    """For each number of devices, yield the local ones, the fastest and those with most memory."""
    speeds, devices = _relative_speeds(workload, machine), machine.devices
    by_speed = sorted(range(len(devices)), key=lambda index: -speeds[index])
    # Memory counts in whole GB, or else equal devices would change places from run to run.
    by_memory = sorted(by_speed, key=lambda index: -round(devices[index].free_bytes / 1e9, 0))
    orders = [by_speed, by_memory]
    if any(map(machine_of, machine.names)):
        orders.insert(0, sorted(by_speed, key=lambda index: machine_of(devices[index].name)))
    for count in range(1, len(devices) + 1):
        for chosen in dict.fromkeys(tuple(sorted(order[:count])) for order in orders):
            yield list(chosen)


def _relative_speeds(workload: Workload, machine: Machine) -> list[float]:
    """Return each device's speed at this work, as a percentage of the fastest one's."""
    ranks = [RankCost(workload, Plan(), 0, device) for device in machine.devices]
    seconds = [rank.attention_seconds() + rank.other_seconds() for rank in ranks]
    return [max(round(100 * min(seconds) / own), 1) for own in seconds]


def _with_unequal_shares(workload: Workload, plan: Plan, machine: Machine) -> Iterator[Plan]:
    """Yield `plan` with shares by speed, and then with less for devices that lack memory."""
    if not splits_image(plan):
        return
    shares = _relative_speeds(workload, machine)
    if len(set(shares)) > 1:
        yield replace(plan, shares=shares)
    for shrinks in range(_MAX_SHRINKS + 1):
        candidate = replace(plan, shares=shares)
        are_short = [
            RankCost(workload, candidate, rank, device).excess > 0
            for rank, device in enumerate(machine.devices)
        ]
        # Moving work helps only while some devices lack memory and others do not.
        if len(set(are_short)) == 1 or shrinks == _MAX_SHRINKS:
            if shrinks:
                yield candidate
            return
        shares = [
            round(share * _SHRINK_FACTOR, 2) if is_short else share
            for share, is_short in zip(shares, are_short, strict=True)
        ]
