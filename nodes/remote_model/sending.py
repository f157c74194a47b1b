"""Hands calls to the session, and acts on the workers' rejection of a model patch."""

from collections.abc import Hashable
from dataclasses import replace

from ...parallel_core.layers.model_patches import PatchRejected
from ...parallel_core.runtime.host.session import Session
from ...parallel_core.runtime.job import Call
from . import node_names, refusals
from .run_warnings import RunWarnings


def send_calls(
    session: Session, warnings: RunWarnings, calls: dict[int, Call]
) -> dict[int, object]:
    """Run one call on each replica named in `calls`, and return the outputs by replica.

    A call whose model patch resizes a feature map is sent again, unsplit. Where a patch mixes the
    samples of a cut batch, the output is that `PatchRejected`, for `BatchRouter`, which has the
    whole batch. Any other rejection is an error that names the node.
    """
    by_weights: dict[Hashable, dict[int, Call]] = {}
    for replica, call in calls.items():
        by_weights.setdefault(call.job.lora_patches_id, {})[replica] = call
    if len(by_weights) > 1:
        # Hook LoRAs give these calls different weights, and the workers hold one set at a time.
        rounds = [send_calls(session, warnings, alike) for alike in by_weights.values()]
        return {replica: output for outputs in rounds for replica, output in outputs.items()}
    outputs: dict[int, object] = dict(session.call(calls))
    reasons = {
        replica: str(output)
        for replica, output in outputs.items()
        if isinstance(output, PatchRejected) and str(output) != PatchRejected.MIXES_SAMPLES
    }
    unsplit_calls = {}
    for replica, reason in reasons.items():
        call = calls[replica]
        if reason.startswith(PatchRejected.READS_OPTION):
            option = reason.removeprefix(PatchRejected.READS_OPTION)
            refusals.refuse(
                f"the model option {option} of {node_names.nodes_mentioning(option)}, which a "
                "patch reads and which cannot be copied to the workers"
            )
        if reason != PatchRejected.CHANGES_SIZE:
            refusals.refuse_model_patches(call.model_patches, reason)
        warnings.warn_unsplit(f"{node_names.nodes_of(call.model_patches)} {reason}")
        unsplit_calls[replica] = replace(call, unsplit=True)
    if unsplit_calls:
        outputs |= send_calls(session, warnings, unsplit_calls)
    return outputs
