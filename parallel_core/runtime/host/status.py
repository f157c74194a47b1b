"""What the workers are doing, and the records of their last runs."""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import psutil
import torch

from ...hardware.memory import total_bytes
from ...hardware.selection import name_of
from ...planning.advice import Advice
from ..job import Job
from ..payloads import CallResult
from .pool import Pool, WorkerError
from .run_record import RunRecord
from .status_keys import STOCK_COMFYUI, ErrorStatus, Snapshot, WorkerStatus
from .warning_list import WarningList

_RUNS_KEPT = 20


class RunHistory:
    """The last runs, oldest first, the last error, and a prompt's warnings outside its runs."""

    def __init__(self) -> None:
        self.runs: deque[RunRecord] = deque(maxlen=_RUNS_KEPT)
        self.error: ErrorStatus | None = None
        self.warnings = WarningList()
        self.warned_prompt: str | None = None  # This is the id of the prompt that `warnings` has.

    @property
    def last(self) -> RunRecord | None:
        return self.runs[-1] if self.runs else None

    def add_run(self, model: str = "") -> RunRecord:
        run = RunRecord(self.last.id + 1 if self.last else 1, model)
        self.runs.append(run)
        return run


class Status:
    """A session's record of its present activity, its last runs and its last error.

    The thread that executes prompts writes it. Any thread may take a `snapshot`, without a lock.

    Attributes:
        history: The runs that the status shows.
    """

    def __init__(self) -> None:
        self.history = RunHistory()
        self._written = self.history  # This is another one within `aside`.
        self._activity = "idle"
        self._active_workers = 0  # The activity concerns the ranks below this number.
        self._holds_back_errors = False
        self._continued: RunRecord | None = None

    @property
    def run(self) -> RunRecord | None:
        """The run in progress or the last one. Within `aside`, only its own runs count."""
        return self._written.last

    @property
    def is_aside(self) -> bool:
        return self._written is not self.history

    @property
    def runs_in_comfyui(self) -> bool:
        return self.run is not None and self.run.plan.name == STOCK_COMFYUI

    @contextmanager
    def aside(self) -> Iterator[RunHistory]:
        """Record the runs and errors within this in a history that the status does not show."""
        earlier, self._written = self._written, RunHistory()
        try:
            yield self._written
        finally:
            self._written = earlier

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
        """A plan that begins within this goes on with the run in progress."""
        earlier = self.run if self.run and self.run.is_running else None
        self._continued = earlier
        try:
            yield
        finally:
            self._continued = None

    def note_error(self, message: str) -> None:
        self._written.error = ErrorStatus(message=message, time=time.time())

    def begin(self, job: Job, advice: Advice | None = None, pictures: int = 1) -> None:
        self._open_run().take_plan(job, advice, pictures)

    def begin_in_comfyui(self, model: str, reason: str) -> None:
        """Record that ComfyUI itself runs the model."""
        self._open_run().leave_to_comfyui(model, reason)

    def note_step_in_comfyui(self, step: int, seconds: float) -> None:
        if self.run:
            self.run.note_step_in_comfyui(step, seconds)

    def note_warning(self, text: str, prompt_id: str | None) -> bool:
        """Return whether the run in progress, or else the prompt, has not had this warning yet."""
        if self.run and self.run.is_running:
            return self.run.note_warning(text)
        history = self._written
        if history.warned_prompt != prompt_id:
            history.warnings, history.warned_prompt = WarningList(), prompt_id
        return history.warnings.add(text)

    def give_up_plan(self) -> None:
        """What has been warned of under the run's plan need not hold for its next one."""
        if self.run and self.run.is_running:
            self.run.give_up_plan()

    def note_proof(self, is_verified: bool, text: str) -> None:
        if self.run:
            self.run.note_proof(is_verified, text)

    def note_call(self, step: int, results: Sequence[CallResult], backend: str) -> None:
        if self.run:
            self.run.note_call(step, results, backend)

    def end(self) -> None:
        if self.run and self.run.is_running and not self._continued:
            self.run.end("finished")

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
        runs = self.history.runs.copy()
        return Snapshot(
            transport=pool.transport.name if pool else None,
            workers=workers,
            run=runs[-1].snapshot() if runs else None,
            runs=[run.summary() for run in runs],
            last_error=self.history.error,
            warnings=self.history.warnings.listed(),
        )

    def _open_run(self) -> RunRecord:
        return self.run if self.run and self.run.is_running else self._written.add_run()

    def _state_of(self, rank: int) -> str:
        if rank < self._active_workers:
            return self._activity
        run = self.run
        return "sampling" if run and run.is_running and rank < len(run.plan.split) else "idle"


def _memory_of(device: str, pid: int, held: int) -> dict[str, int] | None:
    if device != "cpu":
        return {"used": held, "total": int(total_bytes(device))}
    with suppress(psutil.Error):
        return {
            "used": psutil.Process(pid).memory_info().rss,
            "total": psutil.virtual_memory().total,
        }
    return None
