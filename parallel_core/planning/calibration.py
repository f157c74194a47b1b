"""Puts measured plans and predicted ones on one scale, so that the planner can choose among both.

A comparison's gain is over stock ComfyUI, and a prediction's is over one worker, which CUDA graphs
can make much faster than stock. So the predictions are scaled to the time that one card took.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..plan import Plan, splits_image
from .choice import MARGIN, Option, preference, seconds_to_beat
from .cost import predict
from .machine import Machine
from .measured_plan import MeasuredPlan
from .workload import Workload


@dataclass(frozen=True)
class _Checked:
    """A measured plan with its prediction, and its real time as a multiple of the predicted one."""

    measured: MeasuredPlan
    predicted: Option
    factor: float


@dataclass(frozen=True)
class Calibration:
    """What the comparisons of one work say of its predictions. It lasts for one choice."""

    checked: tuple[_Checked, ...]
    one_card_factor: float  # One card's real time is this multiple of its predicted one.

    @property
    def measured(self) -> list[MeasuredPlan]:
        return [each.measured for each in self.checked]

    def corrected(self, workload: Workload, option: Option) -> Option:
        """Give `option` its measured time, or else its predicted one on the same scale."""
        for each in self.checked:
            if each.measured.is_of(option.plan, option.machine.names, option.is_streamed):
                return replace(option.scaled(each.factor), measured=each.measured)
        # Without this, each comparison that fell short would send Auto to the next untried split,
        # whose prediction is likely to be as wrong.
        misses = [own.factor for own in self.checked if _trails(workload, option, own.predicted)]
        return option.scaled(max([self.one_card_factor, *misses]))

    def is_slower_than_one_card(self, option: Option) -> bool:
        """Whether `option` was measured as slower than one worker, or else than stock ComfyUI."""
        gain = option.measured.gain if option.measured else None
        singles = [own.gain for own in self.measured if own.gain and own.plan.world_size == 1]
        return option.plan.world_size > 1 and gain is not None and gain < max(singles, default=1)


def calibrated(
    workload: Workload, machine: Machine, measured: Sequence[MeasuredPlan], stock_device: str
) -> Workload:
    """Return `workload` with what is `measured` of it. Stock ComfyUI runs on `stock_device`."""
    pairs = [(own, option) for own in measured if (option := _predicted(workload, machine, own))]
    if not pairs:
        return workload
    # A card's speed drifts between comparisons, and their gains do not. But a stock model that
    # streams goes by the memory that happened to be free, so there the plan's own time counts.
    stock_times = [seconds for own, _ in pairs if (seconds := _resident_stock_seconds(own))]
    stock = statistics.median(stock_times) if stock_times else None
    checked = []
    for own, option in pairs:
        own_stock = _resident_stock_seconds(own)
        drift = stock / own_stock if stock and own_stock else 1
        checked.append(_Checked(own, option, drift * own.seconds / option.prediction.seconds))
    singles = [each.factor for each in checked if each.measured.plan.world_size == 1]
    factor = singles[-1] if singles else _stock_factor(workload, machine, stock, stock_device)
    return replace(workload, calibration=Calibration(tuple(checked), factor))


def _predicted(workload: Workload, machine: Machine, measured: MeasuredPlan) -> Option | None:
    """Return None if the plan could not run now as it did then."""
    if (own := machine.with_names(measured.devices)) is None:
        return None
    if splits_image(measured.plan) and own.link_for(measured.plan) is None:
        return None
    option = Option(measured.plan, own, predict(workload, measured.plan, own))
    return option if option.is_streamed == measured.is_streamed else None


def _resident_stock_seconds(measured: MeasuredPlan) -> float | None:
    return None if measured.is_stock_streamed else measured.stock_seconds


def _stock_factor(workload: Workload, machine: Machine, stock: float | None, device: str) -> float:
    """Stock ComfyUI is predicted as one worker without CUDA graphs."""
    if stock is None or (card := machine.with_names([device])) is None:
        return 1
    resident = replace(workload, resident_percent=None)
    worker = predict(resident, Plan(), card)
    if worker.streamed:
        return 1
    eager = predict(replace(resident, uses_graphs=False), Plan(), card)
    # If stock beats its prediction, launches may cost less than supposed, and graphs gain less.
    # One worker is then not made faster than predicted, so that no guess displaces a measured gain.
    return max(stock / eager.seconds, min(stock / worker.seconds, 1))


def _trails(workload: Workload, option: Option, measured: Option) -> bool:
    """Whether `option` needs the cards and the link as much, and comes second by prediction."""
    own, other = option.plan, measured.plan
    if own.world_size < other.world_size or splits_image(own) < splits_image(other):
        return False
    is_later = _place(workload, option) > _place(workload, measured)
    return (MARGIN if is_later else 1) * seconds_to_beat(option) >= seconds_to_beat(measured)


def _place(workload: Workload, option: Option) -> tuple[float, ...]:
    """Sorts as `all_options` does, where equal preferences go by their traffic."""
    plan = option.plan
    return *preference(workload, option), -plan.batch * plan.cfg, plan.tp, plan.ring
