"""Tells a hung worker from a slow one: a slow one still gets from block to block."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path

_INTERVAL = 0.25
_SILENCE = 8 * _INTERVAL
# Under NCCL only the GPU waits for other ranks, and the CPU stands where it waits for the GPU.
_WAITING = ("vote", "finish", "synchronize")

Beat = tuple[int, str, bool]  # progress, where the worker is, and whether it waits for others


class Heartbeat:
    """The worker's side. It reports from its own thread, while a request is in progress."""

    def __init__(self, report: Callable[[Beat], None]) -> None:
        self.working = threading.Event()
        self._report, self._count, self._main = report, 0, threading.get_ident()
        threading.Thread(target=self._beat, daemon=True).start()

    def advance(self, *_: object) -> None:
        self._count += 1

    def _beat(self) -> None:
        while self.working.wait():
            time.sleep(_INTERVAL)
            if self.working.is_set():
                self._report((self._count + len(sys.modules), *self._whereabouts()))

    def _whereabouts(self) -> tuple[str, bool]:
        stack = traceback.walk_stack(sys._current_frames()[self._main])
        frames = [(Path(f.f_code.co_filename), line, f.f_code.co_name) for f, line in stack]
        waits = any(
            file.parent.name in ("comm", "distributed") or name in _WAITING
            for file, _, name in frames
        )
        file, line, name = frames[0]
        return f"{name} ({file.name}, line {line})", waits


class Watchdog:
    """The host's side."""

    def __init__(self) -> None:
        self._beats: dict[int, tuple[float, Beat]] = {}
        self._quiet, self._looked = 0.0, time.monotonic()

    def note(self, rank: int, beat: Beat) -> None:
        if rank not in self._beats or self._beats[rank][1][0] != beat[0]:
            self.reset()
        self._beats[rank] = (time.monotonic(), beat)

    def reset(self) -> None:
        self._quiet, self._looked = 0.0, time.monotonic()

    def quiet_seconds(self) -> float:
        """Since any rank made progress. Ask often: a long gap is taken for the machine's sleep."""
        now = time.monotonic()
        self._quiet, self._looked = self._quiet + min(now - self._looked, 1), now
        return self._quiet

    def suspects(self, ranks: Iterable[int]) -> dict[int, str]:
        """The ranks that the others are most likely waiting for, and what each is doing.

        There can be several: under NCCL a healthy rank stands wherever it next needs its GPU.
        """
        found = []
        for rank in ranks:
            heard, (_, where, waits) = self._beats.get(rank, (-_SILENCE, (0, "", False)))
            silent = time.monotonic() - heard > _SILENCE
            found.append((not silent, waits, rank, "gives no sign" if silent else f"is in {where}"))
        return {rank: doing for *signs, rank, doing in found if tuple(signs) == min(found)[:2]}
