"""The host's side of a proof: it asks the workers for the passes, and keeps the verdict."""

import hashlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from ... import nested, torch_flags
from ...batch_part import join_parts
from ...comfyui.formats import format_of
from ...engine.model_plan import ModelPlan
from ...hardware.devices import is_cpu
from ...layout import Axis
from ...nested import Inputs
from ...plan import DEGREES, Plan, describe, micro_batches_of, replica_plan
from ...proof.fewer_blocks import replaced_forward
from ...proof.passes import OUT_OF_MEMORY, Measured, Reference
from ...proof.proof_inputs import proof_inputs
from ...proof.verdict import Verdict, judge, least_limit
from ..input_cache import InputEncoder
from ..job import Call, Job
from ..payloads import EncodedInputs
from ..protocol import Requests, request
from .batch_cut import CallPart, cut_call
from .pool import WorkerError
from .session import Session
from .verdicts import VerdictFile


@dataclass(frozen=True)
class Claim:
    """What one proof tests: that a part of a plan computes what the whole model does.

    `plan` cuts the batch along one axis, or is the split within one replica. These are judged
    separately, so that after a failure Auto knows which other plans would fail too.
    """

    plan: Plan

    @staticmethod
    def of(plan: Plan) -> list["Claim"]:
        """The claims of `plan`, less all that is approximate on purpose or is no split."""
        own = replica_plan(plan)
        degrees: dict[str, Any] = {name: getattr(own, name) for name in DEGREES}
        split = Plan(
            patch_mode="sync", shares=own.shares, micro_batches=micro_batches_of(own), **degrees
        )
        parts = (Plan(batch=plan.batch), Plan(cfg=plan.cfg), split)
        return [Claim(part) for part in parts if part.world_size > 1]

    @property
    def axis(self) -> Axis | None:
        """The axis of the rank layout along which this claim cuts the batch, if it does."""
        return "batch" if self.plan.batch > 1 else "cfg" if self.plan.cfg > 1 else None

    @property
    def cuts_batch(self) -> bool:
        return self.axis is not None

    def __str__(self) -> str:
        """Shares are left out, since the planner's vary. A proof's own cut is always uneven."""
        return describe(replace(self.plan, shares=()))


_Verdicts = dict[Claim, Verdict]


class Prover:
    """Proves the plans of one model. It lives in the host as long as the model, held weakly."""

    def __init__(
        self, network: nn.Module, session: Session, verdicts: VerdictFile, quantises_attention: bool
    ) -> None:
        self._network: Any = weakref.proxy(network)
        self._session, self._verdicts = session, verdicts
        self._family, self._quantises_attention = type(network).__name__, quantises_attention

    def known(self, job: Job, claim: Claim, kind: str, warn: bool = True) -> Verdict | None:
        """Return the verdict of an earlier proof for that `kind` of call, if there was one."""
        return self._verdicts.get(self._facts(job, claim, kind), warn)

    def keep(self, job: Job, claim: Claim, kind: str, verdict: Verdict) -> None:
        """Only a comparison's result goes to the file. Any other cause may not recur."""
        subject = f"{claim} on {self._family}"
        is_lasting = verdict.outcome in ("verified", "failed")
        self._verdicts.put(self._facts(job, claim, kind), subject, verdict, is_lasting)

    def prove(
        self,
        model_plan: ModelPlan,
        claims: Sequence[Claim],
        call: Call,
        chunks: int,
        reload: Callable[[], None],
    ) -> dict[Claim, Verdict]:
        """Test `claims` on inputs like those of `call`, whose batch holds `chunks` prompts.

        An exception in a worker ends them all. `reload` starts new ones, if they are needed.
        """
        verdicts: dict[Claim, Verdict] = {}
        # Replaced code may act on one block alone, however alike they look. And it may read the
        # objects among the options, which travel with the model patches.
        is_replaced = call.job.replacements is not None
        objects = call.serialized_patches if is_replaced else None

        def attempt(claims: Sequence[Claim], inputs: Inputs, all_blocks: bool) -> _Verdicts:
            own = replace(call, inputs=inputs, serialized_patches=objects, model_patches=())
            if not self._session.devices:
                reload()
            return self._attempt(claims, own, chunks, model_plan.has_inferred_policy, all_blocks)

        candidates = proof_inputs(model_plan, _without_code(call), chunks)
        for inputs in candidates:
            verdicts = attempt(claims, inputs, all_blocks=is_replaced)
            if Verdict("unverified", OUT_OF_MEMORY) in verdicts.values():
                break  # The other inputs are larger.
            # Our own small input may be what makes a split raise. With an inferred policy that is
            # the less likely cause, and not worth new workers for each further attempt.
            outcomes = {verdict.outcome for verdict in verdicts.values()}
            may_be_the_input = "raised" in outcomes and not model_plan.has_inferred_policy
            if not ("unverified" in outcomes or may_be_the_input):
                break
        # Such code may also begin to act at some size. The last input has the real one.
        passed = [claim for claim in claims if verdicts[claim].outcome == "verified"]
        if is_replaced and passed and (larger := list(candidates)):
            verdicts |= _at_both_sizes(verdicts, attempt(passed, larger[-1], all_blocks=False))
        if not self._session.devices and all(v.outcome != "raised" for v in verdicts.values()):
            reload()
        return verdicts

    def _attempt(
        self, claims: Sequence[Claim], call: Call, chunks: int, is_inferred: bool, all_blocks: bool
    ) -> dict[Claim, Verdict]:
        dtype = nested.tensors(call.inputs)[0].dtype
        least = least_limit(self._network, dtype, self._quantises_attention)
        verdicts: dict[Claim, Verdict] = {}
        try:
            reference: Reference | str | None = None
            for claim in claims:
                parts = cut_call(call, chunks, [claim.axis]) if claim.axis else []
                # The parts of a cut run along with the reference. Other claims share the last one.
                if parts or reference is None:
                    reference = self._run_whole(call, parts, all_blocks)
                if isinstance(reference, str):
                    return dict.fromkeys(claims, Verdict("unverified", reference)) | verdicts
                rounding = partial(self._run_rounding, call, reference)
                if not parts:
                    measured = self._run_split(claim, call, reference, is_inferred)
                elif isinstance(in_parts := reference["in_parts"], str):
                    verdicts[claim] = Verdict("raised", in_parts)
                    continue
                else:
                    assert in_parts
                    measured = [_in_batch_order(in_parts, parts)]
                verdicts[claim] = judge(reference, measured, least, rounding)
        except torch.cuda.OutOfMemoryError:
            verdict = Verdict("unverified", OUT_OF_MEMORY)
        except _WorkerRaised as error:
            verdict = Verdict("raised", f"it raised {error}".rstrip("."))
        except WorkerError as error:
            if error.summary is None:
                raise
            # On a GPU, an input that the whole model rejects can leave CUDA unusable in its worker.
            verdict = Verdict("unverified", f"the model raised {error.summary}".rstrip("."))
        else:
            return verdicts
        return dict.fromkeys(claims, verdict) | verdicts

    def _run_whole(
        self, call: Call, parts: Sequence[CallPart], all_blocks: bool
    ) -> Reference | str:
        message = request(
            Requests.prove_whole,
            model=call.job.model_id,
            inputs=_encoded(call),
            parts=[_encoded(part.call) for part in parts],
            all_blocks=all_blocks,
        )
        return self._session.ask_for_proof(call.job, {0: message})[0]

    def _run_rounding(self, call: Call, reference: Reference) -> Measured | str:
        message = request(
            Requests.prove_rounding,
            model=call.job.model_id,
            inputs=_encoded(call),
            activations=reference["activations"],
            shortcuts=reference["shortcuts"],
        )
        return self._session.ask_for_proof(call.job, {0: message})[0]

    def _run_split(
        self, claim: Claim, call: Call, reference: Reference, is_inferred: bool
    ) -> list[Measured]:
        message = request(
            Requests.prove_split,
            model=call.job.model_id,
            plan=asdict(claim.plan),
            inputs=_encoded(call),
            unsplit=call.unsplit,
            activations=reference["activations"],
            shortcuts=reference["shortcuts"],
        )
        requests = dict.fromkeys(range(claim.plan.world_size), message)  # The first replica.
        try:
            return list(self._session.ask_for_proof(call.job, requests).values())
        except WorkerError as error:
            if error.summary is not None:
                raise _WorkerRaised(error.summary) from error
            # Under a wrongly inferred policy the ranks' collectives differ, so they die or hang.
            if is_inferred and not self._session.was_stopped:
                raise _WorkerRaised("an error in which a worker died or hung") from error
            raise

    def _facts(self, job: Job, claim: Claim, kind: str) -> list[object]:
        # Another file of the same structure runs the same code, and so shares the verdict.
        source = replace(job.source, path="", stamp=None)
        flags = torch_flags.current()
        code = job.replacements and job.replacements.digest
        return [self.structure, source, code, is_cpu(job.devices[0]), str(claim), kind, flags]

    @cached_property
    def structure(self) -> str:
        """A digest of the model's classes, settings and weights' formats, but not of any value."""
        digest = hashlib.sha256()
        for path, layer in self._network.named_modules():
            settings = [
                item for item in vars(layer).items() if type(item[1]) in (bool, int, float, str)
            ]
            weights = [
                (name, weight.shape, weight.dtype, format_of(weight).name(weight))
                for name, weight in layer.named_parameters(recurse=False)
            ]
            forward = path and replaced_forward(layer)  # The root's is the host's own stand-in.
            digest.update(repr((path, type(layer), settings, weights, forward)).encode())
        return digest.hexdigest()


class _WorkerRaised(Exception):
    """The split has raised on an input that the whole model takes."""


def _at_both_sizes(small: _Verdicts, real: _Verdicts) -> _Verdicts:
    """A card may hold its part of the real size and not all of it. The small input must do then."""
    return {
        claim: replace(
            small[claim], text=f"{small[claim].text}, and at its real size {OUT_OF_MEMORY}"
        )
        if OUT_OF_MEMORY in verdict.text
        else verdict
        for claim, verdict in real.items()
    }


def _in_batch_order(measured: Measured, parts: Sequence[CallPart]) -> Measured:
    """A part's samples are not all neighbours in the batch, if it has several prompts."""
    samples = [part.samples for part in parts]

    def reordered(output: torch.Tensor) -> torch.Tensor:
        if len(output) != samples[0].batch_size:
            return output
        pieces = output.split([own.size for own in samples])
        return join_parts(dict(zip(samples, pieces, strict=True)))

    return measured | {"output": list(map(reordered, measured["output"]))}


def _without_code(call: Call) -> Inputs:
    """Leave out the model patches, which may keep state, and are checked in each call anyway."""
    options = call.inputs["transformer_options"]
    kept = {name: value for name, value in options.items() if not name.startswith("patches")}
    return call.inputs | {"transformer_options": kept}


def _encoded(call: Call) -> EncodedInputs:
    """Encode all of a call's inputs, and leave the run's own cache of them alone."""
    ((_, encoded),) = InputEncoder().encode(0, replace(call, unsplit=True))
    return encoded
