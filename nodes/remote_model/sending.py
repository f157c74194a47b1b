"""Hands calls to the session, and acts on the workers' rejection of a model patch."""

from dataclasses import replace

from ...parallel_core.layers.model_patches import PatchRejected
from ...parallel_core.runtime.host.session import Session
from ...parallel_core.runtime.job import Call
from . import refusals
from .run_warnings import RunWarnings


def send_calls(
    session: Session, warnings: RunWarnings, calls: dict[int, Call]
) -> dict[int, object]:
    """Run one call on each replica named in `calls`, and return the outputs by replica.

    A call whose model patch resizes a feature map is sent again, unsplit. A patch that mixes the
    samples of a cut batch raises `PatchRejected`, for `CfgParallel`, which has the whole batch.
    Any other rejection is an error that names the node.
    """
    if len({call.job.lora_patches_id for call in calls.values()}) > 1:
        # Hook LoRAs give these calls different weights, and the workers hold one set at a time.
        return {
            replica: send_calls(session, warnings, {replica: call})[replica]
            for replica, call in calls.items()
        }
    outputs: dict[int, object] = dict(session.call(calls))
    reasons = {
        replica: str(output)
        for replica, output in outputs.items()
        if isinstance(output, PatchRejected)
    }
    if PatchRejected.MIXES_SAMPLES in reasons.values():
        raise PatchRejected(PatchRejected.MIXES_SAMPLES)
    unsplit_calls = {}
    for replica, reason in reasons.items():
        call = calls[replica]
        if reason != PatchRejected.CHANGES_SIZE:
            refusals.refuse_model_patches(call.model_patches, reason)
        warnings.warn_unsplit(f"{refusals.nodes_of(call.model_patches)} {reason}")
        unsplit_calls[replica] = replace(call, unsplit=True)
    if unsplit_calls:
        outputs |= send_calls(session, warnings, unsplit_calls)
    return outputs
