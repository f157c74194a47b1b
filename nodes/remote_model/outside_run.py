"""Serves a node that calls the model without preparing to sample, so that there is no `Run`."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import comfy.model_management
from torch import nn

from ...parallel_core import nested
from ...parallel_core.hardware.devices import machine_of
from ...parallel_core.nested import Inputs
from ...parallel_core.plan import Plan
from ...parallel_core.runtime.host.session import Session
from ...parallel_core.runtime.job import Job
from ...parallel_core.runtime.payloads import MethodCall
from .batch_router import BatchRouter
from .call_builder import CallBuilder, chunks_in
from .capture_inputs import Step
from .run import RunModel
from .run_proofs import RunProofs
from .sending import send_calls

if TYPE_CHECKING:
    from .denoiser import RemoteDenoiser


def call_outside_run(session: Session, model: RunModel, job: Job, inputs: Inputs) -> object:
    """Take one call along the path that `run.py` shows. No state outlasts it."""
    if model.inference.is_needed(job.plan):
        model.inference.begin_run(Step(inputs, 1, inputs.get("transformer_options") or {}))
    else:
        model.inference.set_aside()
    job = model.inference.with_policy(job)
    model_plan = model.model_plans.checked(job.plan)
    model.inference.end_run()
    if session.status.awaits_plan:
        session.status.begin(job, pictures=len(nested.tensors(inputs)[0]))
    call, chunks = CallBuilder(model_plan).build(job, inputs), chunks_in(inputs)
    router = BatchRouter(partial(send_calls, session), model_plan.has_written_policy)
    proofs = RunProofs(model.prover, model.model_plans, session.status)
    # Outside a run, each request loads the workers by itself.
    uncut = proofs.require(call, chunks, router.cuts(call, chunks), reload=lambda: None)
    return router.call(replace(call, uncut_axes=uncut), chunks)


def call_method_outside_run(model: "RemoteDenoiser", layer: nn.Module, call: MethodCall) -> object:
    """Serve a node that calls one of the model's layers, as NAG does to embed its prompt."""
    session = model.host.session
    if model.is_loaded:
        job = model.clone.job
    else:
        model.replacements.use_object_patches({})
        local = [device for device in session.devices[:1] if not machine_of(device)]
        devices = tuple(local) or (str(comfy.model_management.get_torch_device()),)
        job = Job(model.model_id, model.source, "none", {}, Plan(), devices)
    job = model.replacements.added_to(job)
    # Placing the model is worth it only if the run will find it so, and only a plan tells how.
    has_plan = model.is_loaded and not (model.clone.auto or model.inference.is_needed(job.plan))
    if has_plan and not may_be_partial(model, job, layer, call["path"].rpartition(".")[0]):
        return session.call_method(job, call)
    return session.call_method_unplaced(job, job.devices, call)


def may_be_partial(model: RunModel, job: Job, layer: nn.Module, path: str) -> bool:
    """Whether the layer at `path` may be a shard, or lie within a block that is offloaded."""
    if "." in path:
        return True
    return job.plan.tp > 1 and (layer, "weight") in model.model_plan(job.plan).sharding(0).specs
