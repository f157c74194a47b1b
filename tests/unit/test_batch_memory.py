"""Under batch parallel, the memory model counts only a rank's own pictures."""

import pytest

from parallel_core import Plan
from parallel_core.plan import describe, split_pictures
from parallel_core.planning.memory import Footprint, RankMemory

FIVE = Footprint(activations=500, cached=50, keys={8: 1000}, pictures=5)


@pytest.mark.parametrize(
    ("plan", "pictures", "counts"),
    [
        (Plan(batch=3), 5, [2, 2, 1]),
        (Plan(batch=3), 2, [1, 1, 0]),
        (Plan(batch=2, shares=(1, 3)), 8, [2, 6]),
        # A part is as fast as its slowest rank.
        (Plan(batch=2, cfg=2, shares=(4, 1, 2, 2)), 6, [2, 4]),
        (Plan(batch=2, ring=2, shares=(2, 1, 4, 2)), 6, [2, 4]),
    ],
)
def test_pictures_are_shared_out_by_speed(plan, pictures, counts):
    assert [len(own) for own in split_pictures(plan, pictures)] == counts


def test_the_plans_words_show_the_shares():
    assert describe(Plan(batch=2, shares=(1, 3))) == "batch parallel 2 in shares of 25:75"


@pytest.mark.parametrize("degree", [0, -1, 1.5, True, "2"])
def test_a_bad_degree_is_named(degree):
    with pytest.raises(ValueError, match=f"batch is {degree!r}. Use a whole number of 1 or more"):
        Plan(batch=degree)


def test_activations_and_state_shrink_with_a_ranks_pictures():
    one = RankMemory(FIVE, Plan(patch=2))
    plan = Plan(batch=3, patch=2)
    for rank, fraction in enumerate([0.4, 0.4, 0.4, 0.4, 0.2, 0.2]):
        own = RankMemory(FIVE, plan, rank)
        assert own.state() == pytest.approx([fraction * size for size in one.state()])
        assert own.need(1, 0).min_bytes == pytest.approx(fraction * 250)
        largest = RankMemory(FIVE, plan).need(1, 0)
        assert largest.for_rank(plan, rank).min_bytes == pytest.approx(fraction * 250)
    assert one.state().stale and one.state().cached
