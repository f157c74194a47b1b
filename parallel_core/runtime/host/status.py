"""What the workers are doing, as plain data. Any thread may read it, without waiting."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import psutil
import torch

from ...comm.group import Traffic
from ...hardware.memory import total_bytes
from ...hardware.selection import name_of
from ...plan import describe, is_exact, layout_of, token_ratios, tp_ratios
from ...planning.advice import Advice
from ...planning.cost import waiting_seconds
from ...planning.machine import Link
from ..job import Job
from .pool import Pool, WorkerError

_STEPS_KEPT = 1000


class Status:
    def __init__(self) -> None:
        self._activity, self._active = "idle", 0  # and the number of workers that it concerns
        self._run: dict[str, Any] | None = None
        self._steps: deque[dict[str, Any]] = deque(maxlen=_STEPS_KEPT)
        self._link: Link | None = None
        self._error: dict[str, Any] | None = None

    @contextmanager
    def doing(self, activity: str, workers: int) -> Iterator[None]:
        earlier, self._activity, self._active = (self._activity, self._active), activity, workers
        try:
            yield
        finally:
            self._activity, self._active = earlier

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, WorkerError, torch.cuda.OutOfMemoryError) as error:
            self.note_error(str(error))
            raise

    def note_error(self, message: str) -> None:
        self._error = {"message": message, "time": time.time()}

    def begin(self, job: Job, advice: Advice | None = None) -> None:
        plan = job.plan
        self._steps = deque(maxlen=_STEPS_KEPT)
        self._link = advice.option.machine.link_for(plan) if advice else None
        self._run = {
            "model": Path(job.source.path).name,
            "plan": describe(plan),
            "exact": is_exact(plan),
            "running": True,
            "degrees": {n: getattr(plan, n) for n in ("cfg", "tp", "patch", "ulysses", "ring")},
            "split": [_part_of(job, rank) for rank in range(len(job.devices))],
            "reason": advice and advice.reason,
            "warning": advice and advice.warning,
            "predicted_speedup": advice and advice.speedup,
            "waiting_is": "measured",
            "fast_path": False,
            "eager_because": None,
        }

    def note_call(self, step: int, paces: Sequence[dict[str, Any]], backend: str) -> None:
        """`paces` are the ranks' accounts of one call."""
        if self._run is None:
            return
        # The rank that waits least is the slowest, so what it waits for is the link.
        waiting = min(pace["waited"] for pace in paces)
        if backend == "nccl" and self._link:  # only the GPU waits, inside a graph
            waiting = max(waiting_seconds(Traffic(**pace["traffic"]), self._link) for pace in paces)
            self._run["waiting_is"] = "estimated"
        if not self._steps or self._steps[-1]["step"] != step:
            self._steps.append({"step": step, "seconds": 0.0, "waiting": 0.0, "skipped": True})
        entry, seconds = self._steps[-1], max(pace["seconds"] for pace in paces)
        entry["seconds"] += seconds
        entry["waiting"] += min(waiting, seconds)
        entry["skipped"] &= all(pace["skipped"] for pace in paces)
        reason = paces[0]["eager_because"]
        self._run |= {"fast_path": reason is None, "eager_because": reason}

    def end(self) -> None:
        if self._run:
            self._run["running"] = False

    def snapshot(self, pool: Pool | None, held: dict[int, int]) -> dict[str, Any]:
        """`held` is what each rank last had on its device."""
        pool = None if pool is None or pool.closed else pool
        workers = [
            {
                "rank": rank,
                "device": device,
                "name": name_of(device),
                "pid": pid,
                "state": self._state_of(rank) if alive else "dead",
                "memory": _memory_of(device, pid, held.get(rank, 0)) if alive else None,
            }
            for rank, (device, pid, alive) in enumerate(pool.workers if pool else ())
        ]
        return {
            "transport": pool and pool.transport.name,
            "workers": workers,
            "run": self._run and self._run | {"steps": [dict(s) for s in self._steps.copy()]},
            "last_error": self._error,
        }

    def _state_of(self, rank: int) -> str:
        if rank < self._active:
            return self._activity
        run = self._run
        return "sampling" if run and run["running"] and rank < len(run["split"]) else "idle"


def _part_of(job: Job, rank: int) -> dict[str, Any]:
    def span(weights: Sequence[float], index: int) -> list[float]:
        return [e / sum(weights) for e in accumulate(weights, initial=0)][index : index + 2]

    half, band, shard = layout_of(job.plan).position(rank)
    return {
        "rank": rank,
        "device": job.devices[rank],
        "half": half,
        "tokens": span(token_ratios(job.plan), band),
        "weights": span(tp_ratios(job.plan), shard),
    }


def _memory_of(device: str, pid: int, held: int) -> dict[str, int] | None:
    if device != "cpu":
        return {"used": held, "total": int(total_bytes(device))}
    with suppress(psutil.Error):
        return {
            "used": psutil.Process(pid).memory_info().rss,
            "total": psutil.virtual_memory().total,
        }
    return None
