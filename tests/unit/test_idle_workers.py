"""What the log says of workers that have had no call."""

import logging
from types import SimpleNamespace

import pytest

from parallel_core import Plan
from parallel_core.runtime.host.summary import log_run

QUIET = {"stale": 0, "unsplit": 0, "replayed": 0, "eager_because": None, "cache": None}


@pytest.mark.parametrize(
    ("calls", "without_prompt", "without_picture"),
    [([2, 2, 2, 2], 0, 0), ([2, 0, 2, 0], 2, 0), ([2, 2, 0, 0], 0, 2), ([2, 0, 0, 0], 1, 2)],
)
def test_each_idle_worker_gets_its_own_cause(caplog, calls, without_prompt, without_picture):
    job = SimpleNamespace(plan=Plan(batch=2, cfg=2), devices=["cpu"] * 4)
    reports = [QUIET | {"exact": count} for count in calls]
    with caplog.at_level(logging.INFO, "distri"):
        log_run(job, reports)
    for count, cause in ((without_prompt, "no two prompts"), (without_picture, "the batch")):
        assert (cause in caplog.text) == (count > 0)
        assert not count or f"{count} of the workers idled, as {cause}" in caplog.text
