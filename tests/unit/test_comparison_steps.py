"""Which steps a comparison repeats and times, and how it adds up the memory of each card."""

import pytest

from workload import pack_module

schedule_for = pack_module("nodes.comparison.schedule").schedule_for
peak_memory = pack_module("nodes.comparison.peak_memory")
Plan = pack_module("parallel_core.plan").Plan


def made(steps, cached=()):
    return [{"step": step, "skipped": step in cached} for step in steps]


@pytest.mark.parametrize(
    ("plan", "steps", "timed"),
    [
        ({"ulysses": 2}, made(range(30)), [2, 3, 4]),
        ({"ulysses": 2}, made([0]), [2, 3, 4]),
        ({"ulysses": 2, "compile": True}, made(range(30)), [3, 4, 5]),
        ({"ulysses": 2, "compression": "residual"}, made(range(30)), [3, 4, 5]),
        ({"patch": 2, "patch_mode": "sync"}, made(range(30)), [2, 3, 4]),
        ({"patch": 2}, made(range(30)), [7, 8, 9]),
        ({"cache": "taylorseer"}, made(range(30), cached=[3, 4, 6, 7, 9, 10]), [5, 8, 11]),
        ({"ulysses": 2}, made([0, 1, 3, 6, 7, 29]), [3, 6, 7]),
    ],
    ids=["exact", "cancelled", "compiled", "residual", "sync", "stale", "cache", "EasyCache"],
)
def test_a_long_run_warms_up_in_its_first_steps(plan, steps, timed):
    schedule = schedule_for(Plan(**plan), 30, steps)
    assert (schedule.timed, schedule.all_steps) == (timed, timed[-1] + 1)


@pytest.mark.parametrize(
    ("total", "steps", "expected"),
    [
        (1, [0], ([0], 2, 2)),
        (2, [0, 1], ([1], 1, 2)),
        (3, [0, 1, 2], ([1, 2], 1, 1)),
        (200, [0, 1, 199], ([1], 1, 2)),
    ],
)
def test_too_few_computed_steps_are_repeated(total, steps, expected):
    schedule = schedule_for(Plan(ulysses=2), total, made(steps))
    assert (schedule.timed, schedule.warm_ups, schedule.repeats) == expected
    assert schedule.steps == schedule.timed[-1] + 1


def test_the_steps_reach_a_caches_first_skip_unless_that_is_far():
    near, far = (schedule_for(Plan(cache="teacache"), 50, made(range(50), [s])) for s in (9, 30))
    assert (near.timed, near.steps, near.cached) == ([3, 4, 5], 10, [9])
    assert (far.timed, far.steps, far.cached) == ([3, 4, 5], 6, [])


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
