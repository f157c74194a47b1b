"""Loads a run's job into the workers, with memory set aside for stale state and caches."""

from ...parallel_core.engine.model_plan import ModelPlan
from ...parallel_core.env import memory_limit
from ...parallel_core.hardware.memory import total_bytes
from ...parallel_core.plan import Plan
from ...parallel_core.planning.memory import StateBytes, check_state_fits
from ...parallel_core.runtime.host.session import Session
from ...parallel_core.runtime.job import Job
from .budget import Budget

# This holds the bytes that a model's last run reserved, by that run's plan and latent shape.
LastStateBytes = dict[tuple[Plan, tuple[int, ...]], float]


class Reservation:
    """The bytes on each worker for one run's stale keys, values and cached features.

    It lives in the host, as long as its `Run`.
    """

    def __init__(
        self, session: Session, latent_shape: tuple[int, ...], last: LastStateBytes
    ) -> None:
        self._session, self._latent_shape, self._last = session, latent_shape, last
        self._reserved_bytes = 0.0  # The session was asked for so many.
        self._free_bytes = 0.0  # So many are free for the state.

    def load(self, job: Job, model_plan: ModelPlan, budget: Budget, state: StateBytes) -> None:
        """Have the workers hold the job, with memory left for `state` if offload can free it."""
        # What not even an empty device could hold is refused before anything loads.
        smallest_device = min(memory_limit(), *map(total_bytes, job.devices))
        check_state_fits(model_plan, state, smallest_device)
        # Start with what the last such run came to need, or weights would move twice in every run.
        key = (job.plan, self._latent_shape)
        self._reserved_bytes = max(state.total, self._last.get(key, 0))
        self._last.clear()
        self._last[key] = self._reserved_bytes
        self._session.prepare(job, budget.need(self._reserved_bytes))
        self._free_bytes = self._session.free_bytes_for_state()

    def grow(self, job: Job, model_plan: ModelPlan, budget: Budget, state: StateBytes) -> None:
        """Reserve all of `state`, which has a new branch. That may offload weights in mid-run."""
        if state.total > self._reserved_bytes:
            self.load(job, model_plan, budget, state)
        check_state_fits(model_plan, state, self._free_bytes)

    def reload(self, job: Job, budget: Budget) -> None:
        """Have new workers take the job, after a proof has ended the old ones."""
        self._session.prepare(job, budget.need(self._reserved_bytes))
