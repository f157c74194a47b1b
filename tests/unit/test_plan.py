"""What a plan accepts, and the one rule by which rows, heads and tokens are split."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parallel_core import Plan
from parallel_core.layers.patch.bands import band_rows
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


@pytest.mark.parametrize("fields", [{"ulysses": 3}, {"tp": 2, "cfg": 2}, {"patch": 2, "tp": 2}])
@pytest.mark.parametrize("count", [1, 2, 5])
def test_too_few_or_too_many_shares(fields, count):
    with pytest.raises(ValueError, match=f"{count} share.* takes {Plan(**fields).world_size} "):
        Plan(**fields, shares=list(range(1, count + 1)))
