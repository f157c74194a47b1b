"""Stands in for a denoiser's innermost forward, and has the workers run it."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from comfy.model_base import BaseModel
from torch import Tensor

from ...parallel_core import nested
from ...parallel_core.comfyui.loader import Loaded, seam_of
from ...parallel_core.comfyui.setup import quantises_attention
from ...parallel_core.comfyui.source import Source
from ...parallel_core.comfyui.trace import model_plans_of
from ...parallel_core.comm.downloads import upload
from ...parallel_core.engine.model_plan import ModelPlan
from ...parallel_core.nested import Inputs
from ...parallel_core.plan import Plan
from ...parallel_core.runtime.host.pool import WorkerError
from ...parallel_core.runtime.host.prover import Prover
from ...parallel_core.runtime.job import ControlNetSpec, Job
from ...parallel_core.runtime.payloads import MethodCall
from . import controlnet, refusals
from .auto_plan import AutoPlanner
from .budget import Budget, is_packed
from .capture_inputs import step_from_call, step_from_conds
from .comfy_types import CondsByPrompt, Options, StepConds
from .fallback import Fallback
from .fewer_ranks import fitted_to
from .file_weights import WeightChecks
from .host import HostServices
from .node_names import nodes_mentioning
from .outside_forward import redirect_methods
from .outside_run import call_method_outside_run, call_outside_run, may_be_partial
from .patch_pickling import register_host_layers
from .policy_inference import PolicyInference
from .replacement_finder import ReplacementFinder
from .reservation import LastStateBytes
from .run import LoadedClone, Run
from .run_tracking import tracking_call
from .shown_dtypes import show_dtypes
from .stock_reports import timing_step
from .work_facts import WorkDescriber
from .write_guard import WriteGuard

_model_ids = itertools.count()


class RemoteDenoiser:
    """The host's side of one loaded model. All clones of its patcher share it.

    It lives as long as ComfyUI's `BaseModel`, and keeps only what lasts that long. All else is in
    `run`. It holds the model weakly, because a cycle would keep the workers' memory until a full
    garbage collection.
    """

    def __init__(self, loaded: Loaded, source: Source, host: HostServices) -> None:
        base_model = loaded.patcher.model
        denoiser = base_model.diffusion_model
        self.host, self.model_id, self.dtypes = host, next(_model_ids), loaded.dtypes
        dtype, cast = denoiser.dtype, base_model.manual_cast_dtype
        self.source = replace(source, dtype=dtype, cast=cast, settled=True, stamp=loaded.stamp)
        self.weights = WeightChecks(loaded, self.source)
        self.run: Run | None = None
        self.model_plans = model_plans_of(denoiser)
        is_quantised = quantises_attention(host.comfy.describe()["flags"])
        self.prover = Prover(self.model_plans.network, host.session, host.verdicts, is_quantised)
        self.planner = AutoPlanner(base_model, loaded.dtypes, host, self.model_plans, is_quantised)
        self.work = WorkDescriber(base_model, self.prover)
        self.inference = PolicyInference(denoiser, self.model_plans, self.planner)
        self.last_state_bytes: LastStateBytes = {}
        self._base_model = weakref.ref(base_model)
        self._clone: LoadedClone | None = None
        self.is_loaded = False  # If not, a stock model would have no LoRAs and no object patches.
        self.fallback = Fallback(self, base_model)

        self._seam = seam = seam_of(denoiser)
        self._signature = nested.signature_of(denoiser, seam)
        setattr(denoiser, seam, self._forward)
        object_patches: dict[str, object] = {}
        redirect_methods(denoiser, self._call_method, self.fallback, object_patches)
        show_dtypes(denoiser, loaded.dtypes)
        vars(denoiser)["_call_impl"] = self._call  # Torch runs the hooks and the forward in this.
        weights = self.fallback.weights
        self.write_guard = WriteGuard(denoiser, loaded.read_only, lambda: weights.are_real)
        self.replacements = ReplacementFinder(denoiser, object_patches)
        # The workers' model has these alterations too, since the same loader builds it.
        self.alterations_at_load = refusals.alterations(denoiser)
        register_host_layers(base_model)
        base_model.memory_required = self._memory_required
        weakref.finalize(base_model, host.session.discard, self.model_id).atexit = False

    @property
    def clone(self) -> LoadedClone:
        """What the patcher that ComfyUI loaded last asks for."""
        if self._clone is None:
            raise RuntimeError("A Distri model was called before ComfyUI loaded it. Use a sampler.")
        return self.fallback.limited(self._clone)

    def use_clone(self, clone: LoadedClone) -> None:
        """Calls follow `clone` from now on, as a stock model has the patches last loaded."""
        self._clone, self.is_loaded = clone, True
        if self.run:
            self.run.use_clone(self._fitted(self.clone, self.run.latent_shape))

    def model_plan(self, plan: Plan) -> ModelPlan:
        """Raises a ValueError if the model cannot be split by `plan`, as far as is known yet."""
        return self.model_plans.checked(self.inference.as_far_as_known(plan))

    def budget(self, job: Job, latent_shape: Sequence[int], conds: CondsByPrompt) -> Budget:
        return Budget(self._model, self.model_plan(job.plan), job, latent_shape, conds)

    def check_unaltered(self) -> None:
        """Raises a ValueError if a node has changed the host's layers since they were loaded."""
        self.replacements.check_layers()
        self.weights.check()

    def open_run(
        self,
        latent_shape: Sequence[int],
        conds: CondsByPrompt,
        controlnets: tuple[ControlNetSpec, ...] = (),
    ) -> Run:
        """Make the run that serves all calls until `end_run`. The caller then begins it."""
        self.drop_run()
        if not self.inference.is_needed(self.clone.job.plan, self.clone.auto is not None):
            self.inference.set_aside()
        clone = self._fitted(self.clone, latent_shape)
        self.run = Run(self.host, self, clone, latent_shape, conds, controlnets)
        return self.run

    def drop_run(self) -> None:
        """Close the open run, if there is one, without a request to the workers."""
        run, self.run = self.run, None
        self.inference.end_run()
        self.replacements.end_run()
        if run:
            run.close()

    def end_run(self) -> None:
        """Close the open run, and tell the workers, which may also have had calls outside a run."""
        self.drop_run()
        try:
            self._finish_in_workers()
        finally:
            self.fallback.end()
            self.write_guard.turn_on()

    def leave_workers(self) -> None:
        """Close the open run and free the workers' memory, so that ComfyUI can go on with it."""
        session = self.host.session
        self.drop_run()
        if not session.job or session.job.model_id == self.model_id:  # A guider may have two.
            self._finish_in_workers()
        with session.status.holding_back_errors():
            session.release(self.model_id)

    def evaluate(
        self,
        stock: Callable[..., list[Tensor]],
        model: BaseModel,
        conds: StepConds,
        x: Tensor,
        sigma: Tensor,
        model_options: Options,
        *more: object,
    ) -> list[Tensor]:
        """Evaluate a step's prompts, in place of `stock`, which is ComfyUI's `_calc_cond_batch`."""

        def evaluate_prompts(chosen: StepConds) -> list[Tensor]:
            return stock(model, chosen, x, sigma, model_options, *more)

        def plan() -> None:
            if (run := self.run) and run.awaits_first_step:
                step = step_from_conds(model, conds, x, sigma, model_options, run.conds)
                if step:
                    run.plan(step)

        def in_workers() -> list[Tensor]:
            if self.run:
                self.run.comparisons.note_step(conds, x, model_options)
            # The plan decides how ComfyUI batches the prompts, so it must come before that.
            if self.run and self.run.awaits_first_step:
                self.fallback.attempt(plan, lambda: None)
            if self.run is None:
                return evaluate_prompts(conds)
            return self.run.evaluate(evaluate_prompts, conds, x, sigma, model_options)

        status = self.host.session.status
        with status.noting_errors(), timing_step(status, sigma, model_options):
            return self.fallback.evaluate(in_workers, partial(evaluate_prompts, conds))

    @property
    def _model(self) -> BaseModel:
        return self._base_model()

    def _fitted(self, clone: LoadedClone, latent_shape: Sequence[int]) -> LoadedClone:
        """Return `clone`, on fewer ranks if the run's latent is too small for its plan."""
        if is_packed(self._model, latent_shape):  # Each call checks its own video.
            return clone
        job, warning = fitted_to(latent_shape, clone.job, self.model_plan)
        return replace(clone, job=job, warnings=(*clone.warnings, warning)) if warning else clone

    def _finish_in_workers(self) -> None:
        """Under Auto, a worker that fails after its last call costs only its report."""
        session = self.host.session
        if not self.fallback.is_allowed:
            return session.finish()
        with suppress(WorkerError), session.status.holding_back_errors():
            session.finish()

    def _call(self, *args: object, **kwargs: object) -> object:
        """Begin a call of the denoiser. Nodes before ours may have changed the loader's for it."""
        denoiser = self.fallback.weights.layers[""]
        call = partial(type(denoiser)._call_impl, denoiser)

        def in_comfyui() -> object:
            in_host, named = _with_residuals_in_host(args, kwargs)
            with self.fallback.calling_in_comfyui():
                return call(*in_host, **named)

        self.fallback.check_stock_model()
        with self.write_guard.lifted():  # It is on if a node calls the model without a sampler.
            # The checks at the seam refuse such a change, and then the whole call is made again.
            if self.fallback.has_changes_around_seam():
                return self.fallback.attempt(partial(call, *args, **kwargs), in_comfyui)
            return call(*args, **kwargs)

    def _forward(self, *args: object, **kwargs: object) -> object:
        inputs = nested.name_arguments(self._signature, args, kwargs)
        at_seam = vars(self._model.diffusion_model).get(self._seam)
        tracking = tracking_call(self.host.session.status, Path(self.source.path).name)
        with nullcontext() if self.fallback.is_in_comfyui else tracking:
            return self.fallback.attempt(
                partial(self._forward_in_workers, inputs),
                partial(self._forward_in_comfyui, args, kwargs, at_seam),
            )

    def _forward_in_comfyui(
        self, args: Sequence[object], kwargs: Inputs, at_seam: object
    ) -> object:
        """`at_seam` is what ComfyUI has called on its way here."""
        denoiser = self._model.diffusion_model
        args, kwargs = _with_residuals_in_host(args, kwargs)
        with self.fallback.calling_in_comfyui():
            # A node's replacement may have come into force only now, with the load or the join.
            if (replacement := vars(denoiser).get(self._seam)) is not at_seam:
                return replacement(*args, **kwargs)
            return getattr(type(denoiser), self._seam)(denoiser, *args, **kwargs)

    def _forward_in_workers(self, inputs: Inputs) -> object:
        run = self.run
        if run and run.awaits_first_step:  # This sampler calls the model without `evaluate`.
            run.comparisons.note_call(inputs)
            run.plan(step_from_call(inputs))
        inputs = controlnet.with_deferred_arguments(inputs)
        if run:
            output = run.call(inputs)
        else:
            job = self.replacements.added_to(self.clone.job)
            output = call_outside_run(self.host.session, self, job, inputs)
        device = nested.tensors(inputs)[0].device
        return nested.map_tensors(lambda tensor: upload(tensor, device), output)

    def _call_method(self, call: MethodCall) -> object:
        """Have the workers run a method that uses weights outside the forward."""
        path, _, name = call["path"].rpartition(".")
        layer = self._model.diffusion_model.get_submodule(path)
        self.replacements.include_method(layer, name)
        if not self.run:
            return call_method_outside_run(self, layer, call)
        if may_be_partial(self, self.run.job, layer, path):
            refuse = refusals.refuse_under_any_plan if "." in path else refusals.refuse
            refuse(
                f"a call of {call['path']} by {nodes_mentioning('diffusion_model')} while it "
                "samples, as the workers may hold only a part of that layer"
            )
        return self.run.call_method(call)

    def _memory_required(self, input_shape: Sequence[int], **conds: object) -> float:
        """Replaces `BaseModel.memory_required`."""
        if self.fallback.is_in_comfyui:
            return type(self._model).memory_required(self._model, input_shape, **conds)
        if self.run is None:
            return 0  # The host runs no layer, and a run frees memory for the workers by itself.
        return self.run.memory_required(input_shape, **conds)


def _with_residuals_in_host(args: Sequence[object], kwargs: Inputs) -> tuple[list[object], Inputs]:
    named = {name: controlnet.residuals_in_host(value) for name, value in kwargs.items()}
    return list(map(controlnet.residuals_in_host, args)), named
