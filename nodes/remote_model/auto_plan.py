"""Has the planner choose a run's plan, or review the one that the user has made."""

import logging
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from comfy.model_base import BaseModel
from torch import Tensor

from ...parallel_core import nested
from ...parallel_core.comfyui.setup import compute_dtype, obstacle_to_graphs
from ...parallel_core.comfyui.trace import guessed_work, placed_weight_bytes, work_of
from ...parallel_core.env import wants_eager
from ...parallel_core.hardware.devices import is_cpu, machine_of
from ...parallel_core.hardware.selection import describe_visible, name_of, visible_gpus
from ...parallel_core.layers.attention import OVERRIDE
from ...parallel_core.layers.model_patches import model_patches_in
from ...parallel_core.nested import Inputs
from ...parallel_core.plan import Plan, describe, token_degree, tp_ratios
from ...parallel_core.planning.advice import Advice, choose, review
from ...parallel_core.planning.choice import Option, all_options
from ...parallel_core.planning.machine import Machine
from ...parallel_core.planning.memory import WeightBytes
from ...parallel_core.planning.model_plans import ModelPlans
from ...parallel_core.planning.work import Work
from ...parallel_core.planning.workload import Workload, build_workload
from ...parallel_core.proof.proof_inputs import kind_of_call
from ...parallel_core.runtime.host.worker_group import groups_key
from ...parallel_core.runtime.job import Job
from . import refusals
from .budget import Budget
from .host import HostServices
from .run_proofs import capitalised

_TRACES_KEPT = 16
_DEFAULT_STEPS = 20  # A sampler that shows no sigmas is taken to make this many.

# Given a plan, it names each of its parts that has failed its proof, with how it has failed.
Failures = Callable[[Plan], dict[str, str]]

log = logging.getLogger("distri")


@dataclass(frozen=True)
class Auto:
    """The inputs of the node Distri Auto Parallel."""

    devices: tuple[str, ...]  # The planner chooses among these.
    approximate: bool
    shares: tuple[float, ...] = ()  # The user may have given one for each device.


@dataclass(frozen=True)
class Step:
    """A run's first step, which shows the planner the work.

    Attributes:
        inputs: The denoiser's arguments for one prompt.
        prompts: The number of prompts in the step.
        options: ComfyUI's `transformer_options`.
        is_guided: Whether the run has a ControlNet, whose output is large, or GLIGEN, which is
            code. Neither can go to another machine.
    """

    inputs: Inputs
    prompts: int
    options: dict[str, Any]
    is_guided: bool = False

    @property
    def latent(self) -> Tensor:
        return nested.tensors(self.inputs)[0]

    @property
    def steps(self) -> int:
        sigmas = self.options.get("sample_sigmas")
        return _DEFAULT_STEPS if sigmas is None else max(len(sigmas) - 1, 1)

    @property
    def kind(self) -> str:
        """Steps of one kind make the same kinds of calls, whatever their sizes."""
        return f"a step of {self.prompts} {self.is_guided} {kind_of_call(self.inputs)}"

    @property
    def model_patch_sites(self) -> set[str]:
        return {site for site, *_ in model_patches_in({"transformer_options": self.options})}

    @property
    def has_code(self) -> bool:
        """Whether other nodes have put functions of their own into the model's call."""
        return bool(self.model_patch_sites) or OVERRIDE in self.options


class AutoPlanner:
    """Plans the runs of one model, and remembers its traces and the last run's choice.

    It lives in the host, as long as the model does. It holds the model weakly.
    """

    def __init__(
        self,
        model: BaseModel,
        dtypes: dict[str, torch.dtype],
        host: HostServices,
        model_plans: ModelPlans,
    ) -> None:
        self._model, self._dtypes, self._model_plans = weakref.proxy(model), dtypes, model_plans
        self._session, self._profiler = host.session, host.profiler
        self._traces: dict[tuple[tuple[torch.Size, torch.dtype], ...], Work | None] = {}
        self.last_choice: Option | None = None

    def forget(self) -> None:
        """Drop all that rests on the model's policy, as it has got another inferred one."""
        self._traces = {}
        vars(self).pop("_weights", None)

    def machine_for(self, job: Job, auto: Auto | None) -> Machine | None:
        """Measure the devices. Return None where there is nothing to choose or to warn of."""
        if not auto and job.plan.world_size == job.plan.cfg:
            # Such a plan needs no link between machines, and measuring would open one.
            has_remote = any(map(machine_of, job.devices))
            if has_remote or len(set(map(name_of, job.devices))) == 1:
                return None
        dtype = compute_dtype(self._model)
        if auto:
            if not is_cpu(auto.devices[0]) and len(gpus := visible_gpus()) == 1:
                log.info("Distri: Auto finds one card on this machine. %s", describe_visible(gpus))
            if auto.shares:  # There is a share for each device, so none may be left out.
                return self._profiler.machine(auto.devices, dtype)
            return self._profiler.of_usable(auto.devices, dtype)
        try:
            return self._profiler.machine(job.devices, dtype)
        except torch.cuda.OutOfMemoryError:
            log.warning("Distri: there is no room to measure the devices, so the shares are equal")
            return None

    def advise(
        self,
        job: Job,
        auto: Auto | None,
        machine: Machine,
        budget: Budget,
        step: Step,
        failures: Failures = lambda _: {},
    ) -> Advice | None:
        """Choose a plan if `auto` is given, or else review the job's. Log the outcome."""
        work = self._trace(step.inputs)
        needs_link = job.plan.world_size > job.plan.cfg
        if auto is None and (work is None or (needs_link and machine.link is None)):
            return None  # Any prediction would be a guess.
        workload = self._workload(job, budget, step, work)
        shares = auto.shares if auto else job.plan.shares
        equal = (1,) * len(machine.devices)
        if auto is None and machine.is_even and not shares:
            shares = equal  # On even devices the run has started already, in equal shares.
        decide = partial(self._choose, job, auto, step, failures) if auto else self._review
        advice = decide(job.plan, workload, machine, shares)
        plan = advice.option.plan
        planner_chose_shares = plan.shares and not shares
        if planner_chose_shares and not self._model_plans.can_run(
            Plan(tp=plan.tp, shares=tp_ratios(plan))
        ):
            # These shares would cut through a block of a quantised weight.
            advice = decide(job.plan, workload, machine, equal)
        self.last_choice = advice.option
        if auto:
            plan, devices = advice.option.plan, ", ".join(advice.option.machine.names)
            log.info("Distri: Auto chose %s on %s. %s", describe(plan), devices, advice.reason)
        elif advice.warning:
            log.warning("Distri: %s", advice.warning)
        return advice

    def _review(
        self, plan: Plan, workload: Workload, machine: Machine, shares: Sequence[float]
    ) -> Advice:
        return review(workload, replace(plan, shares=shares), machine, self._loaded(shares))

    def _choose(
        self,
        job: Job,
        auto: Auto,
        step: Step,
        failures: Failures,
        base: Plan,
        workload: Workload,
        machine: Machine,
        shares: Sequence[float],
    ) -> Advice:
        failed: dict[str, str] = {}

        def allows(plan: Plan) -> bool:
            if self._obstacle(step, plan):
                return False
            failed.update(own := failures(plan))
            return not own

        def options_for(workload: Workload, machine: Machine) -> list[Option]:
            found = all_options(
                workload, machine, allows, approximate=auto.approximate, base=base, shares=shares
            )
            if step.has_code or step.is_guided:
                found = [o for o in found if not any(map(machine_of, o.machine.names))] or found
            if (other := self._session.job) and other.model_id != job.model_id:
                # A guider has another model in this run, whose process groups this one must share.
                key = groups_key(other.plan, other.devices)
                found = [o for o in found if groups_key(o.plan, o.machine.names) == key] or found
            return found

        try:
            advice = choose(workload, machine, options_for, self._loaded(shares))
        except ValueError as error:
            self._profiler.forget_free_bytes()  # The user may free some memory before the next try.
            raise ValueError(" ".join([str(error), *_sentences(_grouped(failed))])) from None
        plan, causes = advice.option.plan, _grouped(failed)
        if plan.world_size == plan.cfg and len(machine.devices) > 1:
            causes = causes + self._why_not_split(job, step, machine)
        return replace(advice, reason=" ".join([advice.reason or "", *_sentences(causes)]))

    def _why_not_split(self, job: Job, step: Step, machine: Machine) -> list[str]:
        """Name what has ruled splits of the image out. `choose` tells of those that are slower."""
        policy = self._model_plans.checked(Plan()).policy
        by_tokens = Plan(patch=2) if policy and policy.banding else Plan(ulysses=2)
        causes = [self._obstacle(step, plan) for plan in (by_tokens, Plan(tp=2))]
        if any(map(machine_of, machine.names)) and (step.has_code or step.is_guided):
            causes.append("a ControlNet or a node's code cannot go to another machine")
        if (other := self._session.job) and other.model_id != job.model_id:
            causes.append("the run's other model has decided how the workers are grouped")
        return [cause for cause in causes if cause]

    def _loaded(self, given_shares: Sequence[float]) -> Option | None:
        """Return the last run's choice, if its workers still run and its shares may be kept."""
        last = self.last_choice
        if last is None or given_shares:
            return None
        names = last.machine.names
        return last if names == self._session.devices[: len(names)] else None

    def _workload(self, job: Job, budget: Budget, step: Step, work: Work | None) -> Workload:
        model_plans = self._model_plans
        return build_workload(
            model_plans,
            work or guessed_work(model_plans.network, step.inputs),
            step.latent,
            step.prompts,
            weights=self._weights,
            footprint=budget.footprint(model_plans.with_tokens_split(job.plan), step.latent.shape),
            steps=step.steps,
            resident_percent=job.resident_percent,
            uses_graphs=not (step.has_code or obstacle_to_graphs() or wants_eager()),
        )

    @cached_property
    def _weights(self) -> WeightBytes:
        return placed_weight_bytes(self._model.diffusion_model, self._dtypes, self._model_plans)

    def _trace(self, inputs: Inputs) -> Work | None:
        """Count the work, once for each shape of the inputs. None means that it cannot be done."""
        key = tuple((tensor.shape, tensor.dtype) for tensor in nested.tensors(inputs))
        if key not in self._traces:
            self._traces = dict(list(self._traces.items())[-_TRACES_KEPT:])
            model_plan = self._model_plans.with_tokens_split()
            self._traces[key] = work_of(self._model.diffusion_model, model_plan, inputs)
        return self._traces[key]

    def _obstacle(self, step: Step, plan: Plan) -> str | None:
        """Say why the run would be refused under `plan` or fall back to unsplit calls, if so."""
        if plan.world_size == plan.cfg:
            return None
        model_plan = self._model_plans.checked(Plan())
        if model_plan.policy is None:
            return f"{model_plan.family} has no policy, so its image cannot be split"
        if refusal := self._model_plans.refusal(step.latent.shape, plan):
            return refusal.partition(". ")[0]  # What follows is advice for the Set nodes.
        patches = model_patches_in({"transformer_options": step.options})
        if unknown := [patch for site, _, patch in patches if site not in model_plan.sites]:
            return f"the model patch of {refusals.nodes_of(unknown)} needs all tokens and heads"
        if (work := self._trace(step.inputs)) is None:
            return f"{model_plan.family} cannot be traced, so no split's speed can be predicted"
        if OVERRIDE in step.options and token_degree(plan) > 1:
            # Another pack's attention needs whole heads and all tokens, as only Ulysses gives.
            heads = min((layer.heads for layer in work.attention), default=0)
            if plan.ulysses < token_degree(plan) or plan.ulysses * plan.tp > heads:
                node = refusals.node_of(step.options[OVERRIDE])
                return f"the attention override of {node} needs all tokens of each head"
        return None


def _grouped(failed: dict[str, str]) -> list[str]:
    """Tell each failure once. One fault in a policy fails all splits of the tokens alike."""
    clauses = []
    for how in dict.fromkeys(failed.values()):
        first, *others = (name for name in failed if failed[name] == how)
        clauses.append(f"{first} {how}")
        if others:
            clauses.append(f"the same goes for {' and '.join(others)}")
    return clauses


def _sentences(clauses: Sequence[str]) -> list[str]:
    return [f"{capitalised(clause.rstrip('.'))}." for clause in dict.fromkeys(clauses)]
