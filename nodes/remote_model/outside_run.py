"""Serves a node that calls the model without preparing to sample, so that there is no `Run`."""

from functools import partial

from ...parallel_core.nested import Inputs
from ...parallel_core.runtime.host.session import Session
from ...parallel_core.runtime.job import Job
from .batch_router import BatchRouter
from .call_builder import CallBuilder, chunks_in
from .capture_inputs import Step
from .run import RunModel
from .run_proofs import RunProofs
from .run_warnings import RunWarnings
from .sending import send_calls


def call_outside_run(session: Session, model: RunModel, job: Job, inputs: Inputs) -> object:
    """Take one call along the path that `run.py` shows. No state outlasts it."""
    if model.inference.is_needed(job.plan):
        model.inference.begin_run(Step(inputs, 1, inputs.get("transformer_options") or {}))
    else:
        model.inference.set_aside()
    job = model.inference.with_policy(job)
    warnings, model_plan = RunWarnings(session.status), model.model_plans.checked(job.plan)
    model.inference.end_run()
    call, chunks = CallBuilder(model_plan, warnings).build(job, inputs), chunks_in(inputs)
    send = partial(send_calls, session, warnings)
    router = BatchRouter(send, warnings, model_plan.has_written_policy)
    proofs = RunProofs(model.prover, model.model_plans, session.status)
    # Outside a run, each request loads the workers by itself.
    proofs.require(call, chunks, router.cuts(call, chunks), reload=lambda: None)
    return router.call(call, chunks)
