"""One sampler invocation of one model, and all that the host remembers during it.

                  +--> PLANNING ---+
    NEW --begin---+--> REVIEWING --+--plan--> RUNNING --close--> CLOSED
                  +---------------------------^

Each call of the denoiser then takes this path, and its output comes back along it:

    Run.call -> CallBuilder.build -> BatchRouter.call -> send_calls -> Session.call

Before a call is sent, `RunProofs` must have a verdict for its kind. If a call cannot run under the
plan, and `Replanning` has another choice, the run goes back to PLANNING and builds the call again.
"""

import logging
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Protocol

from comfy.hooks import HookGroup
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...parallel_core import nested
from ...parallel_core.caching.decision import warn_if_short
from ...parallel_core.engine.model_plan import ModelPlan
from ...parallel_core.nested import Inputs
from ...parallel_core.overrides import Overrides
from ...parallel_core.plan import Plan, describe, splits_image, token_degree
from ...parallel_core.planning.advice import Advice
from ...parallel_core.planning.machine import Machine
from ...parallel_core.planning.model_plans import ModelPlans
from ...parallel_core.runtime.host.batch_cut import pictures_in
from ...parallel_core.runtime.host.prover import Prover
from ...parallel_core.runtime.job import Call, ControlNetSpec, Job
from ...parallel_core.runtime.payloads import MethodCall
from ...parallel_core.runtime.replacements import Replacements
from . import controlnet, hook_loras, replacement_refusals
from .auto_plan import Auto, AutoPlanner
from .batch_router import BatchRouter, EvaluatePrompts, PlanChanged
from .budget import Budget
from .call_builder import CallBuilder, chunks_in, unsplit
from .capture_inputs import Step
from .comfy_adapter import HostModels
from .comfy_types import CondsByPrompt, Options, StepConds
from .host import HostServices
from .idle_half import IdleHalf
from .logged_warnings import warn_of
from .other_splits import advice_for_few_pictures
from .policy_inference import PolicyInference, check_gain
from .replacement_finder import ReplacementFinder
from .replanning import Replanning
from .reservation import LastStateBytes, Reservation
from .run_comparisons import RunComparisons
from .run_proofs import ProofFailed, RunProofs
from .sending import send_calls
from .work_facts import WorkDescriber

log = logging.getLogger("distri")


class Phase(Enum):
    NEW = auto()  # Nothing has been asked of the workers.
    PLANNING = auto()  # The plan, its shares or the policy depend on the first step. Loading waits.
    REVIEWING = auto()  # The user's plan is loaded. The planner will judge it at the first step.
    RUNNING = auto()  # The plan is final, and the workers hold the model.
    CLOSED = auto()  # All that the run changed in the host has been undone.


@dataclass(frozen=True)
class LoadedClone:
    """What the patcher that ComfyUI loaded last asks of the workers."""

    job: Job
    auto: Auto | None = None  # If set, the planner replaces the job's plan and devices.
    node_ids: Sequence[str | None] = ()  # These are the Set nodes on which the page shows the plan.
    chooses_micro_batches: bool = False  # If set, the planner replaces the plan's number.
    warnings: Sequence[str] = ()  # These hold under any plan.


class RunModel(Protocol):
    """What a run uses of its `RemoteDenoiser`, all of which outlasts the run."""

    planner: AutoPlanner
    model_plans: ModelPlans
    prover: Prover
    inference: PolicyInference
    last_state_bytes: LastStateBytes
    replacements: ReplacementFinder
    work: WorkDescriber

    def model_plan(self, plan: Plan) -> ModelPlan: ...

    def budget(self, job: Job, latent_shape: Sequence[int], conds: CondsByPrompt) -> Budget: ...

    def check_unaltered(self) -> None: ...


class Run:
    """The one owner of a run's state in the host.

    It is made when ComfyUI prepares sampling, and closed when ComfyUI cleans up. Nothing in it is
    ever reset, because the next run gets a new one.

    `job` is what the next call takes to the workers. It changes in `plan`, `use_hooks` and
    `use_clone`, and with an inferred policy. `overrides` holds the run's changes to the host's
    models, which `close` undoes.
    """

    def __init__(
        self,
        host: HostServices,
        model: RunModel,
        clone: LoadedClone,
        latent_shape: Sequence[int],
        conds: CondsByPrompt,
        controlnets: tuple[ControlNetSpec, ...] = (),
    ) -> None:
        """`controlnets` are those that the workers run."""
        self.phase = Phase.NEW
        self.conds = conds
        self.overrides = Overrides()
        self.comparisons = RunComparisons(host, model.work)
        self._host, self._session, self._model, self._clone = host, host.session, model, clone
        self.latent_shape = tuple(latent_shape)

        self._hooks_id: Hashable = ()  # This names the hook LoRAs of the next call.
        self._loras_by_hooks: dict[Hashable, hook_loras.HookedLoras | None] = {}
        self._replacements: Replacements | None = None  # These are in force for the next call.
        self._replacements_between_calls: Replacements | None = None
        self._set_job(replace(clone.job, controlnets=controlnets))

        self._machine: Machine | None = None  # `begin` measures it for `plan`.
        self._first_step: Step | None = None  # It is kept, as the run may have to choose again.
        self._needs_inference = model.inference.is_needed(clone.job.plan, clone.auto is not None)
        self.is_plan_chosen = False  # True once the planner has replaced the clone's plan.
        self._set_up_for_plan()
        self._router = BatchRouter(self._send, self._model_plan.has_written_policy)
        self._reservation = Reservation(self._session, self.latent_shape, model.last_state_bytes)
        self._proofs = self._new_proofs()

        self._has_checked_model = False

    @property
    def awaits_first_step(self) -> bool:
        """Whether `plan` must come before the next call."""
        return self.phase in (Phase.PLANNING, Phase.REVIEWING)

    def begin(self, host_patchers: Sequence[ModelPatcher] = ()) -> None:
        """Leave NEW, and load the workers unless the plan depends on the first step.

        `host_patchers` are the models that ComfyUI itself runs during this run.
        """
        assert self.phase is Phase.NEW
        warn_of(self._clone.warnings)
        host_models = HostModels(host_patchers, self._budget.host_controlnet_bytes)
        self._host.comfy.keep_memory_for(host_models)
        self._machine = machine = self._model.planner.machine_for(self.job, self._clone.auto)
        needs_shares = machine is not None and not machine.is_even and not self.job.plan.shares
        if self._clone.auto or needs_shares or self._needs_inference:
            self.phase = Phase.PLANNING
        else:
            if machine and self._clone.chooses_micro_batches:
                planner = self._model.planner
                self._take(planner.with_last_micro_batches(self.job.plan, self.latent_shape))
            self._load_workers()
            self.phase = Phase.REVIEWING if machine else Phase.RUNNING

    def plan(self, first_step: Step) -> None:
        """Enter RUNNING, once the planner has seen the work of a step.

        From PLANNING the planner's choice becomes the job, and the workers are loaded. From
        REVIEWING only the number of micro-batches may change, which moves no weight.
        """
        assert self.awaits_first_step
        self._find_replacements()
        if self._replacements:
            first_step = replace(first_step, has_replacements=True)
        self._first_step = first_step
        if self._needs_inference:
            self._model.inference.begin_run(first_step)
            self._follow_policy()
        advice = self._advice(first_step)
        if advice and not self._clone.auto:
            check_gain(self._model_plan, advice)
        if self.phase is Phase.PLANNING:
            if advice:
                self._take(advice.option.plan, advice.option.machine.names)
            self._load_workers()
            if self._machine and self._model.planner.is_outdated(self._machine):
                return self._plan_again()  # The transport has failed as the workers joined.
        elif self._clone.chooses_micro_batches:
            count = advice.option.plan.micro_batches if advice else 1
            if self._take(replace(self.job.plan, micro_batches=count)):
                self._load_workers()
        self._show_plan(advice)
        if advice and advice.warning:
            warn_of([advice.warning])
        self.phase = Phase.RUNNING

    def plan_anew(self, clone: LoadedClone) -> None:
        """After a failure in any phase, go back to PLANNING with what is left of Auto's choices."""
        self._clone, self.is_plan_chosen, self.phase = clone, False, Phase.PLANNING
        warn_of(clone.warnings)
        self._router.unpair()
        self._set_job(replace(clone.job, controlnets=self.job.controlnets))
        self._machine = self._model.planner.machine_for(self.job, clone.auto)
        if self._first_step:
            self._plan_again()

    def close(self) -> None:
        """Undo what the run has changed in the host. It may come in any phase."""
        self.phase = Phase.CLOSED
        self.overrides.undo()
        self._host.comfy.keep_memory_for(HostModels())

    def use_hooks(self, patcher: ModelPatcher, hooks: HookGroup | None) -> None:
        """Give the following calls the hook LoRAs that ComfyUI has just switched to."""
        self._hooks_id = hook_loras.identity(hooks)
        if self._hooks_id and self._hooks_id not in self._loras_by_hooks:
            own_loras = self._clone.job.lora_patches
            self._loras_by_hooks[self._hooks_id] = hook_loras.combine(own_loras, patcher, hooks)
            self._warn_of_hook_loras()
        self._set_job(self._job_without_hooks)

    def use_clone(self, clone: LoadedClone) -> None:
        """Follow a clone that a node has loaded in mid-run, as a stock model's weights would."""
        job = replace(clone.job, controlnets=self.job.controlnets)
        if self.is_plan_chosen:
            job = replace(job, plan=self.job.plan, devices=self.job.devices)
        self._clone = clone
        warn_of(clone.warnings)
        self._set_job(job)

    def evaluate(
        self,
        evaluate_prompts: EvaluatePrompts,
        conds: StepConds,
        x: Tensor,
        sigma: Tensor,
        model_options: Options,
    ) -> list[Tensor]:
        """Have ComfyUI evaluate a step's prompts. It comes back to `call` with each batch."""
        self._builder.note_options(model_options)
        with controlnet.deferring(conds, model_options, self.job):
            if self.job.plan.cfg == 1:
                return evaluate_prompts(conds)
            self._replacements_between_calls = self._model.replacements.find()
            return self._router.evaluate(evaluate_prompts, conds, x, sigma)

    def call(self, inputs: Inputs) -> object:
        """Have the workers run one forward of the denoiser."""
        assert self.phase is Phase.RUNNING
        self._find_replacements()
        replacement_refusals.check_stays_on_this_machine(self.job)
        if self._replacements is not self._replacements_between_calls:
            self._router.send_at_once(self.job)
        shape = nested.tensors(inputs)[0].shape
        if self._replanning.gives_up_micro_batches_for(shape):
            self._plan_again()
        uncovered = self._cover(inputs) if self._needs_inference else None
        call, chunks = self._builder.build(self.job, inputs), chunks_in(inputs)
        if uncovered:
            call = unsplit(call, uncovered)
        reload = partial(self._reservation.reload, self.job, self._budget)
        cuts = self._router.cuts(call, chunks)
        is_optional = self._replanning.has_optional_micro_batches
        try:
            uncut = self._proofs.require(call, chunks, cuts, reload, is_optional)
        except ProofFailed as failure:
            self._replanning.after_failed_proof(failure)
            self._plan_again()
            return self.call(inputs)
        call, cuts = replace(call, uncut_axes=uncut), cuts - uncut
        call = replace(call, late_checks=self._check_model)
        if not self._has_checked_call:
            self._warn_of_first_call(call, chunks)
        # Branches show only as their calls arrive, and the first two steps show them all.
        if self._model_plan.keeps_state and call.step_info.step <= 1 and not call.unsplit:
            state = self._budget.record_call(shape, call.step_info, chunks, "batch" in cuts)
            try:
                self._reservation.grow(self.job, self._model_plan, self._budget, state)
            except ValueError as error:
                self._replanning.after_lack_of_room(error)
                self._plan_again()
                return self.call(inputs)
        self.comparisons.note_call(inputs)
        self.comparisons.show(self.job, is_auto=self._clone.auto is not None)
        try:
            return self._router.call(call, chunks)
        except PlanChanged:
            return self.call(inputs)

    def call_method(self, call: MethodCall) -> object:
        """Have the workers run a method of the denoiser, as `extra_conds` asks before any step."""
        self._find_replacements()
        if self.phase is not Phase.PLANNING:
            return self._call_method_of(self.job, call)
        # Placing the weights now would be wasted if the planner then chose other shards.
        if last := self._model.planner.last_choice:
            last_job = replace(self.job, plan=last.plan, devices=last.machine.names)
            if self._session.is_loaded_for(last_job):
                return self._call_method_of(last_job, call)
        devices = self._machine.names if self._machine else self.job.devices
        return self._session.call_method_unplaced(self.job, devices, call)

    def memory_required(self, input_shape: Sequence[int], **conds: object) -> float:
        """Answer ComfyUI's question whether to batch prompts: 0 for yes, and infinity for no.

        ComfyUI compares the answer with the host's free memory, but what counts is the workers'.
        """
        groups = self.job.plan.cfg
        if input_shape[0] <= groups * self.latent_shape[0]:
            return 0  # No worker gets more than one prompt, so smaller batches would save nothing.
        needed = self._budget.activations(input_shape, **conds) / groups
        return 0 if 1.5 * needed < self._session.spare_bytes() else math.inf

    @property
    def _replanning(self) -> Replanning:
        return Replanning(self._model, self._clone, self.job, self._first_step)

    def _advice(self, first_step: Step) -> Advice | None:
        planner, clone = self._model.planner, self._clone
        if self._machine and planner.is_outdated(self._machine):
            self._machine = planner.machine_for(self.job, clone.auto)
        if self._machine is None:
            return None
        failures = partial(self._proofs.failures, self.job, first_step.kind)
        return planner.advise(
            self.job,
            clone.auto,
            self._machine,
            self._budget,
            first_step,
            failures,
            chooses_micro_batches=clone.chooses_micro_batches,
            measured=self.comparisons.measured(self.job, self._machine.names),
        )

    def _take(self, plan: Plan, devices: tuple[str, ...] = ()) -> bool:
        """Give the job what the planner has chosen. Return whether that changes anything."""
        if plan == self.job.plan and not devices:
            return False
        devices = devices or self.job.devices
        self._set_job(replace(self._job_without_hooks, plan=plan, devices=devices))
        self.is_plan_chosen = True
        self._set_up_for_plan()
        return True

    def _call_method_of(self, job: Job, call: MethodCall) -> object:
        replacement_refusals.check_stays_on_this_machine(job)
        if self._model.model_plan(job.plan).has_inferred_policy and job.plan.tp > 1:
            # Inference and the proof see only the forward, so these layers' cuts are untested.
            return self._session.call_method_unplaced(job, job.devices, call)
        return self._session.call_method(job, call)

    def _check_model(self) -> None:
        """Some packs alter a model only around its calls, and some only around the later ones."""
        if self._has_checked_model:
            return self._model.replacements.check_layers()
        self._model.check_unaltered()
        self._has_checked_model = True

    def _find_replacements(self) -> None:
        self._replacements = self._model.replacements.find()
        if self._replacements is not self.job.replacements:
            self._set_job(self._job_without_hooks)

    def _set_job(self, job_without_hooks: Job) -> None:
        if job_without_hooks.replacements is not self._replacements:
            job_without_hooks = replace(job_without_hooks, replacements=self._replacements)
        self.job = self._job_without_hooks = self._model.inference.with_policy(job_without_hooks)
        if hooked := self._loras_by_hooks.get(self._hooks_id):
            self.job = replace(
                self.job, lora_patches=hooked.lora_patches, lora_patches_id=hooked.id
            )

    def _set_up_for_plan(self) -> None:
        """Make the parts that depend on the job's plan."""
        self._model_plan = self._model.model_plan(self.job.plan)
        self._budget = self._model.budget(self.job, self.latent_shape, self.conds)
        self._builder = CallBuilder(self._model_plan)
        is_auto = self._clone.auto is not None
        self._idle_half = IdleHalf(self._model.model_plans, self.latent_shape[0], is_auto)
        self._has_checked_call = False

    def _send(self, calls: dict[int, Call]) -> dict[int, object]:
        self._idle_half.note(calls)
        return send_calls(self._session, calls)

    def _follow_policy(self) -> None:
        """Take up the inferred policy that is now in force. It needs proofs of its own."""
        self._set_job(self._job_without_hooks)
        self._set_up_for_plan()
        self._proofs = self._new_proofs()

    def _new_proofs(self) -> RunProofs:
        model, is_auto = self._model, self._clone.auto is not None
        return RunProofs(model.prover, model.model_plans, self._session.status, is_auto)

    def _cover(self, inputs: Inputs) -> str | None:
        """Have the inferred policy hold for this call. If it cannot split its tokens, say why."""
        obstacle = self._model.inference.cover(inputs, token_degree(self.job.plan) > 1)
        if self._model.inference.text != self.job.source.inferred:
            self._router.drop_held_call()
            if self._replanning.has_optional_micro_batches:  # The new policy may not allow them.
                self._take(replace(self.job.plan, micro_batches=1))
            self._follow_policy()
            self._load_workers()
        return obstacle

    def _show_plan(self, advice: Advice | None = None) -> None:
        """Give the panel's record of the run the job as it is now."""
        self._session.status.begin(self.job, advice, pictures=self.latent_shape[0])
        self._warn_of_hook_loras()

    def _warn_of_hook_loras(self) -> None:
        warn_of([w for hooked in self._loras_by_hooks.values() if hooked for w in hooked.warnings])

    def _load_workers(self) -> None:
        job = self.job
        self._show_plan()
        line = f"{describe(job.plan)} on {', '.join(job.devices)}"
        if self._clone.auto and (cause := self._model.planner.forced_by):
            line = f"{line}. {cause}"
        self._host.show_plan(self._clone.node_ids, line)
        self._reservation.load(job, self._model_plan, self._budget, self._budget.state_bytes())

    def _plan_again(self) -> None:
        assert self._first_step
        self._session.status.give_up_plan()
        self._router.drop_held_call()
        self._set_job(replace(self._clone.job, controlnets=self.job.controlnets))
        self._set_up_for_plan()
        self.phase = Phase.PLANNING
        self.plan(self._first_step)

    def _warn_of_first_call(self, call: Call, chunks: int) -> None:
        """Only a call shows whether there is CFG, how long the run is, and the policy in force."""
        self._has_checked_call, plan = True, self.job.plan
        # A node that tiles the latent may put more samples into a call than the run has pictures.
        pictures = max(self.latent_shape[0], pictures_in(call, chunks))
        if pictures < plan.batch:
            warn_of([advice_for_few_pictures(self._model.model_plans, call, pictures, chunks)])
        if call.step_info.steps:
            warn_if_short(plan, call.step_info.steps)
        if self._model_plan.has_inferred_policy and splits_image(plan):
            log.warning(
                "Distri: the split of %s is inferred, as Distri has none written for this model. "
                "It runs only once it has passed its proof, so there is nothing that you must do",
                self._model_plan.family,
            )
