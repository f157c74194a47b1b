"""Follows a run along its schedule: the step that it is in, and how long its steps take."""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import median

from ...layers.branch_state import StepInfo

_TIMES_KEPT = 200
_ROUNDING = 1e-5  # Samplers compute their sigmas anew, as from logarithms.


class Progress:
    """A step is one sigma of the schedule, however often the sampler asks for a prediction in it.

    The thread that executes prompts writes it. Any thread may read it, without a lock.

    Attributes:
        step: The step in progress, counted from 1. It is 0 before the first, and never goes back.
        total: The schedule's length, once that is known.
        schedule: The sigmas, if the sampler has shown them. Without them, calls tell the step.
        skipped_elsewhere: The steps in which a prediction was made without a call of the model.
    """

    def __init__(self, total: int | None = None) -> None:
        self.step, self.total = 0, total
        self.schedule: Sequence[float] = ()
        self.skipped_elsewhere: set[int] = set()
        self._has_called = False  # This is about the present prediction.
        self._has_computed = False  # This and the next two are about the present step.
        self._is_typical = False
        self._step_began = self._prediction_ended = 0.0
        self._computed_seconds: deque[float] = deque(maxlen=_TIMES_KEPT)
        self._skipped_seconds: deque[float] = deque(maxlen=_TIMES_KEPT)

    @property
    def seconds_per_step(self) -> float | None:
        """Each kind of step counts at its median, so that a cache's gain shows and a pause not."""
        copies = (self._computed_seconds.copy(), self._skipped_seconds.copy())
        kinds = [kind for kind in copies if kind]
        if not kinds:
            return None
        return sum(median(kind) * len(kind) for kind in kinds) / sum(map(len, kinds))

    def follow(self, schedule: Sequence[float]) -> None:
        self.schedule, self.total = schedule, len(schedule) - 1

    @contextmanager
    def predicting(self, sigma: float) -> Iterator[None]:
        """Within this the sampler gets one prediction, for all prompts."""
        self._enter(self._step_at(sigma))
        self._has_called = False
        yield
        self._prediction_ended = time.perf_counter()
        if not self._has_called:
            self.skipped_elsewhere.add(self.step)

    def note_sending(self, step_info: StepInfo) -> None:
        if not self.schedule:
            self.total = step_info.steps or self.total
            self._enter(min(step_info.step + 1, self.total or 1))

    def note_call(self, is_skipped: bool = False) -> None:
        """The model has been called. If `is_skipped`, Distri's own cache has answered."""
        self._has_called = True
        self._has_computed |= not is_skipped

    def leave_step_untimed(self) -> None:
        self._is_typical = False

    def forget_times(self) -> None:
        self.leave_step_untimed()
        self._computed_seconds.clear()
        self._skipped_seconds.clear()

    def finish(self) -> None:
        """An adaptive sampler may stride over the last sigmas, and has done them all the same."""
        if self._prediction_ended > self._step_began:
            self._note_seconds(self._prediction_ended - self._step_began)
        if self.step and self.total:
            self.step = self.total

    def _step_at(self, sigma: float) -> int:
        """Look only ahead, since a schedule may repeat a sigma, or rise again."""
        schedule = self.schedule
        for step in range(self.step, len(schedule)):
            if step < len(schedule) - 1 and math.isclose(sigma, schedule[step], rel_tol=_ROUNDING):
                return step + 1
            ends = schedule[step - 1 : step + 1] if step else ()
            if ends and min(ends) * (1 - _ROUNDING) <= sigma <= max(ends) * (1 + _ROUNDING):
                return step
        return max(self.step, 1)

    def _enter(self, step: int) -> None:
        if step <= self.step:
            return
        now = time.perf_counter()
        self._note_seconds((now - self._step_began) / (step - self.step))
        # The first step also plans, proves and warms up.
        self._is_typical, self._has_computed = self.step > 0, False
        self.step, self._step_began = step, now

    def _note_seconds(self, seconds: float) -> None:
        if self._is_typical:
            kind = self._computed_seconds if self._has_computed else self._skipped_seconds
            kind.append(seconds)
