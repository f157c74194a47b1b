"""When patch parallelism may use the previous step's activations, and whose they are."""

import torch

from parallel_core.layers.branch_state import StepInfo
from parallel_core.layers.patch.stale import Histories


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
