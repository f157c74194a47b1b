"""Has the planner choose a run's plan, or review the one that the user has made."""

import logging
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

import comfy.model_management
import torch
from comfy.model_base import BaseModel

from ...parallel_core import nested
from ...parallel_core.comfyui.setup import compute_dtype, obstacle_to_graphs
from ...parallel_core.comfyui.trace import guessed_work, placed_weight_bytes, work_of
from ...parallel_core.env import wants_eager
from ...parallel_core.hardware.devices import is_cpu, machine_of
from ...parallel_core.hardware.selection import describe_visible, name_of, visible_gpus
from ...parallel_core.nested import Inputs
from ...parallel_core.plan import Plan, compression_of, describe, micro_batches_of, splits_image
from ...parallel_core.planning.advice import Advice, choose, review
from ...parallel_core.planning.calibration import calibrated
from ...parallel_core.planning.choice import Option, all_options
from ...parallel_core.planning.machine import Machine
from ...parallel_core.planning.measured_plan import MeasuredPlan
from ...parallel_core.planning.memory import WeightBytes
from ...parallel_core.planning.model_plans import ModelPlans
from ...parallel_core.planning.work import Work
from ...parallel_core.planning.workload import Workload, build_workload
from ...parallel_core.runtime.host.worker_group import groups_key
from ...parallel_core.runtime.job import Job
from .auto_limits import Level, Limit
from .auto_obstacles import failures_as_clauses, obstacle_to, with_clauses
from .budget import Budget
from .capture_inputs import Step
from .host import HostServices

_TRACES_KEPT = 16
_NO_ROOM_FOR_BASES = "compression residual has needed more bases than fit"

# Given a plan, `Failures` names each of its claims that has failed its proof, and says how.
Failures = Callable[[Plan], dict[str, str]]

log = logging.getLogger("distri")


@dataclass(frozen=True)
class Auto:
    """The inputs of the node Distri Auto Parallel."""

    devices: tuple[str, ...]  # The planner chooses among these.
    approximate: bool
    shares: tuple[float, ...] = ()  # The user may have given one for each device.
    limit: Limit | None = None  # A failure has ruled the larger plans out.

    def within(self, limit: Limit | None) -> "Auto":
        """One worker takes the first device, so that no other has to start or to be measured."""
        count = 1 if limit and limit.level >= Level.ONE_WORKER else None
        return Auto(self.devices[:count], self.approximate, self.shares[:count], limit)


class NoPlanFits(ValueError):
    """The planner has found no plan for which the devices have the memory."""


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
        quantises_attention: bool = False,
    ) -> None:
        self._model, self._dtypes, self._model_plans = weakref.proxy(model), dtypes, model_plans
        self._session, self._profiler = host.session, host.profiler
        self._traces: dict[tuple[tuple[torch.Size, torch.dtype], ...], Work | None] = {}
        self._traced_code: str | None = None
        self.last_choice: Option | None = None
        self._last_advice: Advice | None = None
        self._is_repeating = False
        self.forced_by: str | None = None  # This sentence says what has kept that from a split.
        self._quantises_attention = quantises_attention
        # Both hold what runs had to give up, by their first step's kind and size.
        self._failed_micro_batches: dict[Hashable, str] = {}  # Each value says why.
        self._without_room_for_bases: set[Hashable] = set()

    def forget(self) -> None:
        """Drop all that rests on the model's policy, as it has got another inferred one."""
        self._traces = {}
        vars(self).pop("_weights", None)

    def machine_for(self, job: Job, auto: Auto | None) -> Machine | None:
        """Measure the devices. Return None where there is nothing to choose or to warn of."""
        if not auto and not splits_image(job.plan):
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
            log.warning(
                "Distri: the cards are too full to be measured, so each gets an equal share. "
                "Free their memory, or give the shares in Set Devices"
            )
            return None

    def is_outdated(self, machine: Machine) -> bool:
        """Whether the workers have given up the transport over which `machine` was measured."""
        return len(machine.devices) > 1 and machine.transport != self._profiler.transport_for(
            machine.names
        )

    def with_last_micro_batches(self, plan: Plan, shape: Sequence[int]) -> Plan:
        """Give `plan` the number that it had in the last run, so that workers keep their graphs."""
        last = self.last_choice.plan if self.last_choice else plan
        chosen = replace(plan, micro_batches=last.micro_batches)
        is_same_split = replace(last, shares=plan.shares) == chosen
        return chosen if is_same_split and self._model_plans.allows(shape, chosen) else plan

    def give_up_micro_batches(self, step: Step, why: str) -> None:
        """Choose none for such steps again. `why` is a clause for the reason."""
        self._failed_micro_batches[step.kind_and_size] = why

    def give_up_residual(self, step: Step) -> None:
        """Choose another codec for such steps. Only their calls show how many bases they keep."""
        self._without_room_for_bases.add(step.kind_and_size)

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Give a comparison's run the last run's advice, whatever has been measured since."""
        self._is_repeating = True
        try:
            yield
        finally:
            self._is_repeating = False

    def advise(
        self,
        job: Job,
        auto: Auto | None,
        machine: Machine,
        budget: Budget,
        step: Step,
        failures: Failures = lambda _: {},
        chooses_micro_batches: bool = False,
        measured: Sequence[MeasuredPlan] = (),
    ) -> Advice | None:
        """Choose a plan if `auto` is given, or else review the job's. Log the outcome.

        A review `chooses_micro_batches` if the user has left their number open. What comparisons
        have `measured` of this work takes the place of its predictions.
        """
        if self._is_repeating:
            self._is_repeating = False  # If the run asks again, that advice has failed it.
            return self._last_advice
        self._last_advice = None
        code = job.replacements.digest if job.replacements else None
        # A trace runs what has been replaced on classes, and may have failed on that alone.
        if code != self._traced_code:
            self._traces, self._traced_code = {}, code
        work = self._trace(step.inputs)
        needs_link = splits_image(job.plan)
        if auto is None and (work is None or (needs_link and machine.link is None)):
            return None  # Any prediction would be a guess.
        stock_device = str(comfy.model_management.get_torch_device())
        workload = self._workload(job, budget, step, work)
        workload = calibrated(workload, machine, measured, stock_device)
        shares = auto.shares if auto else job.plan.shares
        if auto is None and machine.is_even and not shares:
            # On even devices the run has started already, in equal shares.
            shares = (1,) * len(machine.devices)
        base = replace(job.plan, micro_batches=1) if chooses_micro_batches else job.plan
        if auto:
            advice = self._choose(job, auto, step, failures, base, workload, machine, shares)
        else:
            advice = review(
                workload,
                replace(base, shares=shares),
                machine,
                self._loaded(shares),
                allows=lambda plan: not (self._obstacle(step, plan) or failures(plan)),
                chooses_micro_batches=chooses_micro_batches,
            )
        why = self._failed_micro_batches.get(step.kind_and_size)
        if why and (auto or chooses_micro_batches):
            advice = replace(advice, reason=with_clauses(advice.reason or "", [why]).lstrip())
        self.last_choice, self._last_advice = advice.option, advice
        if auto:
            plan, devices = advice.option.plan, ", ".join(advice.option.machine.names)
            log.info("Distri: Auto chose %s on %s. %s", describe(plan), devices, advice.reason)
        elif advice.reason:
            log.info("Distri: %s", advice.reason)
        return advice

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
        lacks_room = step.kind_and_size in self._without_room_for_bases

        def allows(plan: Plan) -> bool:
            if auto.limit and not auto.limit.allows(plan):
                return False
            if self._obstacle(step, plan) or (lacks_room and compression_of(plan) == "residual"):
                return False
            failed.update(own := failures(plan))
            return not own

        def options_for(workload: Workload, machine: Machine, approximate: bool) -> list[Option]:
            found = all_options(
                workload, machine, allows, approximate=approximate, base=base, shares=shares
            )
            if step.stays_on_this_machine:
                found = [o for o in found if not any(map(machine_of, o.machine.names))] or found
            if other := self._other_job(job):
                # The two models must share their process groups.
                key = groups_key(other.plan, other.devices)
                found = [o for o in found if groups_key(o.plan, o.machine.names) == key] or found
            return found

        allowed = partial(options_for, approximate=auto.approximate)
        forbidden = None if auto.approximate else partial(options_for, approximate=True)
        try:
            advice = choose(workload, machine, allowed, self._loaded(shares), forbidden)
        except ValueError as error:
            self._profiler.forget_free_bytes()  # The user may free some memory before the next try.
            earlier = [auto.limit.cause] if auto.limit else failures_as_clauses(failed)
            raise NoPlanFits(with_clauses(str(error), earlier)) from None
        if auto.limit:
            self.forced_by = auto.limit.cause
            return replace(advice, reason=auto.limit.reason, warning=auto.limit.warning)
        plan, causes = advice.option.plan, failures_as_clauses(failed)
        forcing = causes[:1]
        if lacks_room and auto.approximate:
            causes.append(_NO_ROOM_FOR_BASES)
        if not splits_image(plan) and plan.batch == 1 and len(machine.devices) > 1:
            causes = causes + self._why_not_split(job, step, machine)
            forcing = forcing or [self._obstacle(step, self._split_by_tokens) or ""]
        self.forced_by = with_clauses("", [*filter(None, forcing)]).lstrip() or None
        return replace(advice, reason=with_clauses(advice.reason or "", causes))

    @property
    def _split_by_tokens(self) -> Plan:
        policy = self._model_plans.checked(Plan()).policy
        return Plan(patch=2) if policy and policy.banding else Plan(ulysses=2)

    def _why_not_split(self, job: Job, step: Step, machine: Machine) -> list[str]:
        """Name what has ruled splits of the image out. `choose` tells of those that are slower."""
        causes = [self._obstacle(step, plan) for plan in (self._split_by_tokens, Plan(tp=2))]
        if any(map(machine_of, machine.names)) and step.stays_on_this_machine:
            causes.append("a ControlNet or a node's code cannot go to another machine")
        if self._other_job(job):
            causes.append("the run's other model has decided how the workers are grouped")
        return [cause for cause in causes if cause]

    def _other_job(self, job: Job) -> Job | None:
        """Return the job of another model that a guider has in this run, if there is one."""
        other = self._session.job
        return other if other and other.model_id != job.model_id else None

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
            weights=self._weights_of(job),
            footprint=budget.footprint(model_plans.with_tokens_split(job.plan), step.latent.shape),
            steps=step.steps,
            resident_percent=job.resident_percent,
            uses_graphs=not (step.has_code or obstacle_to_graphs() or wants_eager()),
            quantises_attention=self._quantises_attention,
        )

    def _weights_of(self, job: Job) -> WeightBytes:
        """A GGUF model's LoRAs stay on the device beside its weights, also under offload."""
        own, loras = self._weights, job.resident_lora_bytes
        return replace(own, total=own.total + loras, min_resident=own.min_resident + loras)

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
        if micro_batches_of(plan) > 1 and step.kind_and_size in self._failed_micro_batches:
            return self._failed_micro_batches[step.kind_and_size]
        return obstacle_to(plan, step, self._model_plans, self._trace)
