"""What comparisons with one card have measured of a run's work, for the planner and the panel."""

import logging
from collections.abc import Sequence

from torch import Tensor

from ...parallel_core.nested import Inputs
from ...parallel_core.planning.advice import CLEARLY_SLOWER
from ...parallel_core.planning.measured_plan import MeasuredPlan
from ...parallel_core.runtime.host.comparison_subject import Subject, WorkFacts
from ...parallel_core.runtime.job import Job
from .comfy_types import Options, StepConds
from .host import HostServices
from .work_facts import StepOutline, WorkDescriber, outline_of_call, outline_of_step

log = logging.getLogger("distri")


class RunComparisons:
    """It lives in the host, as long as a run, whose first step stands for all its work."""

    def __init__(self, host: HostServices, describer: WorkDescriber) -> None:
        self._stored, self._status = host.comparisons, host.session.status
        self._describer = describer
        self._step: StepOutline | None = None
        self._work: WorkFacts | None = None

    def note_step(self, conds: StepConds, x: Tensor, model_options: Options) -> None:
        self._step = self._step or outline_of_step(conds, x, model_options)

    def note_call(self, inputs: Inputs) -> None:
        self._step = self._step or outline_of_call(inputs)

    def measured(self, job: Job, devices: Sequence[str]) -> list[MeasuredPlan]:
        """List the plans that have been measured for this work, on any of `devices`."""
        return self._stored.measured(self._work_of(job), devices) if self._step else []

    def show(self, job: Job, is_auto: bool) -> None:
        """Give the status the measured gain of the job's plan, once for each plan of the run."""
        run = self._status.open_run
        if run is None or run.plan.subject or self._status.is_aside:
            return
        run.plan.subject = Subject(self._work_of(job), job.plan, job.devices)
        run.plan.measured_speedup = gain = self._stored.gain_of(run.plan)
        if gain and gain < CLEARLY_SLOWER and job.plan.world_size > 1 and not is_auto:
            log.warning(
                "Distri: this plan was measured at %.2f times the speed of stock ComfyUI on one "
                "card. Distri Auto Parallel finds the fastest.",
                gain,
            )

    def _work_of(self, job: Job) -> WorkFacts:
        assert self._step
        self._work = self._work or self._describer.facts(job, self._step)
        return self._work
