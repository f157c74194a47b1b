"""Hands calls to the session, and acts on the workers' rejection of a model patch."""

import logging
from collections.abc import Hashable

from ...parallel_core.layers.model_patches import PatchRejected
from ...parallel_core.runtime.host.session import Session
from ...parallel_core.runtime.job import Call
from . import host_vae, node_names, refusals, replacement_refusals
from .call_builder import unsplit

# A patch of Z-Image's asks up to four times. One whose question keeps changing would never end.
_MAX_QUESTIONS = 32

log = logging.getLogger("distri")


def send_calls(session: Session, calls: dict[int, Call], questions: int = 0) -> dict[int, object]:
    """Run one call on each replica named in `calls`, and return the outputs by replica.

    A call whose model patch resizes a feature map is sent again, unsplit. Where a patch mixes the
    samples of a cut batch, the output is that `PatchRejected`, for `BatchRouter`, which has the
    whole batch. A call whose patch needs its VAE is sent again with the answer, and has had so many
    `questions` before. Any other rejection is an error that names the node.
    """
    by_weights: dict[Hashable, dict[int, Call]] = {}
    for replica, call in calls.items():
        by_weights.setdefault(call.job.lora_patches_id, {})[replica] = call
    if len(by_weights) > 1:
        # Hook LoRAs give these calls different weights, and the workers hold one set at a time.
        log.warning(
            "Distri: the prompts have different hook LoRAs, so the cards of CFG parallel take "
            "turns and gain nothing. Use sequence or patch parallel"
        )
        rounds = [send_calls(session, alike) for alike in by_weights.values()]
        return {replica: output for outputs in rounds for replica, output in outputs.items()}
    outputs: dict[int, object] = dict(session.call(calls))
    rejections = {
        replica: output
        for replica, output in outputs.items()
        if isinstance(output, PatchRejected) and str(output) != PatchRejected.MIXES_SAMPLES
    }
    again = {}
    for replica, rejection in rejections.items():
        call, reason = calls[replica], str(rejection)
        if rejection.question and call.serialized_patches and questions < _MAX_QUESTIONS:
            answers, key = call.serialized_patches.answers, rejection.question["key"]
            if key not in answers:  # Another replica may have asked the same.
                answers[key] = host_vae.answer(rejection.question)
            again[replica] = call
            continue
        if reason != PatchRejected.CHANGES_SIZE and call.job.replacements:
            replacement_refusals.refuse_rejected(call, reason)
        if reason.startswith(PatchRejected.READS_OPTION):
            option = reason.removeprefix(PatchRejected.READS_OPTION)
            refusals.refuse(
                f"the model option {option} of {node_names.nodes_mentioning(option)}, which a "
                "patch reads and which cannot be copied to the workers"
            )
        if reason != PatchRejected.CHANGES_SIZE:
            refusals.refuse_model_patches(call.model_patches, reason)
        again[replica] = unsplit(call, f"{node_names.nodes_of(call.model_patches)} {reason}")
    if again:
        outputs |= send_calls(session, again, questions + 1)
    return outputs
