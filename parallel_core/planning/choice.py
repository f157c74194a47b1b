"""Finds the fastest plan that fits, and the shares of unequal devices."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..hardware.devices import intra_node_size, machine_of, need_other_workers, spans_machines
from ..plan import (
    COMPRESSIONS,
    Plan,
    compression_of,
    describe,
    micro_batches_of,
    splits_image,
    token_degree,
    tp_ratios,
    with_compression,
)
from .cost import Prediction, RankCost, predict
from .machine import Machine
from .measured_plan import MeasuredPlan
from .workload import Workload

# Predictions are rough, so more devices or a less exact plan must be this much faster.
MARGIN = 1.05
# Stale keys harm a picture far more than compressed ones do, so they must be this much faster.
_STALE_MARGIN = 1.5
# With more micro-batches than these, little is left to hide, and each reads the weights again.
_MICRO_BATCHES = (2, 3, 4)
_PATCH_MODES = ("sync", "displaced", "distrifusion")  # Each strays more than the one before.
# The share of a device that is short of memory shrinks by this factor, at most so many times.
_SHRINK_FACTOR, _MAX_SHRINKS = 0.92, 30
# These two are estimates of what it costs to change a plan.
_LOADING_RATE = 2e9  # Weights come from a cached file at this many bytes/s.
_START_SECONDS = 10  # New workers take this long to start.

# It tells whether the model, the latent and the run's model patches can take a plan.
Allows = Callable[[Plan], bool]


@dataclass(frozen=True)
class Option:
    """A plan on certain devices, one for each rank, and how it is predicted to do there.

    Where comparisons have measured the work, the times of `prediction` are `factor` times those of
    the cost model. `measured` is set if one of them was of this very option.
    """

    plan: Plan
    machine: Machine
    prediction: Prediction
    factor: float = 1
    measured: MeasuredPlan | None = None

    @property
    def is_streamed(self) -> bool:
        return self.prediction.streamed > 0

    @property
    def uncalibrated_seconds(self) -> float:
        return self.prediction.seconds / self.factor

    def scaled(self, factor: float) -> "Option":
        own = self.prediction
        times = {name: factor * getattr(own, name) for name in ("seconds", "waiting", "hidden")}
        return replace(self, prediction=replace(own, **times), factor=factor * self.factor)

    def __str__(self) -> str:
        name = "one worker" if self.plan.world_size == 1 else describe(self.plan)
        return f"{name} with offload" if self.is_streamed else name


def assess(workload: Workload, plan: Plan, machine: Machine) -> Option:
    """Predict `plan` on all devices of `machine`, with the best shares unless it has its own."""
    plans = [plan] if plan.shares else [plan, *_with_unequal_shares(workload, plan, machine)]
    options = [_option(workload, p, machine) for p in plans]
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

    That order is: exact plans, compressed ones from the finest codec on, and those with stale keys;
    and among equals, a codec on keys and values alone, fewer devices, no micro-batches, and less
    traffic, or with micro-batches less time. Each plan takes its cache from `base`. `shares` are
    the user's, by device.
    """
    options = []
    for indices in _subsets(workload, machine):
        chosen = machine.only(indices)
        # Advice may suppose more devices than the user has. Those get the last share.
        chosen_shares = [shares[min(i, len(shares) - 1)] for i in indices] if shares else []
        for plan in _plans(base, len(indices), workload, approximate):
            is_linked = chosen.link_for(plan) or not splits_image(plan)
            crosses_the_network = spans_machines(chosen.names, intra_node_size(plan))
            if is_linked and not crosses_the_network and allows(plan):
                option = assess(workload, replace(plan, shares=chosen_shares), chosen)
                for variant in with_codecs(workload, option, allows) if approximate else [option]:
                    options += with_micro_batches(workload, variant, allows)
                tried = _measured_variants(workload, option, approximate, bool(shares))
                options += [other for other in tried if allows(other.plan)]
    return sorted(options, key=partial(preference, workload))


def with_codecs(workload: Workload, option: Option, allows: Allows) -> list[Option]:
    """Return `option`, and the same with each codec if it waits for what a codec would shrink."""
    plan = option.plan
    if token_degree(plan) == 1 or compression_of(plan) != "none" or not _waits(option):
        return [option]
    left_out = ("none", "residual") if workload.is_short else ("none",)
    plans = (with_compression(plan, name) for name in COMPRESSIONS if name not in left_out)
    return [option, *(_on_the_same_devices(workload, option, p) for p in plans if allows(p))]


def with_micro_batches(workload: Workload, option: Option, allows: Allows) -> list[Option]:
    """Return `option`, and the same with its best number of micro-batches if that is faster."""
    if not (_waits(option) and workload.work.blocks):
        return [option]
    plans = (replace(option.plan, micro_batches=count) for count in _MICRO_BATCHES)
    others = [_on_the_same_devices(workload, option, p) for p in plans if micro_batches_of(p) > 1]
    # `allows` comes last, since it may have to check the model against the plan.
    for other in sorted(others, key=lambda other: other.prediction.seconds):
        if other.prediction.seconds < option.prediction.seconds and allows(other.plan):
            return [option, other]
    return [option]


def fastest(options: Sequence[Option]) -> Option | None:
    """Return the first option that fits and that no other clearly beats."""
    fitting = [option for option in options if option.prediction.fits]
    least = min(map(seconds_to_beat, fitting), default=0)
    return next((o for o in fitting if seconds_to_beat(o) <= MARGIN * least), None)


def closest_to_fitting(options: Sequence[Option]) -> Option:
    return min(options, key=lambda option: option.prediction.lacking)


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
            kept = _option(workload, loaded.plan, option.machine)
            if kept.prediction.fits and kept.prediction.seconds <= allowed:
                return kept
    return best


def on_one_device(workload: Workload, machine: Machine) -> Option | None:
    return fastest(all_options(workload, machine, lambda plan: plan.world_size == 1))


def _option(workload: Workload, plan: Plan, machine: Machine) -> Option:
    option = Option(plan, machine, predict(workload, plan, machine))
    return workload.calibration.corrected(workload, option) if workload.calibration else option


def _on_the_same_devices(workload: Workload, option: Option, plan: Plan) -> Option:
    return _option(workload, plan, option.machine)


def _measured_variants(
    workload: Workload, option: Option, approximate: bool, has_shares: bool
) -> Iterator[Option]:
    """Yield the option's split as comparisons have measured it, where the user's nodes allow that.

    A Set node may have had shares, micro-batches or a codec that no prediction would lead to.
    """
    plan = option.plan
    for measured in workload.calibration.measured if workload.calibration else ():
        if measured.plan.world_size != plan.world_size:
            continue
        shares, codec = measured.plan.shares, compression_of(measured.plan)
        variant = replace(
            plan,
            shares=plan.shares if has_shares else shares,
            micro_batches=measured.plan.micro_batches,
        )
        is_too_short = codec == "residual" and workload.is_short
        if approximate and compression_of(plan) == "none" and not is_too_short:
            variant = with_compression(variant, codec)
        if (other := _on_the_same_devices(workload, option, variant)).measured is measured:
            yield other


def _waits(option: Option) -> bool:
    """Whether the option would be clearly faster if it never waited for the link."""
    prediction = option.prediction
    return prediction.seconds > MARGIN * (prediction.seconds - prediction.waiting)


def _is_stale(plan: Plan) -> bool:
    return plan.patch > 1 and plan.patch_mode != "sync"


def seconds_to_beat(option: Option) -> float:
    """Return the option's seconds, with a handicap if its keys are stale."""
    return option.prediction.seconds * (_STALE_MARGIN / MARGIN if _is_stale(option.plan) else 1)


def preference(workload: Workload, option: Option) -> tuple[float, ...]:
    plan = option.plan
    staleness = _PATCH_MODES.index(plan.patch_mode) if _is_stale(plan) else 0
    coarseness = COMPRESSIONS.index(compression_of(plan))
    # Ulysses also rounds queries and outputs, whose errors attention does not average.
    rounds_queries = coarseness > 0 and plan.ulysses > 1
    has_micro_batches = micro_batches_of(plan) > 1
    # Micro-batches hide traffic, so such plans are ordered by time and not by bytes. The predicted
    # time leaves out that a ring loses SageAttention, so for its users Ulysses stays ahead of ring.
    goes_by_time = has_micro_batches and not workload.quantises_attention
    seconds = option.prediction.seconds if goes_by_time else 0
    return staleness, coarseness, rounds_queries, plan.world_size, has_micro_batches, seconds


def _seconds_to_change(workload: Workload, old: Option, new: Option) -> float:
    before, after = old.machine.names, new.machine.names
    if before == after and tp_ratios(old.plan) == tp_ratios(new.plan):
        return 0  # Every rank keeps the weights that it has.
    beside = sum(workload.footprint.controlnets) + workload.footprint.second_models
    seconds = (workload.weights.total + beside) / _LOADING_RATE
    if need_other_workers(before, after):
        seconds += _START_SECONDS
    return seconds


def _plans(base: Plan, ranks: int, workload: Workload, approximate: bool) -> Iterator[Plan]:
    """Yield the splits over so many ranks, those with less traffic first."""
    base = replace(base, shares=(), patch=1, ulysses=1, ring=1, micro_batches=1)
    # A short run would spend most of its steps warming up, which no prediction here counts.
    patch_modes = _PATCH_MODES if approximate and not workload.is_short else ("sync",)
    for batch, cfg in _replicas(ranks, workload):
        for tp in _divisors(ranks // batch // cfg):
            plan = replace(base, batch=batch, cfg=cfg, tp=tp, patch_mode="sync")
            token_ranks = ranks // batch // cfg // tp
            for ring in _divisors(token_ranks):
                yield replace(plan, ulysses=token_ranks // ring, ring=ring)
            if token_ranks > 1:
                for patch_mode in patch_modes:
                    yield replace(plan, patch=token_ranks, patch_mode=patch_mode)


def _replicas(ranks: int, workload: Workload) -> list[tuple[int, int]]:
    """Return the degrees of batch and CFG parallel, with the most replicas first."""
    pairs = [
        (batch, cfg)
        for cfg in ((2, 1) if workload.prompts > 1 and ranks % 2 == 0 else (1,))
        for batch in _divisors(ranks // cfg)
        if batch <= workload.pictures
    ]
    return sorted(pairs, key=lambda pair: -math.prod(pair))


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
    if not splits_image(plan) and plan.batch == 1:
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
