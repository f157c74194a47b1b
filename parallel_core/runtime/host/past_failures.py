"""What earlier runs' failures mean for later ones."""

import logging
import math

from ...plan import Plan
from ..job import Job
from ..payloads import ModelId

log = logging.getLogger("distri")


class PastFailures:
    """Remembers, in the host, what new workers must not try again until ComfyUI restarts."""

    def __init__(self) -> None:
        self._has_broken_capture = False
        # A run's size is the bytes that it prefers to have beside the weights.
        self._last_size: dict[tuple[ModelId, Plan], float] = {}
        self._smallest_failed_size: dict[tuple[ModelId, Plan], float] = {}

    def note_run(self, job: Job, preferred_bytes: float) -> None:
        self._last_size[job.model_id, job.plan] = preferred_bytes

    def note_broken_capture(self) -> None:
        self._has_broken_capture = True

    def note_out_of_memory(self, job: Job) -> None:
        key = (job.model_id, job.plan)
        earlier = self._smallest_failed_size.get(key, math.inf)
        self._smallest_failed_size[key] = min(self._last_size.get(key, 0), earlier)

    def ran_out_of_memory(self, job: Job) -> bool:
        """Whether a run of this job, no larger than the present one, has run out of memory."""
        key = (job.model_id, job.plan)
        return self._last_size.get(key, 0) >= self._smallest_failed_size.get(key, math.inf)

    def eager_because(self, job: Job) -> str | None:
        """The reason, if any, why this job's calls must not be captured as CUDA graphs."""
        if self._has_broken_capture:
            return "a capture failed in an earlier run"
        return "an earlier run was short of memory" if self.ran_out_of_memory(job) else None

    def warn_if_eager(self, job: Job) -> None:
        if reason := self.eager_because(job):
            log.warning(
                "Distri: the steps are not recorded as CUDA graphs, and so may be slower, as %s. "
                "To try that again, restart ComfyUI",
                reason,
            )
