"""Has the planner choose a run's plan, or review the user's."""

import logging
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ...parallel_core import nested
from ...parallel_core.comfyui import quantised
from ...parallel_core.comfyui.loader import network_of
from ...parallel_core.comfyui.setup import compute_dtype, obstacle_to_graphs
from ...parallel_core.comfyui.trace import guessed_work, weight_bytes, work_of
from ...parallel_core.engine.model_plan import ModelPlan, sharding_for
from ...parallel_core.env import wants_eager
from ...parallel_core.hardware.devices import is_cpu, machine_of
from ...parallel_core.hardware.selection import describe_visible, name_of, visible_gpus
from ...parallel_core.layers.attention import OVERRIDE
from ...parallel_core.layers.model_patches import model_patches_in
from ...parallel_core.nested import Inputs
from ...parallel_core.plan import Plan, describe, token_shares, tp_ratios
from ...parallel_core.planning.advice import Advice, choose, review
from ...parallel_core.planning.choice import Option, all_options
from ...parallel_core.planning.machine import Machine
from ...parallel_core.planning.work import Work, Workload
from ...parallel_core.runtime.host.worker_group import groups_key
from ...parallel_core.runtime.job import Job
from .budget import Budget
from .host import HostServices

_SIZES_KEPT = 16

log = logging.getLogger("distri")


@dataclass(frozen=True)
class Auto:
    devices: tuple[str, ...]  # to choose from
    approximate: bool
    shares: tuple[float, ...] = ()  # the user's


@dataclass(frozen=True)
class Step:
    """A run's first step."""

    inputs: Inputs  # of one prompt
    prompts: int
    options: dict[str, Any]  # ComfyUI's `transformer_options`
    is_guided: bool = False  # by a ControlNet, whose output is large, or by GLIGEN, which is code

    @property
    def has_code(self) -> bool:
        return (
            bool(model_patches_in({"transformer_options": self.options}))
            or OVERRIDE in self.options
        )


class AutoPlanner:
    """One for each loaded model. `model` is ComfyUI's `BaseModel`."""

    def __init__(self, model: Any, dtypes: dict[str, torch.dtype], host: HostServices) -> None:
        self._session, self._profiler = host.session, host.profiler
        self._model, self._dtypes = weakref.proxy(model), dtypes
        self._model_plans: dict[Plan, ModelPlan | None] = {}
        self._works: dict[Hashable, Work | None] = {}
        self._last: Option | None = None
        self._weights: tuple[int, int, int] | None = None

    def machine_for(self, job: Job, auto: Auto | None) -> Machine | None:
        """None where there is nothing to choose or to warn of."""
        if not auto and job.team.world_size == 1:
            is_far = any(map(machine_of, job.devices))  # measuring would need torch's ports
            if is_far or len(set(map(name_of, job.devices))) == 1:
                return None
        dtype = compute_dtype(self._model)
        if auto and not is_cpu(auto.devices[0]) and len(gpus := visible_gpus()) == 1:
            log.info("Distri: Auto finds one card on this machine. %s", describe_visible(gpus))
        if auto:  # given shares are for all of its devices
            return (self._profiler.machine if auto.shares else self._profiler.of_usable)(
                auto.devices, dtype
            )
        try:
            return self._profiler.machine(job.devices, dtype)
        except torch.cuda.OutOfMemoryError:
            log.warning("Distri: there is no room to measure the devices, so the shares are equal")
            return None

    def advise(
        self, job: Job, auto: Auto | None, machine: Machine, budget: Budget, step: Step
    ) -> Advice | None:
        work = self._work(step.inputs)
        workload = self._workload(job, budget, step, work)
        if auto is None and not (work and (machine.link or job.team.world_size == 1)):
            return None
        shares = auto.shares if auto else job.plan.shares
        equal = (1,) * len(machine.devices)
        if auto is None and machine.is_even:
            shares = shares or equal  # that run has begun
        decide = partial(self._choose, auto, step) if auto else self._review
        advice = decide(job.plan, workload, machine, shares)
        plan = advice.option.plan
        if (
            not shares
            and plan.shares
            and not self._model_plan(Plan(tp=plan.tp, shares=tp_ratios(plan)))
        ):
            advice = decide(job.plan, workload, machine, equal)  # a quantised block would be cut
        self._last = advice.option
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
        auto: Auto,
        step: Step,
        base: Plan,
        workload: Workload,
        machine: Machine,
        shares: Sequence[float],
    ) -> Advice:
        def options_for(workload: Workload, machine: Machine) -> list[Option]:
            allows = partial(self._allows, step)
            found = all_options(
                workload, machine, allows, approximate=auto.approximate, base=base, shares=shares
            )
            if step.has_code or step.is_guided:
                found = [o for o in found if not any(map(machine_of, o.machine.names))] or found
            if (
                other := self._session.job
            ):  # a guider's other model, whose workers this one must share
                key = groups_key(other.plan, other.devices)
                return [o for o in found if groups_key(o.plan, o.machine.names) == key] or found
            return found

        try:
            return choose(workload, machine, options_for, self._loaded(shares))
        except ValueError:
            self._profiler.forget_rooms()  # the user may free some before the next try
            raise

    def _loaded(self, given_shares: Sequence[float]) -> Option | None:
        last, running = self._last, self._session.devices
        is_there = last and last.machine.names == running[: len(last.machine.devices)]
        return last if is_there and not given_shares else None

    def _workload(self, job: Job, budget: Budget, step: Step, work: Work | None) -> Workload:
        denoiser = self._model.diffusion_model
        self._weights = self._weights or weight_bytes(denoiser, self._dtypes, self._model_plan)
        latent, unsplit = nested.tensors(step.inputs)[0], self._model_plan(Plan())
        eager = step.has_code or obstacle_to_graphs() or wants_eager()
        controls = sum(control.nbytes for control in job.controls)  # they never stream
        whole, cuttable, least = (nbytes + controls for nbytes in self._weights)
        return Workload(
            work or guessed_work(network_of(denoiser), step.inputs),
            step.prompts,
            whole,
            cuttable,
            least,
            *budget.unsplit(latent.shape),
            latent=latent.nbytes,
            steps=max(len(step.options.get("sample_sigmas", range(21))) - 1, 1),
            resident_percent=job.resident_percent,
            replays=bool(unsplit and unsplit.policy and not eager),
        )

    def _work(self, inputs: Inputs) -> Work | None:
        key = tuple((tensor.shape, tensor.dtype) for tensor in nested.tensors(inputs))
        if key not in self._works:
            self._works = dict(list(self._works.items())[-_SIZES_KEPT:])
            model_plan = self._model_plan(Plan(patch=2)) or self._model_plan(Plan())
            assert model_plan
            self._works[key] = work_of(self._model.diffusion_model, model_plan, inputs)
        return self._works[key]

    def _allows(self, step: Step, plan: Plan) -> bool:
        """Whether the run would neither be refused under `plan` nor fall back to unsplit calls."""
        if plan.world_size == plan.cfg:
            return True
        model_plan = self._model_plan(Plan(ulysses=plan.ulysses * plan.ring, patch=plan.patch))
        work = self._work(step.inputs)
        if not (work and model_plan and self._model_plan(Plan(tp=plan.tp))):
            return False
        patches = model_patches_in({"transformer_options": step.options})
        if any(site not in model_plan.sites for site, *_ in patches):
            return False
        if OVERRIDE in step.options and token_shares(plan) > 1:
            heads = min((layer.heads for layer in work.attention), default=0)
            if plan.ulysses < token_shares(plan) or plan.ulysses * plan.tp > heads:
                return False
        return _takes(model_plan, nested.tensors(step.inputs)[0].shape)

    def _model_plan(self, plan: Plan) -> ModelPlan | None:
        if plan not in self._model_plans:
            network = network_of(self._model.diffusion_model)
            is_quantised = any(quantised.stored(w) is not w for w in network.parameters())
            try:
                self._model_plans[plan] = ModelPlan(network, plan)
                for rank in range(plan.tp) if is_quantised else ():
                    for (layer, name), cut in sharding_for(network, plan, rank).specs.items():
                        quantised.check_cut(name, getattr(layer, name), cut)
            except ValueError:
                self._model_plans[plan] = None
        return self._model_plans[plan]


def _takes(model_plan: ModelPlan, shape: Sequence[int]) -> bool:
    try:
        model_plan.check_latent(shape)
    except ValueError:
        return False
    return True
