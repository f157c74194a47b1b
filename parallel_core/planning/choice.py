"""Finds the fastest plan that fits, and the shares of unequal cards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..hardware.devices import intra_node_size, machine_of, need_other_workers, spans_machines
from ..plan import Plan, describe, tp_ratios
from .cost import Prediction, Rank, predict
from .machine import Machine
from .work import Workload

# Predictions are rough, so more cards or a less exact plan must be this much faster.
_MARGIN = 1.05
_SHRINKINGS = 30
_LOADING_RATE, _START_SECONDS = 2e9, 10  # of weights from a cached file; of new workers. Estimates

Allows = Callable[[Plan], bool]  # whether the model, this latent and the run's patches can take it


@dataclass(frozen=True)
class Option:
    plan: Plan
    machine: Machine  # a card for each rank
    prediction: Prediction

    def __str__(self) -> str:
        streams = " with offload" * (self.prediction.streamed > 0)
        if self.plan.world_size == 1:
            return f"one worker{streams}"
        return describe(self.plan) + streams


def assess(workload: Workload, plan: Plan, machine: Machine) -> Option:
    """`plan` on all of these cards, with the best shares unless it has its own."""
    plans = [plan] if plan.shares else [plan, *_weighted(workload, plan, machine)]
    options = [Option(p, machine, predict(workload, p, machine)) for p in plans]
    return fastest(options) or min(options, key=lambda option: max(option.prediction.lacking))


def all_options(
    workload: Workload,
    machine: Machine,
    allows: Allows,
    *,
    approximate: bool = False,
    base: Plan = Plan(),  # noqa: B008  it is frozen
    shares: Sequence[float] = (),
) -> list[Option]:
    """Those with few cards first. `base` holds the cache, and `shares` are the user's, by card."""
    options, shares = (
        [],
        [*shares, *[*shares[-1:]] * len(machine.devices)],
    )  # for supposed cards too
    for indices in _subsets(workload, machine):
        for plan in _plans(base, len(indices), workload.prompts, approximate):
            chosen = machine.only(indices)
            is_linked = chosen.link_for(plan) or plan.world_size == plan.cfg
            if (
                is_linked
                and not spans_machines(chosen.names, intra_node_size(plan))
                and allows(plan)
            ):
                plan = replace(plan, shares=[shares[index] for index in indices if shares])
                options.append(assess(workload, plan, chosen))
    return options


def fastest(options: Sequence[Option]) -> Option | None:
    """The first that fits and that no other clearly beats."""
    fitting = [option for option in options if option.prediction.fits]
    least = min((option.prediction.seconds for option in fitting), default=0)
    return next((o for o in fitting if o.prediction.seconds <= _MARGIN * least), None)


def steadied(
    workload: Workload, best: Option, options: Sequence[Option], last: Option | None
) -> Option:
    """The last run's option, unless `best` gains more in this run than changing over costs."""
    if last is None:
        return best
    before, after = last.machine.names, best.machine.names
    change = 0.0
    if (before, tp_ratios(last.plan)) != (after, tp_ratios(best.plan)):
        change = workload.weights / _LOADING_RATE + _START_SECONDS * need_other_workers(
            before, after
        )
    for option in options:
        if (option.machine.names, replace(option.plan, shares=())) == (
            before,
            replace(last.plan, shares=()),
        ):
            same = Option(last.plan, option.machine, predict(workload, last.plan, option.machine))
            allowed = _MARGIN * best.prediction.seconds + change / workload.steps
            if same.prediction.fits and same.prediction.seconds <= allowed:
                return same
    return best


def on_one_card(workload: Workload, machine: Machine) -> Option | None:
    return fastest(all_options(workload, machine, lambda plan: plan.world_size == 1))


def _plans(base: Plan, ranks: int, prompts: int, approximate: bool) -> Iterator[Plan]:
    """In the order of preference: exact first, and the least traffic."""
    for mode in ("sync", "displaced", "distrifusion") if approximate else ("sync",):
        for cfg in (2, 1) if prompts > 1 and ranks % 2 == 0 else (1,):
            for tp in _divisors(ranks // cfg):
                tokens, cut = ranks // cfg // tp, replace(base, cfg=cfg, tp=tp, patch_mode=mode)
                for ring in _divisors(tokens) if mode == "sync" else ():
                    yield replace(cut, ulysses=tokens // ring, ring=ring)
                if tokens > 1:
                    yield replace(cut, patch=tokens)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _subsets(workload: Workload, machine: Machine) -> Iterator[list[int]]:
    """For each number of cards: the fastest ones, and those with the most room."""
    speeds, cards = _speeds(workload, machine), machine.devices
    by_speed = sorted(range(len(cards)), key=lambda index: -speeds[index])
    # In whole GB, or the free memory of equal cards would reorder them from run to run.
    by_room = sorted(by_speed, key=lambda index: -round(cards[index].free_bytes / 1e9, 0))
    orders = [by_speed, by_room]
    if any(machine_of(card.name) for card in cards):  # and this machine's own, first
        orders.insert(0, sorted(by_speed, key=lambda index: machine_of(cards[index].name)))
    for count in range(1, len(cards) + 1):
        for chosen in dict.fromkeys(tuple(sorted(order[:count])) for order in orders):
            yield list(chosen)


def _speeds(workload: Workload, machine: Machine) -> list[float]:
    """At this work, as percentages of the fastest card's."""
    ranks = [Rank(workload, Plan(), 0, card) for card in machine.devices]
    seconds = [rank.attention_seconds() + rank.other_seconds() for rank in ranks]
    return [max(round(100 * min(seconds) / own), 1) for own in seconds]


def _weighted(workload: Workload, plan: Plan, machine: Machine) -> Iterator[Plan]:
    """Shares by speed; and then with less for each card that is short of memory."""
    if plan.world_size == plan.cfg:
        return
    shares = _speeds(workload, machine)
    if len(set(shares)) > 1:
        yield replace(plan, shares=shares)
    for shrinkings in range(_SHRINKINGS + 1):
        weighted = replace(plan, shares=shares)
        cards = enumerate(machine.devices)
        short = [Rank(workload, weighted, rank, card).excess > 0 for rank, card in cards]
        if len(set(short)) == 1 or shrinkings == _SHRINKINGS:
            if shrinkings:
                yield weighted
            return
        shares = [
            round(share * (0.92 if is_short else 1), 2)
            for share, is_short in zip(shares, short, strict=True)
        ]
