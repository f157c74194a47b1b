"""What stands in for the `forward` of a model that `parallelize` has split."""

import inspect
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import NoReturn

import torch
from torch import nn

from .. import nested
from ..caching.decision import Agree, warn_if_short
from ..comm.backends import breaks_for, gpu_backend
from ..comm.mesh import build_mesh
from ..engine.engine import Engine
from ..engine.model_plan import ModelPlan, sharding_for
from ..nested import Inputs
from ..overrides import Overrides
from ..plan import Plan, describe, split
from . import foreign_hooks, offload
from .batch_parallel import BatchParallel
from .batch_proof import BatchProof
from .graphs import GraphGate
from .runs import Runs
from .second_call import SecondCall, both_results
from .state_check import StateCheck
from .world import device_of, first_ranks_inputs, mesh_backend

_OURS = "_distri_forward"
_END_OF_RUN = "_reset_stateful_cache"  # A pipeline calls this on each of its models as it returns.
# On cut weights these methods would stop halfway, at a shape that does not match.
_ADDS_LAYERS = ("load_lora_adapter", "load_attn_procs")

log = logging.getLogger("distri")


@dataclass
class _ScriptModel:
    """The script's model as the engine's `Denoiser`, which takes all arguments by name."""

    network: nn.Module
    own_forward: Callable[..., object]
    is_probed: bool  # True if a feature cache may leave the forward early.
    positional: int = 0  # How many arguments the present call has passed by position.

    def forward(self, inputs: Inputs) -> object:
        if not self.is_probed:
            return nested.call_named(self.own_forward, self.positional, inputs)
        lora_layers = [layer for layer in self.network.modules() if "lora_A" in layer._modules]
        scales = [(vars(layer)["scaling"], dict(vars(layer)["scaling"])) for layer in lora_layers]
        try:
            return nested.call_named(self.own_forward, self.positional, inputs)
        except Exception:
            # A probe leaves by an exception, before an older diffusers has undone a LoRA's scale.
            for scaling, before in scales:
                scaling.update(before)
            raise


class SplitForward:
    """The library's front end to the engine. Making one installs it as the model's `forward`.

    It does what a host and its workers would: it shares rank 0's inputs, divides the batch among
    the replicas, and owns the weights' shards and offload. Each rank of a script has one, until
    `parallelize` replaces the plan.
    """

    def __init__(
        self, model: nn.Module, plan: Plan, resident_percent: int, may_capture: bool
    ) -> None:
        """`may_capture` must be the same on all ranks, and says whether all of them have a GPU."""
        forward = getattr(model, foreign_hooks.forward_name(model))
        update_wrapper(self, forward, updated=())  # Pipelines inspect the signature.
        self._model, self._plan, self._may_capture = model, plan, may_capture
        self._denoiser = _ScriptModel(model, forward, is_probed=plan.cache != "none")
        self._signature = inspect.signature(forward)
        breaks, backend = None, mesh_backend() if plan.world_size > 1 else None
        if may_capture and plan.world_size > 1:  # The model may come to its GPU only later.
            breaks = breaks_for(backend or gpu_backend(), torch.device("cuda"))
        self._mesh = mesh = build_mesh(plan, breaks, backend=backend)
        sharding_for(model, plan, mesh.tp.rank).cut_weights()
        self._offload = offload.Offload(model, resident_percent) if resident_percent < 100 else None
        self._runs, self._second = Runs(), SecondCall(model, mesh)
        self._batch_parallel = BatchParallel(plan, mesh, self._run)
        self._batch_proof = BatchProof(self._denoiser, plan, mesh.world)
        self._state_check = StateCheck(mesh.world)
        self._logged_run = -1
        # The name of an offload of diffusers' that was there first, and lies inside our wrappers.
        self._inner_offload = foreign_hooks.layer_offload(model.modules())
        self._was_called = False
        with _on_device(device_of(model)):
            self._start_engine()

        self._overrides = overrides = Overrides()
        overrides.set(model, _OURS, self)
        overrides.set(model, _END_OF_RUN, partial(self._end_run, getattr(model, _END_OF_RUN, None)))
        if may_capture:
            overrides.set(model, "_apply", partial(self._move, model._apply))
        for name in _ADDS_LAYERS:
            if plan.tp > 1 and hasattr(model, name):
                overrides.set(model, name, partial(_only_for_others, getattr(model, name)))
        if self._inner_offload:  # When it hooks the model anew, it drops whatever wraps it.
            model.register_forward_hook(self._check_was_called)
        setattr(model, foreign_hooks.forward_name(model), self)

    @staticmethod
    def of(model: nn.Module) -> "SplitForward | None":
        return vars(model).get(_OURS)

    def check_removable(self) -> None:
        if self._plan.tp > 1:
            _refuse_cut()
        if name := self._inner_offload or foreign_hooks.layer_offload(self._model.modules()):
            raise foreign_hooks.disturbed(name)

    def remove(self) -> None:
        self._engine.close()
        if self._offload:
            self._offload.close()
        self._overrides.undo()
        setattr(self._model, foreign_hooks.forward_name(self._model), self._denoiser.own_forward)

    @torch.no_grad()
    def __call__(self, *args: object, **kwargs: object) -> object:
        self._was_called = True
        inputs = nested.name_arguments(self._signature, args, kwargs)
        self._denoiser.positional = len(args)
        modules = list(self._model.modules())
        # Such an offload keeps the weights off the device between calls.
        foreign_offload = foreign_hooks.layer_offload(modules)
        foreign_hooks.check_micro_batches(self._plan, foreign_offload)
        device = nested.tensors(inputs)[0].device if foreign_offload else device_of(self._model)
        with _on_device(device):
            if self._mesh.world.size > 1:
                inputs = first_ranks_inputs(inputs, self._mesh, device)
            self._follow_the_model(modules, foreign_offload)
            self._check(inputs)
            self._state_check.check_call(self._engine, inputs)
            if self._offload and self._offload.streamer:
                self._offload.streamer.refresh()  # Fusing a LoRA writes to weights, with no sign.
            self._batch_proof.require(self._engine, inputs)
            if self._may_capture:
                self._graphs.prepare(inputs, device)
            return self._split_batch(inputs)

    def _split_batch(self, inputs: Inputs) -> object:
        """CFG parallel, around batch parallel. With no host, an all-gather joins the halves."""
        cfg, batch = self._mesh.cfg, len(nested.tensors(inputs)[0])
        run = partial(self._batch_parallel.run, cfg.all_true)
        if cfg.size == 1:
            return run(inputs)
        if batch > 1:
            parts = split(batch, cfg.size)
            own = run(nested.take_samples(inputs, batch, parts[cfg.rank]))
            sizes = [len(part) for part in parts]
            return nested.map_tensors(lambda part: cfg.gather(part, 0, sizes), own)

        def on_both_halves(inputs: Inputs) -> object:
            own = run(inputs)
            # What the two halves have kept may differ, and their results must not.
            return both_results(own, cfg)[0] if self._engine.model_plan.keeps_state else own

        # Two different calls each decide about their own cache, as they would on one device.
        return self._second.run(inputs, on_both_halves, partial(self._batch_parallel.run, bool))

    def _run(self, agree: Agree, inputs: Inputs) -> object:
        """Run one call in this rank's replica. The caller owns the result."""
        model_plan = self._engine.model_plan
        try:
            if model_plan.keeps_state:
                self._runs.locate(inputs, model_plan.residuals)
                self._state_check.check_branch(self._engine, inputs, self._runs.last)
            output = self._engine.call(self._with_own_residuals(inputs), self._runs.last, agree)
        except BaseException:
            self._engine.forget()
            self._graphs.close("a call has failed")
            raise
        if self._runs.last.steps:
            self._log_cache()
        if self._may_capture:
            self._graphs.log_reason()
        # The next replay would overwrite a graph's result.
        return nested.map_tensors(torch.clone, output) if self._graphs.is_open else output

    def _with_own_residuals(self, inputs: Inputs) -> Inputs:
        """The engine takes a UNet's residuals cut, as a host sends each rank only its own."""
        model_plan = self._engine.model_plan
        if not model_plan.banding:
            return inputs
        bands = model_plan.bands(nested.tensors(inputs)[0].shape, self._mesh.tokens.rank)
        spatial = {name: inputs[name] for name in model_plan.residuals if name in inputs}
        return inputs | nested.map_tensors(bands.cut, spatial)

    def _start_engine(self) -> None:
        model, modules = self._model, list(self._model.modules())
        # This is asked first, since our own wrappers will hide the script's.
        obstacle = foreign_hooks.replaced_forward(model, self._denoiser.own_forward)
        if self._offload:
            self._offload.start(ModelPlan(model, self._plan))
            obstacle = "weights are streamed"
        self._engine = Engine(self._denoiser, self._plan, self._mesh, device_of(model))
        self._graphs = GraphGate(self._engine, self._mesh, modules, obstacle)
        self._graphs.close("not every rank has a GPU")  # Only `prepare` turns graphs on.
        self._modules = modules

    def _follow_the_model(self, modules: list[nn.Module], foreign_offload: str | None) -> None:
        """Wrap the model anew if it has other layers, as a LoRA's need halos and must stream."""
        if self._offload and foreign_offload:
            offload.check(self._model, self._engine.model_plan)
        if modules == self._modules and (not self._offload or self._offload.is_current()):
            return
        if self._plan.tp > 1 and not set(modules) <= set(self._modules):
            _refuse_cut()
        if name := self._inner_offload or foreign_offload:
            raise foreign_hooks.disturbed(name)
        if self._offload:
            offload.check(self._model, self._engine.model_plan)
        self._engine.close()
        if self._offload:
            self._offload.stop()
        self._second.forget()
        self._modules = []  # If the new engine is refused, the next call must be refused too.
        self._start_engine()

    def _check(self, inputs: Inputs) -> None:
        model_plan = self._engine.model_plan
        if self._plan.world_size == 1 and self._plan.cache == "none":
            return  # Offload and compiling work with every feature of a call.
        if found := model_plan.obstacles(inputs):
            raise ValueError(
                f"The plan ({describe(self._plan)}) would change the effect of "
                f"{', '.join(found)}. Leave that out, or run this model unsplit."
            )
        model_plan.check_latent(nested.tensors(inputs)[0].shape)

    def _log_cache(self) -> None:
        """Log the feature cache's skips once in a run: at its last step, or else at its end."""
        last = self._runs.last
        if last.run == self._logged_run:
            return
        self._logged_run = last.run
        summary = self._engine.report()["cache"]
        if summary and last.step >= 0 and self._mesh.world.rank == 0:
            log.info("Distri: %s", summary)
            warn_if_short(self._plan, last.step + 1)

    def _end_run(self, own: Callable[..., None] | None, *args: object, **kwargs: object) -> None:
        self._log_cache()
        self._runs.end()
        self._second.forget()
        if own:
            own(*args, **kwargs)

    def _move(self, apply: Callable[..., nn.Module], *args: object, **kwargs: object) -> nn.Module:
        """`to`, `cuda` and `half` all end here. A model that leaves its GPU must free it."""
        self._graphs.close("the model has moved")
        return apply(*args, **kwargs)

    def _check_was_called(self, *_: object) -> None:
        was_called, self._was_called = self._was_called, False
        if self._inner_offload and not was_called:
            raise foreign_hooks.disturbed(self._inner_offload)


def _on_device(device: torch.device) -> AbstractContextManager[object]:
    """Make a GPU the current one, to which new streams and events belong."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _only_for_others(
    load: Callable[..., object], weights: object = None, *args: object, **kwargs: object
) -> object:
    """Refuse a LoRA, unless it is for a text encoder alone. A pipeline brings those here too."""
    prefix = kwargs.get("prefix")
    if not (prefix and isinstance(weights, dict)) or any(n.startswith(prefix) for n in weights):
        _refuse_cut()
    return load(weights, *args, **kwargs)


def _refuse_cut() -> NoReturn:
    raise ValueError(
        "This model's weights are already cut by tensor parallel, so its plan and layers "
        "cannot change. Load it again, and add LoRAs or fuse before parallelize."
    )
