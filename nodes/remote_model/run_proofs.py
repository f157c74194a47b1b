"""Has the split of each kind of call in a run proved, before the first such call is sent."""

import logging
import time
from collections.abc import Callable, Hashable
from functools import partial

from ...parallel_core import nested, torch_flags
from ...parallel_core.engine.model_plan import ModelPlan
from ...parallel_core.env import ignores_failed_proofs
from ...parallel_core.layout import Axis
from ...parallel_core.plan import Plan, micro_batches_of
from ...parallel_core.planning.model_plans import ModelPlans
from ...parallel_core.proof.passes import REJECTED
from ...parallel_core.proof.proof_inputs import kind_of_call, kind_of_cut
from ...parallel_core.proof.verdict import Verdict
from ...parallel_core.runtime.host.prover import Claim, Prover
from ...parallel_core.runtime.host.status import Status
from ...parallel_core.runtime.job import Call, Job
from . import replacement_refusals
from .batch_router import Axes
from .other_splits import split_of_tokens

log = logging.getLogger("distri")


class ProofFailed(ValueError):
    """A plan may not run. The message is the refusal that a user of the Set nodes sees."""

    def __init__(self, message: str, claim: Claim, verdict: Verdict) -> None:
        super().__init__(message)
        self.claim, self.verdict = claim, verdict


class RunProofs:
    """Finds the verdict for each kind of call once, and reports it. It lasts as long as a run."""

    def __init__(
        self, prover: Prover, model_plans: ModelPlans, status: Status, is_auto: bool = False
    ) -> None:
        self._is_auto = is_auto
        self._prover, self._model_plans, self._status = prover, model_plans, status
        self._settled: dict[Hashable, Axes] = {}  # Each value is what `require` returns.

    def require(
        self,
        call: Call,
        chunks: int,
        cuts: Axes,
        reload: Callable[[], None],
        is_optional: bool = False,
    ) -> Axes:
        """Raise `ProofFailed` unless the call may be split as its job's plan says.

        Its batch holds `chunks` prompts, and will be cut along the axes `cuts`.
        `reload` has new workers take the job, if a proof should end the old ones. If the split
        `is_optional`, as the planner's micro-batches are, it never runs unless it is verified.

        Returns those of the `cuts` that replaced code does not bear. As with a model patch that
        mixes the samples, the call then runs without them.
        """
        job = call.job
        if job.plan.world_size == 1:
            return frozenset()
        kind = f"{kind_of_call(call.inputs)} {call.unsplit}"
        if job.replacements:
            kind += f" {job.replacements.kind_of_call(call.inputs)}"
        batch_kind = kind_of_cut(call.inputs, chunks, job.plan) if cuts else ""
        code = job.replacements and job.replacements.digest
        key = (job.plan, code, kind, cuts, batch_kind, repr(torch_flags.current()))
        if key in self._settled:
            return self._settled[key]
        kinds = {
            claim: f"{kind} {batch_kind}" if claim.cuts_batch else kind
            for claim in Claim.of(job.plan)
            if (claim.axis in cuts if claim.cuts_batch else claim.plan.tp > 1 or not call.unsplit)
        }
        model_plan = self._model_plans.checked(job.plan)
        known = {claim: self._known(job, claim, kinds[claim], model_plan) for claim in kinds}
        uncut: set[Axis] = set()

        def act_on(verdict: Verdict, claim: Claim, how: str) -> None:
            if job.replacements and verdict.text.startswith(REJECTED):
                reason = verdict.text.removeprefix(REJECTED)
                replacement_refusals.refuse_rejected(call, reason)
            if claim.axis and verdict.outcome != "verified" and self._may_leave_uncut(job, claim):
                log.info("Distri: %s %s.", _subject(claim, model_plan, job), in_words(verdict))
                return uncut.add(claim.axis)
            if is_optional and not claim.cuts_batch and verdict.outcome != "verified":
                raise ProofFailed(in_words(verdict), claim, verdict)
            self._act_on(verdict, claim, model_plan, call, how)

        for claim, verdict in known.items():
            if verdict:
                act_on(verdict, claim, "by an earlier proof")
        if unknown := [claim for claim, verdict in known.items() if not verdict]:
            started = time.perf_counter()
            verdicts = self._prover.prove(model_plan, unknown, call, chunks, reload)
            how = f"by a proof of {time.perf_counter() - started:.2f} s"
            for claim, verdict in verdicts.items():
                # A user who frees memory for an inferred plan must get another attempt.
                if verdict.outcome != "unverified" or not _needs_proof(claim, model_plan, job):
                    self._prover.keep(job, claim, kinds[claim], verdict)
            for claim, verdict in verdicts.items():
                act_on(verdict, claim, how)
            if any(verdict.outcome == "raised" for verdict in verdicts.values()):
                reload()  # DISTRI_IGNORE_PROOF lets it run, but its error has ended the workers.
        self._settled[key] = frozenset(uncut)
        return self._settled[key]

    def failures(self, job: Job, kind_of_step: str, plan: Plan) -> dict[str, str]:
        """Say which claims of `plan` Auto has had to give up for such steps, and why."""
        known = partial(self._prover.known, job, kind=kind_of_step, warn=False)
        verdicts = {claim: known(claim) for claim in Claim.of(plan)}
        return {str(claim): in_words(verdict) for claim, verdict in verdicts.items() if verdict}

    def _known(self, job: Job, claim: Claim, kind: str, model_plan: ModelPlan) -> Verdict | None:
        """Return an earlier verdict, unless it would refuse the user's own plan.

        That failure may have been due to another file, LoRA or prompt, and a new proof is quick.
        """
        verdict = self._prover.known(job, claim, kind)
        goes_on = self._is_auto or (ignores_failed_proofs() and self._may_ignore(claim, model_plan))
        goes_on = goes_on or self._may_leave_uncut(job, claim)
        return None if verdict and verdict.is_failure and not goes_on else verdict

    def _may_leave_uncut(self, job: Job, claim: Claim) -> bool:
        """Auto would rather take a plan in which no card idles."""
        return claim.cuts_batch and job.replacements is not None and not self._is_auto

    def _may_ignore(self, claim: Claim, model_plan: ModelPlan) -> bool:
        """Whether the user may overrule a failure. Auto has other plans to take."""
        return not (self._is_auto or _rests_on_inference(claim, model_plan))

    def _act_on(
        self, verdict: Verdict, claim: Claim, model_plan: ModelPlan, call: Call, how: str
    ) -> None:
        subject, replacements = _subject(claim, model_plan, call.job), call.job.replacements
        if verdict.outcome == "verified":
            text = f"{subject} is verified {how}: {verdict.text}."
            log.info("Distri: %s", text)
            self._status.note_proof(True, text)
            return
        text = f"{subject} {in_words(verdict)}."
        self._status.note_proof(False, text)
        if verdict.outcome == "unverified" and not _needs_proof(claim, model_plan, call.job):
            log.warning("Distri: %s It runs without a proof.", text)
            return
        remedy = self._remedy(claim, call)
        if replacements:
            remedy = f"Bypass that node. Or {remedy[0].lower()}{remedy[1:]}"
        if self._may_ignore(claim, model_plan):
            if ignores_failed_proofs():
                log.warning("Distri: %s It runs, as DISTRI_IGNORE_PROOF is set.", text)
                return
            remedy += " To judge the picture yourself, start ComfyUI with DISTRI_IGNORE_PROOF=1."
        if verdict.is_failure and claim.axis == "batch":
            text += " This model's pictures depend on each other, as a video's frames do."
        if verdict.outcome == "failed":
            text += " It would give a wrong picture, so it is refused."
        elif verdict.outcome == "unverified" and replacements:
            text += " Replaced code may mix what the split separates, so it needs a proof."
        elif verdict.outcome == "unverified" and claim.cuts_batch:
            text += " Some models mix the pictures of a batch, so it may not run without a proof."
        elif verdict.outcome == "unverified":
            text += " Its policy was inferred, so it may not run without a proof."
        raise ProofFailed(f"{text} {remedy}", claim, verdict)

    def _remedy(self, failed: Claim, call: Call) -> str:
        """Name the other splits of the image that the model takes. They serve at any CFG."""
        shape, plan = nested.tensors(call.inputs)[0].shape, failed.plan
        names = []
        # All splits of the tokens rest on one part of the policy, so none replaces another.
        if failed.cuts_batch or plan.tp > 1:
            names += split_of_tokens(self._model_plans, shape)
        if plan.world_size > plan.tp and self._model_plans.allows(shape, Plan(tp=2)):
            names.append("tensor parallel")
        names.append("Distri Auto Parallel, which takes the fastest plan that passes its proof")
        # The proof cannot tell whether the split is at fault, or only its micro-batches.
        start = "Set micro_batches to 1, or use" if micro_batches_of(plan) > 1 else "Use"
        return f"{start} {', or '.join(names)}."


def in_words(verdict: Verdict) -> str:
    """Say what has become of a plan that is not verified, as the predicate of a sentence."""
    what = "is not verified" if verdict.outcome == "unverified" else "has failed its proof"
    return f"{what}: {verdict.text}"


def _subject(claim: Claim, model_plan: ModelPlan, job: Job) -> str:
    subject = f"{capitalised(str(claim))} on {model_plan.family}"
    if job.replacements:
        return f"{subject}, with {replacement_refusals.in_words(job.replacements.originals)},"
    return subject


def _needs_proof(claim: Claim, model_plan: ModelPlan, job: Job) -> bool:
    """An inferred policy and replaced code may not run unproved, nor may a cut between pictures."""
    is_replaced = job.replacements is not None
    return _rests_on_inference(claim, model_plan) or is_replaced or claim.axis == "batch"


def _rests_on_inference(claim: Claim, model_plan: ModelPlan) -> bool:
    return model_plan.has_inferred_policy and not claim.cuts_batch


def capitalised(text: str) -> str:
    """Unlike `str.capitalize`, this leaves the capitals of "CFG" and of class names."""
    return text[0].upper() + text[1:]
