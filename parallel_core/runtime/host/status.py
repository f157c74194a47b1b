"""What the workers are doing, as the JSON of the status route. docs/panel.md describes its keys."""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Literal, TypedDict

import psutil
import torch

from ...comm.group import Traffic
from ...hardware.memory import total_bytes
from ...hardware.selection import name_of
from ...plan import DEGREES, describe, is_exact, layout_of, split_pictures, token_ratios, tp_ratios
from ...planning.advice import Advice
from ...planning.cost import waiting_seconds
from ...planning.machine import Link
from ..job import Job
from ..payloads import CallResult
from .pool import Pool, WorkerError

STOCK_COMFYUI = "stock ComfyUI"  # This is the plan of a run that uses no worker.
_STEPS_KEPT = 1000


class StepStatus(TypedDict):
    step: int
    seconds: float
    waiting: float
    skipped: bool


class RankShare(TypedDict):
    rank: int
    device: str
    half: int
    tokens: list[float]  # This and `weights` are a start and an end, between 0 and 1.
    weights: list[float]
    pictures: list[float]  # So is this. Both are equal for a rank that gets no picture.


class RunStatus(TypedDict):
    model: str
    plan: str
    exact: bool
    verified: bool | None  # None means that no call has been split yet.
    proof: str | None
    running: bool
    degrees: dict[str, int]
    split: list[RankShare]
    reason: str | None
    warning: str | None
    predicted_speedup: float | None
    waiting_is: Literal["measured", "estimated"]
    fast_path: bool
    eager_because: str | None
    steps: list[StepStatus]


class WorkerStatus(TypedDict):
    rank: int
    device: str
    name: str
    pid: int
    state: str
    memory: dict[str, int] | None


class ErrorStatus(TypedDict):
    message: str
    time: float


class Snapshot(TypedDict):
    transport: str | None
    workers: list[WorkerStatus]
    run: RunStatus | None
    last_error: ErrorStatus | None


class Status:
    """A session's record of its present activity, its last run and its last error.

    The thread that executes prompts writes it. Any thread may take a `snapshot`, without a lock.
    """

    def __init__(self) -> None:
        self._activity = "idle"
        self._active_workers = 0  # The activity concerns the ranks below this number.
        self._run: RunStatus | None = None
        self._steps: deque[StepStatus] = deque(maxlen=_STEPS_KEPT)
        self._link: Link | None = None
        self._exposed = 1.0  # The planner expects no compute to hide this part of the transfers.
        self._error: ErrorStatus | None = None
        self._holds_back_errors = False
        self._has_output = False  # A call under the present plan has given the sampler a result.

    @property
    def runs_in_comfyui(self) -> bool:
        return self._run is not None and self._run["plan"] == STOCK_COMFYUI

    @contextmanager
    def doing(self, activity: str, workers: int) -> Iterator[None]:
        earlier = (self._activity, self._active_workers)
        self._activity, self._active_workers = activity, workers
        try:
            yield
        finally:
            self._activity, self._active_workers = earlier

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, WorkerError, torch.cuda.OutOfMemoryError) as error:
            if not self._holds_back_errors:
                self.note_error(str(error))
            raise

    @contextmanager
    def holding_back_errors(self) -> Iterator[None]:
        """Within this no error is noted, since the caller may yet get round it."""
        earlier, self._holds_back_errors = self._holds_back_errors, True
        try:
            yield
        finally:
            self._holds_back_errors = earlier

    @contextmanager
    def continuing(self) -> Iterator[None]:
        """A record that begins within this goes on from the steps that the run has made so far."""
        earlier, steps = self._run, self._steps
        goes_on = earlier is not None and earlier["running"] and self._has_output
        try:
            yield
        finally:
            if goes_on and earlier and self._run:
                self._steps, self._has_output = steps, True
                self._run["exact"] &= earlier["exact"]

    def note_error(self, message: str) -> None:
        self._error = ErrorStatus(message=message, time=time.time())

    def begin(self, job: Job, advice: Advice | None = None, pictures: int = 1) -> None:
        plan = job.plan
        self._steps, self._has_output = deque(maxlen=_STEPS_KEPT), False
        self._link = advice.option.machine.link_for(plan) if advice else None
        self._exposed = advice.option.prediction.exposed_fraction if advice else 1
        self._run = RunStatus(
            model=Path(job.source.path).name,
            plan=describe(plan),
            exact=is_exact(plan),
            verified=None,
            proof=None,
            running=True,
            degrees={name: getattr(plan, name) for name in DEGREES},
            split=[_share_of(job, rank, pictures) for rank in range(len(job.devices))],
            reason=advice.reason if advice else None,
            warning=advice.warning if advice else None,
            predicted_speedup=advice.speedup if advice else None,
            waiting_is="measured",
            fast_path=False,
            eager_because=None,
            steps=[],  # `snapshot` fills this in.
        )

    def begin_in_comfyui(self, model: str, reason: str, warning: str) -> None:
        """Begin the record of a run in which ComfyUI itself runs the model."""
        self._steps, self._has_output = deque(maxlen=_STEPS_KEPT), False
        self._run = RunStatus(
            model=model,
            plan=STOCK_COMFYUI,
            exact=True,
            verified=None,
            proof=None,
            running=True,
            degrees=dict.fromkeys(DEGREES, 1),
            split=[],
            reason=reason,
            warning=warning,
            predicted_speedup=None,
            waiting_is="measured",
            fast_path=False,
            eager_because=None,
            steps=[],
        )

    def note_step_in_comfyui(self, step: int, seconds: float) -> None:
        entry = self._entry_for(step)
        entry["seconds"] += seconds
        entry["skipped"] = False

    def note_warning(self, text: str) -> None:
        """Add a sentence to the run's warning, unless that has it already."""
        if self._run and text not in (earlier := self._run["warning"] or ""):
            self._run["warning"] = f"{earlier} {text}".lstrip()

    def note_proof(self, is_verified: bool, text: str) -> None:
        """A plan counts as verified only while it is so for every kind of call in the run."""
        if self._run and self._run["verified"] is not False:
            self._run.update({"verified": is_verified, "proof": text})

    def note_call(self, step: int, results: Sequence[CallResult], backend: str) -> None:
        """Add one call to its step, from the results of the ranks that ran it."""
        if self._run is None:
            return
        stats = [result["stats"] for result in results]
        # The rank that waits least is the slowest, so what it waits for is the link.
        waiting = min(result["waited"] for result in results)
        if backend == "nccl" and self._link:
            # Under NCCL only the GPU waits, inside a graph, so the time follows from the bytes.
            waiting = max(waiting_seconds(Traffic(**own["traffic"]), self._link) for own in stats)
            waiting *= self._exposed
            self._run["waiting_is"] = "estimated"
        self._has_output |= not any(result["rejection"] for result in results)
        entry, seconds = self._entry_for(step), max(result["seconds"] for result in results)
        entry["seconds"] += seconds
        entry["waiting"] += min(waiting, seconds)
        entry["skipped"] &= all(own["skipped"] for own in stats)
        reason = stats[0]["eager_because"]
        self._run.update({"fast_path": reason is None, "eager_because": reason})

    def end(self) -> None:
        if self._run:
            self._run["running"] = False

    def snapshot(self, pool: Pool | None, held: Mapping[int, int]) -> Snapshot:
        """`held` is the bytes that each rank last had on its device."""
        if pool and pool.closed:
            pool = None
        workers = [
            WorkerStatus(
                rank=rank,
                device=device,
                name=name_of(device),
                pid=pid,
                state=self._state_of(rank) if is_alive else "dead",
                memory=_memory_of(device, pid, held.get(rank, 0)) if is_alive else None,
            )
            for rank, (device, pid, is_alive) in enumerate(pool.workers if pool else [])
        ]
        run = self._run
        if run:
            run = run | {"steps": [step.copy() for step in self._steps.copy()]}
        return Snapshot(
            transport=pool.transport.name if pool else None,
            workers=workers,
            run=run,
            last_error=self._error,
        )

    def _entry_for(self, step: int) -> StepStatus:
        if not self._steps or self._steps[-1]["step"] != step:
            self._steps.append(StepStatus(step=step, seconds=0.0, waiting=0.0, skipped=True))
        return self._steps[-1]

    def _state_of(self, rank: int) -> str:
        if rank < self._active_workers:
            return self._activity
        run = self._run
        return "sampling" if run and run["running"] and rank < len(run["split"]) else "idle"


def _share_of(job: Job, rank: int, pictures: int) -> RankShare:
    def span(ratios: Sequence[float], index: int) -> list[float]:
        edges = [edge / sum(ratios) for edge in accumulate(ratios, initial=0)]
        return edges[index : index + 2]

    position = layout_of(job.plan).position(rank)
    return RankShare(
        rank=rank,
        device=job.devices[rank],
        half=position.cfg,
        tokens=span(token_ratios(job.plan), position.tokens),
        weights=span(tp_ratios(job.plan), position.tp),
        pictures=span([len(own) for own in split_pictures(job.plan, pictures)], position.batch),
    )


def _memory_of(device: str, pid: int, held: int) -> dict[str, int] | None:
    if device != "cpu":
        return {"used": held, "total": int(total_bytes(device))}
    with suppress(psutil.Error):
        return {
            "used": psutil.Process(pid).memory_info().rss,
            "total": psutil.virtual_memory().total,
        }
    return None
