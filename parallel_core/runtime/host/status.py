"""What the workers are doing, and the records of their last runs."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import psutil
import torch

from ...hardware.memory import total_bytes
from ...hardware.selection import name_of
from ...layers.branch_state import StepInfo
from ...planning.advice import Advice
from ..job import Job
from ..payloads import CallResult
from .pool import Pool, WorkerError
from .run_history import RunHistory
from .run_record import Origin, RunRecord
from .status_keys import (
    NO_PLAN,
    STOCK_COMFYUI,
    ErrorStatus,
    Outcome,
    PromptStatus,
    Snapshot,
    WorkerStatus,
)
from .warning_list import WarningList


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
        self._lasting_error: ErrorStatus | None = None

    @property
    def run(self) -> RunRecord | None:
        """The run in progress or the last one. Within `aside`, only its own runs count."""
        return self._written.last

    @property
    def open_run(self) -> RunRecord | None:
        run = self.run
        return run if run and run.is_running else None

    @property
    def awaits_plan(self) -> bool:
        return self.open_run is not None and self.open_run.plan.name == NO_PLAN

    @property
    def is_aside(self) -> bool:
        return self._written is not self.history

    @property
    def runs_in_comfyui(self) -> bool:
        return self.open_run is not None and self.open_run.plan.name == STOCK_COMFYUI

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
        if run := self.open_run:
            run.progress.leave_step_untimed()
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

    def note_error(self, message: str) -> None:
        self._written.note_error(message)

    def note_lasting_error(self, message: str | None) -> None:
        """Keep an error that no good run mends, until None takes it back. Any thread may call."""
        self._lasting_error = ErrorStatus(message=message, time=time.time()) if message else None

    def open(self, model: str, origin: Origin) -> RunRecord:
        """Begin a run's record. All notes go there until `end`."""
        return self._written.add_run(model, origin)

    def end(self, outcome: Outcome, error: str | None = None) -> None:
        if run := self.open_run:
            self._written.end(run, outcome, error)

    def begin(self, job: Job, advice: Advice | None = None, pictures: int = 1) -> None:
        """Record the plan that the run follows from now on."""
        if run := self.open_run:
            run.take_plan(job, advice, pictures)

    def begin_in_comfyui(self, model: str, reason: str, device: str) -> None:
        """Record that ComfyUI itself runs the model from now on."""
        if run := self.open_run:
            run.leave_to_comfyui(model, reason, device)

    def note_warning(self, text: str, prompt_id: str | None) -> bool:
        """Return whether the run in progress, or else the prompt, has not had this warning yet."""
        if run := self.open_run:
            return run.note_warning(text)
        history = self._written
        if history.warned_prompt != prompt_id:
            history.warnings, history.warned_prompt = WarningList(), prompt_id
        return history.warnings.add(text)

    def give_up_plan(self) -> None:
        """What has been warned of under the run's plan need not hold for its next one."""
        if run := self.open_run:
            run.give_up_plan()

    def note_proof(self, is_verified: bool, text: str) -> None:
        if run := self.open_run:
            run.note_proof(is_verified, text)

    def note_sending(self, step_info: StepInfo) -> None:
        if run := self.open_run:
            run.progress.note_sending(step_info)

    def note_call(self, step: int, by_rank: Mapping[int, CallResult], backend: str) -> None:
        if run := self.open_run:
            run.note_call(step, by_rank, backend)

    def snapshot(
        self, pool: Pool | None, held: Mapping[int, int], prompt: PromptStatus | None = None
    ) -> Snapshot:
        """`held` is the bytes that each rank last had on its device. `prompt` is the last one."""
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
        history = self.history
        runs = history.runs.copy()
        errors = [error for error in (history.error, self._lasting_error) if error]
        has_warned = prompt is None or history.warned_prompt == prompt["prompt_id"]
        return Snapshot(
            transport=pool.transport.name if pool else None,
            workers=workers,
            run=runs[-1].snapshot() if runs else None,
            runs=[run.summary() for run in runs],
            last_prompt=prompt,
            last_error=max(errors, key=lambda error: error["time"], default=None),
            warnings=history.warnings.listed() if has_warned else [],
        )

    def _state_of(self, rank: int) -> str:
        if rank < self._active_workers:
            return self._activity
        run = self.open_run
        return "sampling" if run and rank < len(run.plan.split) else "idle"


def _memory_of(device: str, pid: int, held: int) -> dict[str, int] | None:
    if device != "cpu":
        return {"used": held, "total": int(total_bytes(device))}
    with suppress(psutil.Error):
        return {
            "used": psutil.Process(pid).memory_info().rss,
            "total": psutil.virtual_memory().total,
        }
    return None
