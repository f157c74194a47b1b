"""Which steps a comparison repeats and times, and how it adds up the memory of each card."""

import pytest

from workload import pack_module

schedule_for = pack_module("nodes.comparison.schedule").schedule_for
peak_memory = pack_module("nodes.comparison.peak_memory")
Plan = pack_module("parallel_core.plan").Plan


@pytest.mark.parametrize(
    ("plan", "shortened", "timed"),
    [
        ({"ulysses": 2}, [], [2, 3, 4]),
        ({"ulysses": 2, "compile": True}, [], [3, 4, 5]),
        ({"ulysses": 2, "compression": "residual"}, [], [3, 4, 5]),
        ({"patch": 2, "patch_mode": "sync"}, [], [2, 3, 4]),
        ({"patch": 2}, [], [7, 8, 9]),
        ({"cache": "taylorseer"}, [3, 4, 6, 7, 9, 10], [5, 8, 11]),
        ({"ulysses": 2}, [2, 4, 5, *range(8, 29)], [3, 6, 7]),
    ],
    ids=["exact", "compiled", "residual", "sync", "stale", "cache", "EasyCache"],
)
def test_a_long_run_warms_up_in_its_first_steps(plan, shortened, timed):
    schedule = schedule_for(Plan(**plan), 30, shortened, cached=[])
    assert (schedule.timed, schedule.all_steps) == (timed, timed[-1] + 1)


@pytest.mark.parametrize(
    ("total", "shortened", "expected"),
    [
        (1, [], ([0], 2, 2)),
        (2, [], ([1], 1, 2)),
        (3, [], ([1, 2], 1, 1)),
        (200, range(2, 199), ([1], 1, 2)),
    ],
)
def test_too_few_computed_steps_are_repeated(total, shortened, expected):
    schedule = schedule_for(Plan(ulysses=2), total, shortened, cached=[])
    assert (schedule.timed, schedule.warm_ups, schedule.repeats) == expected
    assert schedule.steps == schedule.timed[-1] + 1


def test_the_steps_reach_a_caches_first_skip_unless_that_is_far():
    near, far = (schedule_for(Plan(cache="teacache"), 50, [s], [s]) for s in (9, 30))
    assert (near.timed, near.steps) == ([3, 4, 5], 10)
    assert (far.timed, far.steps) == ([3, 4, 5], 6)


@pytest.mark.parametrize(
    ("devices", "host", "expected"),
    [
        (["cuda:1", "cuda:0"], "cuda:0", [("cuda:1", 10, None), ("cuda:0", 21, 50)]),
        (["cuda:0", "cuda:0"], "cuda:0", [("cuda:0", 31, 50)]),
        (
            ["cuda:1", "cuda:2"],
            "cuda:0",
            [("cuda:1", 10, None), ("cuda:2", 20, None), ("cuda:0", 1, 50)],
        ),
        (["cpu", "cpu"], "cpu", [("cpu", 10, 50), ("cpu", 20, None)]),
    ],
)
def test_a_card_holds_its_workers_and_comfyui(monkeypatch, devices, host, expected):
    monkeypatch.setattr(peak_memory, "name_of", str)
    plan, stock = peak_memory.Peaks({0: 10, 1: 20, None: 1}), peak_memory.Peaks({None: 50})
    cards = peak_memory.by_card(devices, host, plan, stock)
    assert [(card["device"], card["plan"], card["stock"]) for card in cards] == expected
