"""How a hang is found: a slow worker still advances from block to block, and a hung one does not.

A busy worker's `Heartbeat` reports four times a second. The host's `Watchdog` measures for how
long no rank has advanced. Past `DISTRI_HANG_SECONDS`, `Pool.collect` ends all workers, and its
error names the watchdog's suspect.
"""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from .payloads import Progress

_INTERVAL_SECONDS = 0.25
_SILENCE_SECONDS = 8 * _INTERVAL_SECONDS
# A rank counts as waiting while its stack is in one of these folders or functions. Under NCCL only
# the GPU waits for other ranks, and the CPU stands where it waits for the GPU.
_WAITING_FOLDERS = ("comm", "distributed")
_WAITING_FUNCTIONS = ("vote", "finish", "synchronize")


class Heartbeat:
    """Reports a worker's progress from a thread of its own, while `working` is set.

    A worker makes one on its main thread, and keeps it until the process ends.
    """

    def __init__(
        self, report: Callable[[Progress], None], collectives: Callable[[], int] = lambda: 0
    ) -> None:
        """`collectives` counts those that the worker has started, and each is progress too.

        Under micro-batches the model calls all its blocks at once, and they run only afterwards.
        """
        self.working = threading.Event()
        self._collectives = collectives
        self._report, self._count, self._main_thread = report, 0, threading.get_ident()
        threading.Thread(target=self._beat, daemon=True).start()

    def advance(self, *_: object) -> None:
        """Count one block or weight as done. It ignores its arguments, so it can be a hook."""
        self._count += 1

    def _beat(self) -> None:
        while self.working.wait():
            time.sleep(_INTERVAL_SECONDS)
            if self.working.is_set():
                self._report(self._progress())

    def _progress(self) -> Progress:
        stack = traceback.walk_stack(sys._current_frames()[self._main_thread])
        frames = [(Path(f.f_code.co_filename), line, f.f_code.co_name) for f, line in stack]
        is_waiting = any(
            file.parent.name in _WAITING_FOLDERS or name in _WAITING_FUNCTIONS
            for file, _, name in frames
        )
        file, line, name = frames[0]
        return Progress(
            # A slow import is progress too.
            count=self._count + self._collectives() + len(sys.modules),
            where=f"{name} ({file.name}, line {line})",
            is_waiting=is_waiting,
        )


class _Heard(NamedTuple):
    time: float
    progress: Progress


class Watchdog:
    """Follows the heartbeats of one pool's workers, in the host, for as long as that pool lives."""

    def __init__(self) -> None:
        self._heard: dict[int, _Heard] = {}  # This holds each rank's last heartbeat.
        self._quiet_seconds, self._last_look = 0.0, time.monotonic()

    def note(self, rank: int, progress: Progress) -> None:
        last = self._heard.get(rank)
        if last is None or last.progress["count"] != progress["count"]:
            self.reset()
        self._heard[rank] = _Heard(time.monotonic(), progress)

    def reset(self) -> None:
        self._quiet_seconds, self._last_look = 0.0, time.monotonic()

    def quiet_seconds(self) -> float:
        """The time since any rank advanced.

        Ask often: a gap between two looks counts as one second at most, since the machine may
        have slept.
        """
        now = time.monotonic()
        self._quiet_seconds += min(now - self._last_look, 1)
        self._last_look = now
        return self._quiet_seconds

    def suspects(self, ranks: Iterable[int]) -> dict[int, str]:
        """The ranks that the others are most likely waiting for, and what each is doing.

        Silent ranks come first, and then those that are not waiting themselves. There can be
        several: under NCCL a healthy rank stands wherever it next needs its GPU.
        """
        silent: dict[int, str] = {}
        computing: dict[int, str] = {}
        waiting: dict[int, str] = {}
        silent_while_waiting: dict[int, str] = {}
        for rank in ranks:
            heard = self._heard.get(rank)
            is_waiting = heard is not None and heard.progress["is_waiting"]
            if heard is None or time.monotonic() - heard.time > _SILENCE_SECONDS:
                (silent_while_waiting if is_waiting else silent)[rank] = "gives no sign"
            else:
                (waiting if is_waiting else computing)[rank] = f"is in {heard.progress['where']}"
        return silent or silent_while_waiting or computing or waiting
