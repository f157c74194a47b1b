"""What a run gives up when its plan cannot go on, so that planning again gives another.

An inferred policy can still split attention alone, Auto can take the next best plan or another
codec, and micro-batches that the user has not asked for can be dropped. What the user has set is
never given up: its obstacle is raised.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ...parallel_core.plan import micro_batches_of, token_degree
from ...parallel_core.runtime.job import Job
from .capture_inputs import Step
from .run_proofs import ProofFailed, in_words

if TYPE_CHECKING:
    from .run import LoadedClone, RunModel


@dataclass(frozen=True)
class Replanning:
    """The choices that are left to a run with this job. The model remembers those given up."""

    model: "RunModel"
    clone: "LoadedClone"
    job: Job
    first_step: Step | None  # This is None if the planner has had no say in the run.

    @property
    def has_optional_micro_batches(self) -> bool:
        """Whether the job has micro-batches that the user has not asked for."""
        is_open = self.clone.auto is not None or self.clone.chooses_micro_batches
        return is_open and micro_batches_of(self.job.plan) > 1

    def after_failed_proof(self, failure: ProofFailed) -> None:
        """Give up micro-batches, all but the split of attention, or Auto's plan. Or raise."""
        if self.has_optional_micro_batches and not failure.claim.cuts_batch:
            return self._give_up_micro_batches(f"{failure.claim} {in_words(failure.verdict)}")
        model, step, auto = self.model, self.first_step, self.clone.auto
        if step is None or not (auto or model.inference.is_needed(self.clone.job.plan)):
            raise failure
        obstacle = f"a split of its tokens {in_words(failure.verdict)}"
        # If this proof could not be made, then that of attention alone could not be either.
        is_wrong = token_degree(failure.claim.plan) > 1 and failure.verdict.outcome != "unverified"
        if not (is_wrong and model.inference.fall_back(step, obstacle)):
            if not auto:
                raise failure
            # Auto plans before it sees a call, so for later runs the step keeps the verdict too.
            model.prover.keep(self.job, failure.claim, step.kind, failure.verdict)

    def after_lack_of_room(self, error: ValueError) -> None:
        """Give up the codec whose bases do not fit, if that was Auto's choice. Or raise."""
        # A codec that the user has set is never replaced, even under Auto.
        is_autos_choice = self.clone.auto and self.clone.job.plan.compression != "residual"
        if not (is_autos_choice and self.model.model_plan(self.job.plan).keeps_bases):
            raise error
        assert self.first_step
        self.model.planner.give_up_residual(self.first_step)

    def gives_up_micro_batches_for(self, shape: Sequence[int]) -> bool:
        """Only a call shows the tokens of an area, a window, or a video that comes with audio."""
        model_plans, plan = self.model.model_plans, self.job.plan
        if micro_batches_of(plan) == 1 or (refusal := model_plans.refusal(shape, plan)) is None:
            return False
        if self.has_optional_micro_batches:
            self._give_up_micro_batches("a call has too few tokens for micro-batches")
            return True
        if model_plans.allows(shape, replace(plan, micro_batches=1)):
            raise ValueError(refusal)
        return False  # The degree is too high, so the call runs whole.

    def _give_up_micro_batches(self, why: str) -> None:
        assert self.first_step
        self.model.planner.give_up_micro_batches(self.first_step, why)
