"""Plans, the split rule, bands and the choice between fresh and stale."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parallel_core import Plan
from parallel_core.hardware.selection import devices_on_offer, parse_shares
from parallel_core.layers.branch_state import StepInfo
from parallel_core.layers.patch.bands import band_rows
from parallel_core.layers.patch.stale import Histories
from parallel_core.plan import describe, split


@given(st.integers(0, 500), st.integers(1, 20))
def test_split_covers_everything_once_and_evenly(units, parts):
    shares = split(units, parts)
    sizes = [len(share) for share in shares]
    assert [unit for share in shares for unit in share] == list(range(units))
    assert len(sizes) == parts
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] - sizes[-1] <= 1


@given(st.integers(1, 300), st.integers(0, 3), st.integers(2, 9))
def test_bands_are_aligned_or_the_error_names_a_degree_that_fits(height, halvings, degree):
    unit = 2**halvings
    if height < unit * degree:
        with pytest.raises(ValueError, match=f"of {height} .* fits is {max(height // unit, 1)}\\."):
            band_rows(height, halvings, degree)
        return
    bands = band_rows(height, halvings, degree)
    assert [row for band in bands for row in band] == list(range(height))
    assert all(band.start % unit == 0 and len(band) >= unit for band in bands)
    assert max(map(len, bands)) - min(map(len, bands)) <= unit


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"patch": 0}, "patch is 0"),
        ({"patch": 2.0}, "whole number"),
        ({"cfg": True}, "whole number"),
        ({"cfg": 3}, "1 or 2"),
        ({"warmup_steps": -1}, "0 or more"),
        ({"patch_mode": "async"}, "displaced, sync, distrifusion"),
        ({"patch": 2, "ring": 2}, "both split tokens"),
    ],
)
def test_bad_plans(fields, message):
    with pytest.raises(ValueError, match=message):
        Plan(**fields)


_ANYTHING = st.one_of(
    st.integers(-2, 5), st.floats(), st.booleans(), st.none(), st.text(max_size=3)
)
_DEGREES = ("tp", "patch", "ulysses", "ring", "cfg")


@given(st.dictionaries(st.sampled_from(_DEGREES), st.integers(0, 3) | _ANYTHING))
def test_degrees_are_taken_exactly_when_they_make_sense(given_degrees):
    degrees = dict.fromkeys(_DEGREES, 1) | given_degrees
    sound = all(type(degree) is int and degree >= 1 for degree in degrees.values())
    sound = sound and degrees["cfg"] <= 2
    if sound and 1 in (degrees["patch"], degrees["ulysses"] * degrees["ring"]):
        assert Plan(**degrees).world_size == math.prod(degrees.values())
    else:
        with pytest.raises(ValueError, match="Use "):
            Plan(**degrees)


@given(st.sampled_from(list(vars(Plan()))), _ANYTHING)
def test_any_value_is_kept_as_given_or_refused_with_a_remedy(name, value):
    try:
        plan = Plan(**{name: value})
    except ValueError as error:
        assert repr(value) in str(error) and "Use " in str(error)
    else:
        assert getattr(plan, name) == value and describe(plan)


def test_degrees_multiply():
    assert Plan(tp=2, cfg=2, patch=3).world_size == 12


def signature(*shape):
    return ((torch.Size(shape), torch.float32),)


def staleness(steps, warmup=0, runs=None):
    tracker = Histories(warmup)
    places = zip(runs or [0] * len(steps), steps, strict=True)
    return [
        int(tracker.stale_mode(StepInfo(run, step, -step, "cond"), signature(1)).stale)
        for run, step in places
    ]


def test_only_the_previous_step_of_the_same_run_is_used():
    assert staleness(range(7), warmup=4) == [0, 0, 0, 0, 0, 1, 1]
    assert staleness([0, 1, 3, 4]) == [0, 1, 0, 1]  # a cache skipped a step
    assert staleness([0, 1, 2, 1, 2]) == [0, 1, 1, 0, 1]  # a sampler went back
    assert staleness([0, 1, 2, 3], runs=[0, 0, 1, 1]) == [0, 1, 0, 1]
    assert staleness([0, 0, 1, 2]) == [0, 0, 0, 1]  # one step, then the next picture


def test_repeats_at_one_time_have_their_own_history():
    tracker = Histories(warmup_steps=1)
    tiles = [
        [
            tracker.stale_mode(StepInfo(0, step, -step, "cond"), signature(1)).history
            for _ in range(3)
        ]
        for step in (1, 2)
    ]
    assert tiles[0] == tiles[1]
    assert len(set(tiles[0])) == 3


def test_histories_of_other_sizes_are_kept_within_a_bound():
    tracker = Histories(warmup_steps=0)
    shapes = [(2, 4, 128, 128), (2, 4, 104, 152), (2, 4, 128, 128), (2, 4, 152, 104)]
    used = [
        tracker.stale_mode(StepInfo(run, 0, 0, run), signature(*shape)).history
        for run, shape in enumerate(shapes)
    ]
    assert used[0] is used[2]
    assert [history.retired for history in used] == [False, True, False, False]


@given(st.integers(0, 200), st.lists(st.floats(0.01, 100), min_size=1, max_size=6))
def test_weighted_split_ends_as_early_as_can_be(units, weights):
    shares = split(units, weights)
    assert [unit for share in shares for unit in share] == list(range(units))
    assert all(shares[:units])  # so the first rank, which keeps the biases, is never left out
    if units >= len(weights):
        times = [len(share) / weight for share, weight in zip(shares, weights, strict=True)]
        last = max((t for t, share in zip(times, shares, strict=True) if len(share) > 1), default=0)
        assert all(
            time + 1 / w >= last * (1 - 1e-9) for time, w in zip(times, weights, strict=True)
        )


@pytest.mark.parametrize(
    "text", ["2, 1", "2:1", "2/1", " 2 ; 1,", "[2.0, 1]", "2% 1%", "\uff12\uff0c\uff11", "2\n1"]
)
def test_shares_as_people_type_them(text):
    assert parse_shares(text, ("cuda:0", "cuda:1")) == (2, 1)
    assert parse_shares(" Auto ", ()) == parse_shares("", ()) == ()


@pytest.mark.parametrize(
    "text", ["1, 0", "1, -1", "1, \u22121", "nan, 1", "inf, 1", "1", "1,5 1", "a b"]
)
def test_bad_shares(text):
    with pytest.raises(ValueError, match=r"[Ss]hare"):
        parse_shares(text, ("cuda:0", "cuda:1"))


def test_the_devices_that_auto_chooses_from():
    gpu, names = torch.device("cuda:1"), ["a", "b", "c"]
    assert devices_on_offer((), 0, gpu, names) == ("cuda:1", "cuda:0", "cuda:2")
    assert devices_on_offer((), 0, torch.device("cuda:0"), ["a"]) == ("cuda:0",)
    with pytest.raises(ValueError, match="2 shares, and Auto has 3 devices"):
        devices_on_offer((), 2, gpu, names)


@pytest.mark.parametrize("fields", [{"ulysses": 3}, {"tp": 2, "cfg": 2}, {"patch": 2, "tp": 2}])
@pytest.mark.parametrize("count", [1, 2, 5])
def test_too_few_or_too_many_shares(fields, count):
    with pytest.raises(ValueError, match=f"{count} share.* takes {Plan(**fields).world_size} "):
        Plan(**fields, shares=list(range(1, count + 1)))
