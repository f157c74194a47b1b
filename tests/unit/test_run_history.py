"""A run's step along any schedule, the runs that are kept, and the errors that last."""

import itertools

import pytest

from parallel_core.runtime.host import run_progress
from parallel_core.runtime.host.approximations import Approximations
from parallel_core.runtime.host.run_progress import Progress
from parallel_core.runtime.host.run_record import Origin
from parallel_core.runtime.host.status import Status


@pytest.mark.parametrize(
    ("schedule", "sigmas", "steps"),
    [
        ([8, 4, 2, 0], [8, 6, 4, 3, 2, 1], [1, 1, 2, 2, 3, 3]),  # A call in mid-step.
        ([8, 4, 2, 1], [8, 4, 4, 2, 2, 1], [1, 2, 2, 3, 3, 3]),  # A call at each step's end.
        ([8, 4, 2, 1, 0], [8, 1.5, 5, 1], [1, 3, 3, 4]),  # An adaptive stride, taken back.
        ([8, 8, 4, 4, 0], [8, 8, 4, 4], [1, 2, 3, 4]),
        ([1, 2, 4, 8], [1, 2, 3, 4], [1, 2, 2, 3]),  # Unsampling.
        ([8, 4, 2, 6, 3, 0], [8, 4, 2, 6, 3], [1, 2, 3, 4, 5]),  # A restart.
        ([1, 4, 8, 4, 1], [1, 2, 4, 6, 8, 6, 4], [1, 1, 2, 2, 3, 3, 4]),  # There and back.
        ([8, 4, 0], [9, 4], [1, 2]),  # Noise that is added before the first step.
    ],
)
def test_the_step_follows_the_schedule(schedule, sigmas, steps):
    progress, seen = Progress(), []
    progress.follow(schedule)
    for sigma in sigmas:
        with progress.predicting(sigma):
            progress.note_call()
        seen.append(progress.step)
    assert seen == steps and not progress.skipped_elsewhere


def test_a_steps_time_leaves_out_loading_and_a_pause_but_not_a_caches_gain(monkeypatch):
    seconds = [60, 4, 0.5, 4, 0.5, 30, 0.5, 99]
    progress, clock = Progress(), itertools.accumulate([1, *seconds])
    now = next(clock)
    monkeypatch.setattr(run_progress.time, "perf_counter", lambda: now)
    progress.follow(range(len(seconds), -1, -1))
    for sigma, length in zip(progress.schedule, seconds, strict=False):
        with progress.predicting(sigma):
            progress.note_call(is_skipped=length < 1)
            if length == 99:
                progress.leave_step_untimed()
            now = next(clock)
    progress.finish()
    assert progress.seconds_per_step == (4 + 0.5) / 2


def test_a_step_in_which_the_cache_skips_one_prompt_counts_apart():
    approximations = Approximations()
    for step, skipped in enumerate([(False, False), (True, True), (True, False)], 1):
        ranks = [{"skipped": own, "stale": False, "compressed": False} for own in skipped]
        approximations.add(step, ranks)
    assert approximations.sentences(3) == [
        "The feature cache skipped 1 of 3 steps, and a part of 1 more."
    ]


def run(status, outcome, error=None):
    status.open("model", Origin("sampler"))
    status.end(outcome, error)
    return status.snapshot(None, {})


def test_the_last_twenty_runs_are_kept():
    status = Status()
    snapshots = [run(status, "finished") for _ in range(23)]
    assert [own["id"] for own in snapshots[-1]["runs"]] == [*range(4, 24)]


def test_only_a_good_run_ends_an_error_and_a_lasting_one_then_shows_again():
    status = Status()
    status.note_lasting_error("A machine was refused.")
    assert run(status, "failed", "A mistake.")["last_error"]["message"] == "A mistake."
    assert run(status, "cancelled")["last_error"]["message"] == "A mistake."
    assert run(status, "finished")["last_error"]["message"] == "A machine was refused."
    status.note_lasting_error(None)
    assert status.snapshot(None, {})["last_error"] is None


def test_runs_aside_leave_the_status_as_it_is():
    status = Status()
    before = run(status, "failed", "A mistake.")
    with status.aside() as own:
        run(status, "finished")
        assert run(status, "failed", "Another.") == before
    assert len(own.runs) == 2 and status.snapshot(None, {}) == before
