"""The calls of one run: what each takes along, and how far it can be split."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...parallel_core import nested
from ...parallel_core.engine.model_plan import ModelPlan
from ...parallel_core.hardware.devices import machine_of
from ...parallel_core.layers.attention import OVERRIDE
from ...parallel_core.layers.branch_state import StepInfo
from ...parallel_core.layers.model_patches import PatchRejected, model_patches_in
from ...parallel_core.nested import Inputs
from ...parallel_core.plan import token_shares
from ...parallel_core.runtime.host.session import Session
from ...parallel_core.runtime.job import Call, Job
from ...parallel_core.runtime.patch_serializer import PatchSerializer
from . import refusals
from .cfg_parallel import CfgParallel
from .patch_pickling import packed

_PLAIN = (torch.Tensor, torch.dtype, bool, int, float, str, type(None))
# Their work is done by the time that a call gets here.
_HOST_OPTIONS = {"wrappers", "callbacks", "easycache", "prefetch_dynamic_vbars"}
_PATCHES = {"patches", "patches_replace"}
_FOR_PATCHES = {"context_window", "uuids"}
_SCHEDULE = {"sigmas", "sample_sigmas", "cond_or_uncond"}
_serials = itertools.count()

log = logging.getLogger("distri")


class Calls:
    def __init__(self, model_plan: ModelPlan, session: Session) -> None:
        self._session = session
        self.halves = CfgParallel()
        self._model_plan, self._serial, self._serializer = (
            model_plan,
            next(_serials),
            PatchSerializer(),
        )
        self._mixing: set[tuple[str, ...]] = set()  # origins of patches that need both prompts
        self._said: set[str] = set()

    def place(self, options: dict[str, Any]) -> StepInfo:
        if not {"sigmas", "sample_sigmas"} <= options.keys():
            return StepInfo(next(_serials), 0, 0.0, None)  # a run of its own, so never stale
        sigma, schedule = float(options["sigmas"].max()), options["sample_sigmas"].tolist()
        # The last step that starts at or above this sigma; samplers also call in between.
        step = max(sum(start >= sigma * (1 - 1e-5) for start in schedule) - 1, 0)
        gap = schedule[step] - schedule[min(step + 1, len(schedule) - 1)]
        between = max(schedule[step] - sigma, 0) / gap if gap > 0 else 0.0
        chunks = zip(options.get("uuids", ()), options.get("cond_or_uncond", ()), strict=False)
        frames = getattr(options.get("context_window"), "index_list", ())  # windows may move
        branch = (*((str(uuid), index) for uuid, index in chunks), tuple(map(int, frames)))
        return StepInfo(self._serial, step, sigma, branch, between, len(schedule) - 1)

    def describe(self, job: Job, inputs: Inputs) -> Call:
        """Raises if something in `inputs` cannot be honoured."""
        model_plan, options = self._model_plan, inputs.get("transformer_options") or {}
        patches = model_patches_in(inputs)
        unknown = [patch for site, _, patch in patches if site not in model_plan.sites]
        plain, entries = self._sorted(job, inputs)
        if entries and any(map(machine_of, job.devices)):
            refusals.refuse_across_machines(
                [*(p for *_, p in patches), *entries.get("override", {}).values()]
            )
        functions = packed(self._serializer, entries) if entries else None
        if unknown and job.plan.tp > 1:
            refusals.refuse_patches(unknown, "would see only some heads under tensor parallel")
        travelling = inputs | {"transformer_options": plain}
        call = Call(job, travelling, self.place(options), functions, [p for *_, p in patches])
        for name, value in [*plain.items(), *inputs.items()]:
            if name not in ("uuids", "transformer_options") and (strange := _strange(value)):
                refusals.refuse(f"the model option {name} ({refusals.nodes_of(strange)})")
        if token_shares(job.plan) == 1:
            return call
        if unknown:
            return self._unsplit(call, f"{refusals.nodes_of(unknown)} needs all tokens")
        return self._banded(call)

    def run(self, call: Call, chunks: int) -> Any:
        """The result of a call that holds `chunks` prompts."""
        if call.job.plan.cfg == 1:
            return self._send({0: call})[0]
        if chunks > 1 and call.patches:
            return self._run_patched_batch(call, chunks)
        return self.halves.call(self._send, call, chunks)

    def _run_patched_batch(self, call: Call, chunks: int) -> Any:
        origins = refusals.origins(call.patches)
        if self._model_plan.policy and origins not in self._mixing:
            try:
                return self.halves.call(self._send, call, chunks)
            except PatchRejected:
                self._mixing.add(origins)
        names = refusals.nodes_of(call.patches)
        self._say(f"{names} may mix the prompts of a batch, so CFG parallel leaves them together")
        return self.halves.call(self._send, call, 1)

    def _sorted(self, job: Job, inputs: Inputs) -> tuple[Inputs, dict[str, Inputs]]:
        """The options that are plain data, and by kind those that hold code."""
        options = inputs.get("transformer_options") or {}
        plain = {name: value for name, value in options.items() if name not in _HOST_OPTIONS}
        entries: dict[str, Inputs] = {}
        if override := plain.pop(OVERRIDE, None):
            refusals.check_override(override, job.plan)
            entries["override"] = {OVERRIDE: override}
        if model_patches_in(inputs):  # other objects in the options are there for them to read
            names = [name for name in plain if name != "uuids" and _strange(plain[name])]
            entries["patches"] = {name: plain.pop(name) for name in names}
            return plain, entries
        unused = _PATCHES | _FOR_PATCHES
        if not entries and not self._model_plan.reads_schedule:
            unused |= _SCHEDULE
        return {name: value for name, value in plain.items() if name not in unused}, entries

    def _banded(self, call: Call) -> Call:
        """The run's own latent was checked before it began. This one may be an area of it."""
        shape = nested.tensors(call.inputs)[0].shape
        try:
            self._model_plan.check_latent(shape)
        except ValueError:
            return self._unsplit(call, "an area or a window is too small for this degree")
        if not self._model_plan.banding:
            return replace(call, last_block=self._model_plan.last_block_index)
        bands = partial(self._model_plan.bands, shape)
        if not all(map(bands(0).has_level, nested.tensors(call.inputs.get("control")))):
            return self._unsplit(call, "a ControlNet's output has another size than the latent")
        return replace(call, bands=bands)

    def _send(self, parts: dict[int, Call]) -> dict[int, Any]:
        if len({call.job.patches_id for call in parts.values()}) > 1:  # by hook LoRAs
            return {team: self._send({team: call})[team] for team, call in parts.items()}
        answers = self._session.call(parts)
        objections = {team: str(a) for team, a in answers.items() if isinstance(a, PatchRejected)}
        if PatchRejected.MIXES_SAMPLES in objections.values():
            raise PatchRejected(PatchRejected.MIXES_SAMPLES)
        again = {}
        for team, reason in objections.items():
            call = parts[team]
            if reason != PatchRejected.CHANGES_SIZE:
                refusals.refuse_patches(call.patches, reason)
            again[team] = self._unsplit(call, f"{refusals.nodes_of(call.patches)} {reason}")
        return answers | self._send(again) if again else answers

    def _unsplit(self, call: Call, reason: str) -> Call:
        self._say(f"{reason}, so in those calls every worker computes the whole image")
        return replace(call, unsplit=True)

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.warning("Distri: %s", text)


def _strange(value: Any) -> Sequence[Any]:
    return [leaf for leaf in nested.leaves(value) if not isinstance(leaf, _PLAIN)]
