"""The last runs, the last prompt, and the last error for as long as it holds."""

import time
from collections import deque

from .run_record import Origin, RunRecord
from .status_keys import ErrorStatus, Outcome, PromptStatus
from .warning_list import WarningList

_RUNS_KEPT = 20


class RunHistory:
    """The thread that executes prompts writes this, and between prompts any thread may.

    Attributes:
        runs: The oldest is first.
        error: That of a run or a node, until it is mended.
        failed_outputs: The output nodes of the prompt that had that error.
        last_prompt: What the last prompt that has ended had to do with Distri.
        read_until: The prompts that began up to this time have been entered.
        warnings: Those outside any run, of the prompt whose id is `warned_prompt`.
    """

    def __init__(self) -> None:
        self.runs: deque[RunRecord] = deque(maxlen=_RUNS_KEPT)
        self.error: ErrorStatus | None = None
        self.failed_outputs: set[tuple[str, str]] = set()
        self.last_prompt: PromptStatus | None = None
        self.read_until = time.time()
        self.warnings = WarningList()
        self.warned_prompt: str | None = None

    @property
    def last(self) -> RunRecord | None:
        return self.runs[-1] if self.runs else None

    def add_run(self, model: str, origin: Origin) -> RunRecord:
        run = RunRecord(self.last.id + 1 if self.last else 1, model, origin)
        self.runs.append(run)
        return run

    def end(
        self, run: RunRecord, outcome: Outcome, error: str | None = None, at: float | None = None
    ) -> None:
        """A cancel is no error, and no sign that the last one is mended."""
        if error:
            self.note_error(error, at)
        elif outcome == "finished":
            self.forget_error(before=time.time())
        run.end(outcome, error)

    def note_error(self, message: str, at: float | None = None) -> None:
        """An error that is learnt of late does not replace a newer one."""
        at = at or time.time()
        if self.error is None or self.error["time"] <= at:
            self.error = ErrorStatus(message=message, time=at)

    def forget_error(self, before: float) -> None:
        if self.error and self.error["time"] <= before:
            self.error = None
