"""Stands in for a denoiser's innermost forward, and has the workers run it."""

import inspect
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...parallel_core import nested
from ...parallel_core.caching.decision import warn_if_short
from ...parallel_core.comfyui.loader import Loaded, seam_of
from ...parallel_core.comfyui.source import Source
from ...parallel_core.comfyui.trace import model_plans_of
from ...parallel_core.engine.model_plan import ModelPlan
from ...parallel_core.env import memory_limit
from ...parallel_core.hardware.memory import total_bytes
from ...parallel_core.layers.branch_state import StepInfo
from ...parallel_core.overrides import Overrides
from ...parallel_core.plan import Plan, describe
from ...parallel_core.planning.machine import Machine
from ...parallel_core.planning.memory import StateBytes, check_state_fits
from ...parallel_core.runtime.job import ControlNetSpec, Job
from . import controlnet, hook_loras, refusals
from .auto_plan import Auto, AutoPlanner, Step
from .budget import Budget
from .calls import Calls
from .capture_inputs import first_call
from .comfy_adapter import show_line
from .host import HostServices
from .patch_pickling import note_layers

_model_ids = itertools.count()


@dataclass
class _Run:
    latent_shape: tuple[int, ...]
    conds: dict[str, Any]
    budget: Budget
    calls: Calls
    machine: Machine | None = None  # until the first step has been shown to the planner
    chosen: dict[str, Any] = field(default_factory=dict)  # what the run changes in the job
    is_started: bool = False
    was_called: bool = False
    is_new: bool = True  # to the count of its branches
    provided: float = 0  # bytes that were set aside for what is kept between steps
    room: float = 0  # that there is for it
    hooks: Hashable = ()  # of the next call
    hooked: dict[Hashable, Job] = field(default_factory=dict)


class RemoteDenoiser:
    """One for each loaded model, shared by all clones of its patcher.

    It holds the model weakly. A cycle would keep the workers' memory until a full collection.
    """

    def __init__(self, loaded: Loaded, source: Source, host: HostServices) -> None:
        self.host = host
        base_model = loaded.patcher.model
        denoiser = base_model.diffusion_model
        self.model_id, self.dtypes = next(_model_ids), loaded.dtypes
        self.source = replace(
            source, dtype=denoiser.dtype, cast=base_model.manual_cast_dtype, settled=True
        )
        self.for_the_run = Overrides()  # on the host's model
        self._base_model = weakref.ref(base_model)
        self._model_plans = model_plans_of(denoiser)
        self._job: Job | None = None
        self._provided: dict[Hashable, float] = {}
        self._run: _Run | None = None
        self._planner = AutoPlanner(base_model, loaded.dtypes, host, self._model_plans)
        self._auto: Auto | None = None
        self._nodes: Sequence[str | None] = ()

        seam = seam_of(denoiser)
        self._signature = inspect.signature(getattr(denoiser, seam))
        setattr(denoiser, seam, self._forward)
        self.pristine = refusals.alterations(denoiser)
        note_layers(base_model)
        base_model.memory_required = self._memory_required
        weakref.finalize(base_model, self.host.session.discard, self.model_id).atexit = False

    @property
    def is_running(self) -> bool:
        return self._run is not None

    def model_plan(self, plan: Plan) -> ModelPlan:
        """Raises if the model cannot be split so."""
        return self._model_plans.checked(plan)

    def activate(self, job: Job, auto: Auto | None, nodes: Sequence[str | None]) -> None:
        """Calls use this job from now on, as a stock model uses the last patches loaded."""
        self._job, self._auto, self._nodes = job, auto, nodes

    def use_hooks(self, patcher: Any, group: Any) -> None:
        if (run := self._run) and self._job:
            run.hooks = hook_loras.identity(group)
            if run.hooks and run.hooks not in run.hooked:
                run.hooked[run.hooks] = hook_loras.with_hooks(self._job, patcher, group)

    def begin_run(
        self,
        latent_shape: Sequence[int],
        conds: dict[str, Any],
        companions: Sequence[Any] = (),
        given: tuple[ControlNetSpec, ...] = (),
    ) -> None:
        """`companions` are the patchers that the host runs meanwhile; workers run the `given`."""
        self._run = None
        job = replace(self._active(), controls=given)
        self.model_plan(job.plan).check_latent(latent_shape)
        run = _Run(tuple(latent_shape), conds, *self._accounts(job, latent_shape, conds))
        run.chosen = {"controls": given}
        self.host.comfy.share_with(companions, run.budget.host_controlnet_bytes)
        run.machine = self._planner.machine_for(job, self._auto)
        # Otherwise the plan waits for the first step, which shows the work.
        if not self._auto and (job.plan.shares or not run.machine or run.machine.is_even):
            self._start(run, job)
        self._run = run

    def end_run(self) -> None:
        self._run = None
        self.for_the_run.undo()
        self.host.comfy.share_with()
        self.host.session.finish()

    def evaluate(self, stock: Callable[..., Any], *args: Any) -> Any:
        """All prompts of a step, which `stock` would evaluate one batch after another."""
        with self.host.session.status.noting_errors():
            if self._run and self._run.machine and (first := first_call(*args[:4])):
                inputs = nested.name_arguments(self._signature, *first[0])
                options, conds = args[4].get("transformer_options", {}), self._run.conds.values()
                guided = any(c.keys() & {"control", "gligen"} for row in conds for c in row or ())
                self._advise(self._run, Step(inputs, first[1], options, guided))
            if self._run is None:
                return stock(*args)
            with controlnet.deferring(args[1], args[4], job := self._active()):
                halves = self._run.calls.halves
                return stock(*args) if job.plan.cfg == 1 else halves.evaluate(stock, *args)

    def _accounts(
        self, job: Job, shape: Sequence[int], conds: dict[str, Any]
    ) -> tuple[Budget, Calls]:
        model_plan = self.model_plan(job.plan)
        return Budget(self._base_model(), model_plan, job, shape, conds), Calls(
            model_plan, self.host.session
        )

    def _start(self, run: _Run, job: Job) -> None:
        self.host.session.status.begin(job)
        show_line(self._nodes, f"{describe(job.plan)} on {', '.join(job.devices)}")
        self._provide(run, job, *run.budget.state_bytes(run.latent_shape))
        run.is_started = True

    def _advise(self, run: _Run, step: Step) -> None:
        job, machine, run.machine = self._active(), run.machine, None
        assert machine
        advice = self._planner.advise(job, self._auto, machine, run.budget, step)
        if advice and not run.is_started:
            run.chosen |= {"plan": advice.option.plan, "devices": advice.option.machine.names}
            job = self._active()
            run.budget, run.calls = self._accounts(job, run.latent_shape, run.conds)
        if not run.is_started:
            self._start(run, job)
        self.host.session.status.begin(job, advice)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = nested.name_arguments(self._signature, args, kwargs)
        options = inputs.get("transformer_options") or {}
        chunks = len(options.get("cond_or_uncond", [0]))
        if self._run and self._run.machine:  # a sampler that calls the model by itself
            batch = len(nested.tensors(inputs)[0])
            one = nested.take_samples(inputs, batch, range(max(batch // chunks, 1)))
            self._advise(self._run, Step(one | {"transformer_options": {}}, chunks, options))
        job = self._active()
        if isinstance(inputs.get("control"), controlnet.Deferred):
            inputs |= {"control": None, nested.CONTROLS: list(inputs["control"])}
        if self._run and not self._run.was_called:  # some packs alter a model only around a call
            refusals.check_unaltered(self._base_model(), self.pristine)
            self._run.was_called = True
        calls = (
            self._run.calls if self._run else Calls(self.model_plan(job.plan), self.host.session)
        )
        call, latent = calls.describe(job, inputs), nested.tensors(inputs)[0]
        if not call.unsplit:
            self._count_branch(latent.shape, call.step_info, chunks)
        return nested.map_tensors(lambda tensor: tensor.to(latent.device), calls.run(call, chunks))

    def _count_branch(self, shape: Sequence[int], step_info: StepInfo, chunks: int) -> None:
        """The first two steps show all that a run keeps."""
        run, plan = self._run, self._active().plan
        if run is None or step_info.step > 1 or not self.model_plan(plan).keeps_state:
            return
        if run.is_new and step_info.steps:
            warn_if_short(plan, step_info.steps)
        run.is_new = False
        kept = run.budget.record_call(shape, step_info, chunks)
        if sum(kept) > run.provided:
            self._provide(run, self._active(), *kept)
        check_state_fits(self.model_plan(plan), kept, run.room)

    def _provide(self, run: _Run, job: Job, stale: float, cached: float) -> None:
        """Have the workers ready, with room for those bytes if offload can make it."""
        # What not even an empty device could hold is refused before anything loads.
        empty = min(memory_limit(), *map(total_bytes, job.devices))
        check_state_fits(self.model_plan(job.plan), StateBytes(stale, cached), empty)
        # As much as the last run of this kind came to need, or weights would move twice in each.
        kind = (job.plan, run.latent_shape)
        run.provided = max(stale + cached, self._provided.get(kind, 0))
        self._provided = {kind: run.provided}
        self.host.session.prepare(job, run.budget.need(run.provided))
        run.room = self.host.session.room_to_keep()

    def _active(self) -> Job:
        if self._job is None:
            raise RuntimeError("A Distri model was called before ComfyUI loaded it. Use a sampler.")
        if (run := self._run) is None:
            return self._job
        return replace(run.hooked.get(run.hooks, self._job), **run.chosen)

    def _memory_required(self, input_shape: Sequence[int], **conds: Any) -> float:
        """ComfyUI batches cond with uncond if this fits in the host. What counts is the workers."""
        if self._run is None:
            return 0  # the host itself runs no layer, and `begin_run` makes room for a worker
        halves = self._active().plan.cfg
        if input_shape[0] <= halves * self._run.latent_shape[0]:
            return 0  # no worker gets more than one prompt, so running them apart saves nothing
        needed = self._run.budget.activations(input_shape, **conds) / halves
        return 0 if 1.5 * needed < self.host.session.spare_bytes() else float("inf")
