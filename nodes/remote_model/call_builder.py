"""Turns the denoiser's arguments into a `Call`: what travels, and how far it can be split."""

import itertools
import logging
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property, partial

import torch

from ...parallel_core import nested
from ...parallel_core.comfyui import input_objects
from ...parallel_core.engine.model_plan import ModelPlan
from ...parallel_core.hardware.devices import machine_of
from ...parallel_core.layers.attention import OVERRIDE
from ...parallel_core.layers.branch_state import StepInfo
from ...parallel_core.layers.model_patches import model_patches_in
from ...parallel_core.nested import CONTROLNETS, Inputs
from ...parallel_core.plan import token_degree
from ...parallel_core.runtime.job import Call, Job
from ...parallel_core.runtime.patch_serializer import PatchSerializer, Reference
from ...parallel_core.runtime.snapshots import Snapshots
from . import host_vae, node_names, refusals
from .comfy_types import Options
from .context_windows import MovingWindows
from .patch_pickling import serialize_patches, withholding_unfit
from .read_names import ReadNames, names_read_by
from .second_models import SecondModelReferences

_PLAIN_TYPES = (*nested.PLAIN_TYPES, torch.dtype)
# These options have done their work in the host by the time that a call is built.
_HOST_OPTIONS = {"wrappers", "callbacks", "easycache", "prefetch_dynamic_vbars"}
# These options are model patches, or are read by nothing but model patches.
_PATCH_LISTS = ("patches", "patches_replace")
_MODEL_PATCH_OPTIONS = {*_PATCH_LISTS, "context_window", "uuids"}
# These options would make a CUDA graph depend on the schedule, so they travel only if needed.
_SCHEDULE_OPTIONS = {"sigmas", "sample_sigmas", "cond_or_uncond"}
_run_ids = itertools.count()

log = logging.getLogger("distri")


class CallBuilder:
    """Builds the calls of one run under one plan, in the host.

    Its serializer remembers which tensors of the model patches have travelled in this run. The
    other tensors of a call are in RAM, so nothing that handles it later waits for the GPU.
    """

    def __init__(self, model_plan: ModelPlan) -> None:
        self._model_plan = model_plan
        self._run_id = next(_run_ids)
        self._serializer = PatchSerializer()
        self._second_models: SecondModelReferences | None = None
        self._snapshots = Snapshots()
        self._windows: MovingWindows | None = None
        self._has_seen_options = False

    def note_options(self, model_options: Options) -> None:
        """Learn of the run's context windows, whose schedule does not show in a call."""
        if not self._has_seen_options:
            self._windows = MovingWindows.of(model_options, self._model_plan.plan)
        self._has_seen_options = True

    def build(self, job: Job, inputs: Inputs) -> Call:
        """Raises a ValueError that names the node, if workers cannot honour all of `inputs`."""
        inputs = self._without_unread_objects(job, _with_records_as_data(inputs))
        sited = model_patches_in(inputs)
        model_patches = [patch for *_, patch in sited]
        at_unknown_sites = [patch for site, _, patch in sited if site not in self._model_plan.sites]
        data, code = self._separate_options(job, inputs)
        serialized = None
        if code:
            if any(map(machine_of, job.devices)):
                overrides = code.get("override", {}).values()
                refusals.refuse_across_machines([*model_patches, *overrides])
            serialized = serialize_patches(self._serializer, code, partial(self._refer, job))
        if at_unknown_sites and job.plan.tp > 1:
            nodes = node_names.nodes_of(at_unknown_sites)
            refusals.refuse(
                f"the model patch of {nodes}: it would see only some heads under tensor parallel"
            )
        for name, value in [*data.items(), *inputs.items()]:
            if name not in ("uuids", "transformer_options") and (objects := objects_in(value)):
                nodes = node_names.nodes_of(objects, name)
                refusals.refuse(
                    f"the model option {name} of {nodes}, an object that the model reads"
                )

        travelling, step_info = self._in_ram(inputs, data)
        if self._windows:
            step_info = step_info._replace(frames=self._windows.frames_in(inputs))
        call = Call(job, travelling, step_info, serialized, model_patches, is_snapshot=True)
        if token_degree(job.plan) == 1:
            return call
        if at_unknown_sites:
            return unsplit(call, f"{node_names.nodes_of(at_unknown_sites)} needs all tokens")
        return self._with_token_split(call)

    def _in_ram(self, inputs: Inputs, data: Options) -> tuple[Inputs, StepInfo]:
        """Read the arguments, with `data` as their options, and the schedule from the GPU."""
        options = inputs.get("transformer_options") or {}
        schedule = {name: options[name] for name in ("sigmas", "sample_sigmas") if name in options}
        residuals = {"control": inputs["control"]} if "control" in inputs else {}
        kept, passing = self._snapshots.take(
            _branch_of(options),
            inputs | dict.fromkeys(residuals) | {"transformer_options": data},
            {"schedule": schedule, "residuals": residuals},
        )
        step_info = step_info_of(options | passing["schedule"], self._run_id)
        return kept | passing["residuals"], step_info

    def _separate_options(self, job: Job, inputs: Inputs) -> tuple[Options, dict[str, Options]]:
        """Sort `transformer_options` into plain data, and code that must be pickled.

        The code is keyed by its kind, which is "override" or "patches".
        """
        options = inputs.get("transformer_options") or {}
        data = {name: value for name, value in options.items() if name not in _HOST_OPTIONS}
        code: dict[str, Options] = {}
        if override := data.pop(OVERRIDE, None):
            refusals.check_override(override, job.plan)
            code["override"] = {OVERRIDE: override}
        if model_patches_in(inputs):
            code["patches"] = {name: data.pop(name) for name in _PATCH_LISTS if name in data}
        else:
            unread = _MODEL_PATCH_OPTIONS - _names_in_replacements(job)
            data = {name: value for name, value in data.items() if name not in unread}
        if not (code or job.replacements):
            return {name: value for name, value in data.items() if self._model_reads(name)}, code
        # Other nodes' code may read any option, so all objects go with it, as far as they can.
        names = [name for name in data if name != "uuids" and objects_in(data[name])]
        if objects := {name: data.pop(name) for name in names}:
            objects = withholding_unfit(objects, partial(self._refer, job))
            code["patches"] = code.get("patches", {}) | objects
        return data, code

    def _refer(self, job: Job, part: object) -> Reference | None:
        """A VAE stays in the host, and a second model is in the workers already."""
        self._second_models = self._second_models or SecondModelReferences(job.controlnets)
        return host_vae.reference_to(part) or self._second_models(part)

    def _model_reads(self, option: str) -> bool:
        if option in _SCHEDULE_OPTIONS:
            return self._model_plan.reads_schedule
        return option in self._read_names.options

    def _without_unread_objects(self, job: Job, inputs: Inputs) -> Inputs:
        """Drop the objects that would only end in the model's `**kwargs`."""

        def is_unread(name: str, value: object) -> bool:
            is_keyword = name not in ("transformer_options", CONTROLNETS) and not name.isdigit()
            if not (is_keyword and objects_in(value)):
                return False
            return name not in self._read_names.arguments | _names_in_replacements(job)

        return {name: value for name, value in inputs.items() if not is_unread(name, value)}

    @cached_property
    def _read_names(self) -> ReadNames:
        return names_read_by(self._model_plan.model)

    def _with_token_split(self, call: Call) -> Call:
        """Add what it takes to send each rank only its own part of a ControlNet's residuals."""
        # The run's latent was checked at its start, but this call may hold only an area of it.
        shape = nested.tensors(call.inputs)[0].shape
        try:
            self._model_plan.check_latent(shape)
        except ValueError:
            return unsplit(call, "an area or a window is too small for this degree")
        if not self._model_plan.has_written_policy:
            return call  # An inferred policy gathers the tokens wherever a residual is added.
        if not self._model_plan.banding:
            return replace(call, last_block=self._model_plan.last_block_index)
        bands = partial(self._model_plan.bands, shape)
        if not all(map(bands(0).has_level, nested.tensors(call.inputs.get("control")))):
            return unsplit(call, "a ControlNet's output has another size than the latent")
        return replace(call, bands=bands)


def unsplit(call: Call, reason: str) -> Call:
    """Return the call without its split of tokens or bands, and say why."""
    log.warning("Distri: %s, so in those calls every card computes the whole image", reason)
    return replace(call, unsplit=True)


def step_info_of(options: Options, run_id: int) -> StepInfo:
    """Read a call's step and branch from its `transformer_options`."""
    if not {"sigmas", "sample_sigmas"} <= options.keys():
        # Without a schedule the call counts as a run of its own, so it never uses stale state.
        return StepInfo(next(_run_ids), 0, 0.0, None)
    sigma, schedule = float(options["sigmas"].max()), options["sample_sigmas"].tolist()
    # Samplers also call between two steps, so take the last step that starts at or above sigma.
    step = max(sum(start >= sigma * (1 - 1e-5) for start in schedule) - 1, 0)
    gap = schedule[step] - schedule[min(step + 1, len(schedule) - 1)]
    between = max(schedule[step] - sigma, 0) / gap if gap > 0 else 0.0
    branch, prompts = _branch_of(options), _prompts_of(options)
    return StepInfo(run_id, step, sigma, branch, between, len(schedule) - 1, prompts=prompts)


def _names_in_replacements(job: Job) -> frozenset[str]:
    return job.replacements.names if job.replacements else frozenset()


def _branch_of(options: Options) -> Hashable:
    # A context window may move between steps, so its frames are a part of the branch.
    frames = getattr(options.get("context_window"), "index_list", ())
    return (*_prompts_of(options), tuple(map(int, frames)))


def _prompts_of(options: Options) -> tuple[tuple[str, int], ...]:
    chunks = zip(options.get("uuids", ()), options.get("cond_or_uncond", ()), strict=False)
    return tuple((str(uuid), index) for uuid, index in chunks)


def chunks_in(inputs: Inputs) -> int:
    """How many conditionings ComfyUI has batched into these arguments, as chunks of equal size."""
    options = inputs.get("transformer_options") or {}
    return len(options.get("cond_or_uncond", [0]))


def _with_records_as_data(inputs: Inputs) -> Inputs:
    """Turn each record into a dict, but for the options, whose objects go with model patches."""
    return {
        name: value if name == "transformer_options" else input_objects.as_data(value)
        for name, value in inputs.items()
    }


def objects_in(value: object) -> list[object]:
    """The leaves of `value` that are not plain data."""
    return [leaf for leaf in nested.leaves(value) if not isinstance(leaf, _PLAIN_TYPES)]
