"""Proves that a script's model keeps its samples separate, before batch parallel cuts a call."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

from torch import nn

from .. import nested
from ..comm.group import Group
from ..engine.engine import Denoiser, Engine
from ..env import ignores_failed_proofs
from ..nested import Inputs
from ..plan import Plan, split_pictures
from ..policies.diffusers_parts import diffusers_hooks
from ..proof.passes import OUT_OF_MEMORY, run_rounding, run_whole
from ..proof.proof_inputs import kept_pictures, kind_of_call, kind_of_cut, proof_inputs
from ..proof.verdict import Verdict, judge, least_limit

log = logging.getLogger("distri")


@dataclass
class _OnAllTokens:
    """The model as a proof takes it. Only tensor parallel stays split, as its weights are cut."""

    denoiser: Denoiser
    engine: Engine

    @property
    def network(self) -> nn.Module:
        return self.denoiser.network

    def forward(self, inputs: Inputs) -> object:
        forward = partial(self.denoiser.forward, inputs)
        return self.engine.run_unsplit(forward) if self.engine.plan.tp > 1 else forward()

    def for_proof(self, whole: bool) -> AbstractContextManager[None]:
        return nullcontext() if self.engine.plan.tp > 1 else self.engine.suspended()


class BatchProof:
    """Remembers which kinds of call may be cut. Each rank has one, as long as the model's plan.

    All ranks have rank 0's inputs, so each makes the same proof, and they vote on its result.
    """

    def __init__(self, denoiser: Denoiser, plan: Plan, world: Group) -> None:
        self._denoiser, self._plan, self._world = denoiser, plan, world
        self._settled: set[str] = set()

    def require(self, engine: Engine, inputs: Inputs) -> None:
        """Raise a ValueError on every rank if a cut would change the result of such a call."""
        if self._plan.batch == 1 or len(nested.tensors(inputs)[0]) == 1:
            return
        kind = f"{kind_of_call(inputs)} {kind_of_cut(inputs, 1, self._plan)}"
        if kind in self._settled:
            return
        verdict = self._prove(engine, inputs)
        subject = f"Batch parallel {self._plan.batch} on {engine.model_plan.family}"
        if not self._world.all_true(not verdict.is_failure or ignores_failed_proofs()):
            cause = verdict.text if verdict.is_failure else "it differs on another rank"
            raise ValueError(
                f"{subject} has failed its proof: {cause}. Its samples depend on each other, as a "
                "video's frames do. Use a plan without batch, or set DISTRI_IGNORE_PROOF=1 to "
                "judge the picture yourself."
            )
        if self._world.rank == 0 and verdict.outcome == "verified":
            log.info("Distri: %s is verified: %s.", subject, verdict.text)
        elif self._world.rank == 0:
            log.warning("Distri: %s runs although it is not verified: %s.", subject, verdict.text)
        self._settled.add(kind)

    def _prove(self, engine: Engine, inputs: Inputs) -> Verdict:
        model = _OnAllTokens(self._denoiser, engine)
        if any("casting" not in name for name in diffusers_hooks(model.network.modules())):
            # diffusers' caches and group offloading learn from each forward, and so from a proof's.
            return Verdict("unverified", "a proof would disturb diffusers' hooks on its layers")
        least = least_limit(model.network, nested.tensors(inputs)[0].dtype)
        verdict = Verdict("unverified", "the model takes none of a proof's inputs")
        for small in self._inputs(engine, inputs):
            batch = len(nested.tensors(small)[0])
            cut = filter(None, split_pictures(self._plan, batch))
            reference = run_whole(model, small, [nested.take_samples(small, batch, r) for r in cut])
            if isinstance(reference, str):
                verdict = Verdict("unverified", reference)
                if reference == OUT_OF_MEMORY:
                    break  # The other inputs are larger.
            elif isinstance(in_parts := reference["in_parts"], str):
                return Verdict("raised", in_parts)
            else:
                assert in_parts
                kept = reference["activations"], reference["shortcuts"]
                return judge(
                    reference, [in_parts], least, partial(run_rounding, model, small, *kept)
                )
        return verdict

    def _inputs(self, engine: Engine, inputs: Inputs) -> Iterator[Inputs]:
        """Few samples come first even at the real size, as the whole batch may not fit a rank."""
        batch, kept = len(nested.tensors(inputs)[0]), kept_pictures(self._plan)
        if batch > kept:
            fewer = nested.take_samples(inputs, batch, range(kept))
            yield from proof_inputs(engine.model_plan, fewer, chunks=1)
        yield from proof_inputs(engine.model_plan, inputs, chunks=1)
