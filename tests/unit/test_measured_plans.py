"""The planner's choice and advice where comparisons have measured some plans."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch

import random_models
from families import FAMILIES
from parallel_core import Plan
from parallel_core.plan import describe
from parallel_core.planning.advice import choose, review
from parallel_core.planning.calibration import calibrated
from parallel_core.planning.choice import all_options
from parallel_core.planning.cost import predict
from parallel_core.planning.machine import Device, Link, Machine, Speed
from parallel_core.planning.measured_plan import MeasuredPlan
from workload import Case

CARD = Speed(150e12, 120e12, 140e12, 0.8e12, 12e9, 3e-6, 25e-6)
NAMES = ("cuda:0", "cuda:1")
PAIR = Machine(tuple(Device(name, CARD, 40e9) for name in NAMES), Link(50e9, 15e-6))
ULYSSES, TP = Plan(ulysses=2), Plan(tp=2)


@cache
def flux():
    network = random_models.build("flux", torch.float16).to("meta")
    work, _ = Case(FAMILIES["flux"], (128, 128)).for_the_planner(network, torch.float16)
    return replace(work, footprint=replace(work.footprint, activations=2e9))


def measured(plan, gain, stock=1.0, **fields):
    return MeasuredPlan(plan, NAMES[: plan.world_size], stock / gain, stock, **fields)


def advice(*found, machine=PAIR, work=None, allows=lambda _: True, loaded=None, **options):
    work = calibrated(work or flux(), machine, found, NAMES[0])
    return choose(work, machine, partial(all_options, allows=allows, **options), loaded)


def chosen(*found, **options):
    return describe(advice(*found, **options).option.plan)


def reviewed(plan, *found, machine=PAIR):
    return review(calibrated(flux(), machine, found, NAMES[0]), plan, machine)


@cache
def favourite():
    option = advice().option
    assert option.plan.ulysses == 2 and 1.4 < advice().speedup < 2
    return option


def test_a_split_that_gains_stays_though_it_falls_short_of_its_prediction():
    """All other splits are then predicted to beat that figure, and none has been tried."""
    after = advice(measured(favourite().plan, 1.15))
    assert after.option.plan == favourite().plan
    assert "measured at 870 ms: 1.15 times the speed of stock ComfyUI" in after.reason
    assert after.speedup == pytest.approx(advice().speedup)
    assert "measured" not in advice().reason


@pytest.mark.parametrize("gain", [0.3, 0.98])
def test_a_split_that_loses_is_dropped_even_if_it_is_loaded(gain):
    short = replace(flux(), steps=1)  # No change of plan would pay for its loading in this run.
    after = advice(measured(favourite().plan, gain), work=short, loaded=favourite())
    assert after.option.plan.world_size == 1
    assert f"at {gain:.2f} times the speed of stock ComfyUI on one card, so it is" in after.reason


def test_a_split_that_loses_stays_if_one_worker_loses_more_or_does_not_fit():
    loser = measured(favourite().plan, 0.9)
    assert chosen(loser, measured(Plan(), 0.7)) == describe(favourite().plan)
    assert chosen(loser, allows=lambda plan: plan.world_size > 1) == describe(favourite().plan)


def test_another_splits_bad_figure_does_not_count_against_a_better_prediction():
    slow = replace(PAIR, link=Link(8e9, 30e-6))
    assert chosen(measured(TP, 0.5), machine=slow) == chosen(machine=slow) != "no split"


@pytest.mark.parametrize(
    "plan", [TP, Plan(ring=2, micro_batches=4), Plan(ulysses=2, shares=(3, 2))], ids=describe
)
def test_a_plan_of_the_set_nodes_is_taken_if_it_has_beaten_the_favourite(plan):
    assert chosen(measured(plan, 2.3)) == describe(plan)
    assert chosen(measured(plan, 1.5), measured(favourite().plan, 1.3)) == describe(plan)
    assert chosen(measured(plan, 1.2)) == describe(favourite().plan)


def test_noise_changes_no_choice():
    assert chosen(measured(TP, 1.54), measured(ULYSSES, 1.5)) == "Ulysses 2"


def test_gains_are_compared_and_not_times_since_a_cards_speed_drifts():
    found = measured(TP, 1.8, stock=2.0), measured(favourite().plan, 1.4, stock=1.0)
    assert found[0].seconds > found[1].seconds and chosen(*found) == describe(TP)


def test_a_measured_plan_is_taken_only_where_auto_may_take_it():
    compressed, uneven = Plan(ring=2, compression="4bit"), Plan(ulysses=2, shares=(3, 2))
    usual = describe(favourite().plan)
    assert chosen(measured(compressed, 3)) == usual
    assert chosen(measured(compressed, 3), approximate=True) == describe(compressed)
    assert chosen(measured(TP, 3), allows=lambda plan: plan.tp == 1) == usual
    assert chosen(measured(uneven, 3), shares=(1, 1)) == usual
    assert chosen(measured(Plan(cfg=2), 3)) == usual  # This work has one prompt.


def test_a_figure_holds_only_on_its_cards_and_while_the_plan_streams_as_it_did():
    usual = advice().reason
    assert advice(replace(measured(TP, 3), devices=("cuda:0", "cuda:2"))).reason == usual
    assert advice(measured(TP, 3, is_streamed=True)).reason == usual


def test_a_gain_over_stock_is_not_taken_for_one_over_a_worker_with_graphs():
    slow_cpu = replace(CARD, launch=2e-3)
    machine = replace(PAIR, devices=tuple(replace(d, speed=slow_cpu) for d in PAIR.devices))
    card = machine.only([0])
    stock = predict(replace(flux(), uses_graphs=False), Plan(), card).seconds
    assert stock > 2 * predict(flux(), Plan(), card).seconds
    # The split beats stock, but only by less than graphs alone do.
    assert chosen(measured(favourite().plan, 1.5, stock), machine=machine) == "no split"
    # Where stock is as fast as a worker, launches have cost nothing, and the gain is the split's.
    fast = predict(flux(), Plan(), card).seconds
    kept = chosen(measured(favourite().plan, 1.5, fast), machine=machine)
    assert kept == describe(favourite().plan)


def test_without_a_time_of_stock_the_plans_own_times_decide():
    seconds = favourite().prediction.seconds
    found = [
        MeasuredPlan(TP, NAMES, seconds, None),
        MeasuredPlan(ULYSSES, NAMES, 1.3 * seconds, None),
    ]
    after = advice(*found)
    assert after.option.plan == replace(TP, patch_mode="sync")
    assert "A step was measured at" in after.reason and "stock" not in after.reason


def test_the_review_of_a_set_node_follows_the_measurement():
    slow = replace(PAIR, link=Link(5e8, 30e-6))
    before, after = reviewed(TP, machine=slow), reviewed(TP, measured(TP, 1.6), machine=slow)
    assert "predicted to be slower" in before.warning and after.warning is None
    assert "1.60 times the speed of stock" in after.reason
    assert after.speedup == pytest.approx(before.speedup)

    compressed = Plan(ulysses=2, compression="4bit")
    assert (
        "gains too little" in reviewed(compressed, machine=replace(PAIR, link=Link(1e12, 0))).reason
    )
    found = measured(compressed, 1.7), measured(ULYSSES, 1.2)
    assert (
        "gains too little"
        not in reviewed(compressed, *found, machine=replace(PAIR, link=Link(1e12, 0))).reason
    )


@pytest.mark.parametrize("rate", [1e9, 3e9, 6e9, 12e9, 50e9])
@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize("prompts", [1, 2])
def test_comparing_autos_own_choice_never_leads_to_an_untried_split(rate, approximate, prompts):
    options = {"machine": replace(PAIR, link=Link(rate, 30e-6)), "approximate": approximate}
    options["work"] = replace(flux(), prompts=prompts)
    before = advice(**options).option.plan
    for gain in (0.5, 1.02, 1.2, 3):
        after = chosen(measured(before, gain), **options)
        assert after == describe(before) or (after == "no split" and gain < 1.1)
