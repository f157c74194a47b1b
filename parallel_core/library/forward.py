"""What stands in for the `forward` of a model that `parallelize` has split."""

import inspect
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, update_wrapper
from typing import Any, NoReturn

import torch
from torch import nn

from .. import nested
from ..caching.decision import Agree
from ..caching.skipping import Phase
from ..comm.mesh import build_mesh
from ..engine.mode import ExecutionMode
from ..engine.model_plan import ModelPlan, sharding_for
from ..engine.split_model import SplitModel
from ..engine.techniques.feature_cache import describe_cache
from ..engine.techniques.technique import Forward
from ..hardware.memory import free_bytes
from ..layers.branch_state import Signature
from ..nested import Inputs
from ..overrides import Overrides
from ..plan import Plan, describe, split
from ..planning.memory import RankMemory, check_state_fits, footprint_of
from . import foreign_hooks, offload
from .runs import Runs
from .second_call import SecondCall, both_results
from .world import device_of, first_ranks_inputs

_OURS = "_distri_forward"
_END_OF_RUN = "_reset_stateful_cache"  # a pipeline calls it on each of its models as it returns
_ADDS_LAYERS = ("load_lora_adapter", "load_attn_procs")  # they would stop halfway, on a shape


class SplitForward:
    """Making one installs it."""

    def __init__(self, model: nn.Module, plan: Plan, resident_percent: int) -> None:
        self._forward: Callable[..., Any] = getattr(model, foreign_hooks.forward_name(model))
        update_wrapper(self, self._forward, updated=())  # pipelines inspect the signature
        self._model, self._plan = model, plan
        self._signature = inspect.signature(self._forward)
        self._mesh = mesh = build_mesh(plan)
        sharding_for(model, plan, mesh.tp.rank).cut_weights()
        self._offload = offload.Offload(model, resident_percent) if resident_percent < 100 else None
        self._runs, self._second = Runs(plan, mesh.world.rank == 0), SecondCall(model, mesh)
        self._fitting: set[Signature] = set()
        self._beneath = foreign_hooks.layer_offload(model.modules())
        self._was_called = False
        with _current(device_of(model)):
            self._wrap_layers()

        self._overrides = overrides = Overrides()
        overrides.set(model, _OURS, self)
        overrides.set(model, _END_OF_RUN, partial(self._end_run, getattr(model, _END_OF_RUN, None)))
        for name in _ADDS_LAYERS:
            if plan.tp > 1 and hasattr(model, name):
                overrides.set(model, name, partial(_only_for_others, getattr(model, name)))
        if self._beneath:  # it drops whatever wraps it when it hooks the model anew
            model.register_forward_hook(self._check_was_called)
        setattr(model, foreign_hooks.forward_name(model), self)

    @staticmethod
    def of(model: nn.Module) -> "SplitForward | None":
        return vars(model).get(_OURS)

    def check_removable(self) -> None:
        if self._plan.tp > 1:
            _refuse_cut()
        if name := self._beneath or foreign_hooks.layer_offload(self._model.modules()):
            raise foreign_hooks.disturbed(name)

    def remove(self) -> None:
        self._split.remove()
        if self._offload:
            self._offload.close()
        self._overrides.undo()
        setattr(self._model, foreign_hooks.forward_name(self._model), self._forward)

    @torch.no_grad()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._was_called = True
        inputs = nested.name_arguments(self._signature, args, kwargs)
        modules = list(self._model.modules())
        theirs = foreign_hooks.layer_offload(
            modules
        )  # it keeps the weights elsewhere between calls
        device = nested.tensors(inputs)[0].device if theirs else device_of(self._model)
        with _current(device):
            if self._mesh.world.size > 1:
                inputs = first_ranks_inputs(inputs, self._mesh.world, device)
            self._follow_the_model(modules, theirs)
            self._check(inputs)
            self._check_memory(inputs)
            return self._share(partial(nested.call_named, self._forward, len(args)), inputs)

    def _share(self, forward: Forward, inputs: Inputs) -> Any:
        halves, batch = self._mesh.cfg, len(nested.tensors(inputs)[0])
        run = partial(self._run, forward, halves.all_true)
        if halves.size == 1:
            return run(inputs)
        if batch > 1:
            shares = split(batch, halves.size)
            own = run(nested.take_samples(inputs, batch, shares[halves.rank]))
            sizes = [len(share) for share in shares]
            return nested.map_tensors(lambda part: halves.gather(part, 0, sizes), own)

        def on_both(inputs: Inputs) -> Any:
            own = run(inputs)  # what the halves have kept may differ, and their results must not
            return both_results(own, halves)[0] if self._split.model_plan.keeps_state else own

        # Two calls decide about their caches apart, as they would on one device.
        return self._second.run(inputs, on_both, partial(self._run, forward, bool))

    def _wrap_layers(self) -> None:
        if self._offload:
            self._offload.start(ModelPlan(self._model, self._plan))
        self._split = SplitModel(self._model, self._plan, self._mesh)
        self._modules = list(self._model.modules())

    def _follow_the_model(self, modules: list[nn.Module], theirs: str | None) -> None:
        """A LoRA brings convolutions that need halos, and weights that must stream."""
        if self._offload and theirs:
            offload.check(self._model, self._split.model_plan)
        if modules == self._modules and (not self._offload or self._offload.is_current()):
            return
        if self._plan.tp > 1 and not set(modules) <= set(self._modules):
            _refuse_cut()
        if name := self._beneath or theirs:
            raise foreign_hooks.disturbed(name)
        if self._offload:
            offload.check(self._model, self._split.model_plan)
        self._split.remove()
        if self._offload:
            self._offload.stop()
        self._second.forget()
        self._modules = []  # so that a refusal here is not forgotten
        self._wrap_layers()

    def _check(self, inputs: Inputs) -> None:
        model_plan = self._split.model_plan
        if self._plan.world_size == 1 and self._plan.cache == "none":
            return  # offload alone changes the effect of nothing
        if found := model_plan.obstacles(inputs):
            raise ValueError(
                f"The plan ({describe(self._plan)}) would change the effect of "
                f"{', '.join(found)}. Leave that out, or run this model unsplit."
            )
        model_plan.check_latent(nested.tensors(inputs)[0].shape)

    def _check_memory(self, inputs: Inputs) -> None:
        """Once for each size, before the batch is cut, so that all ranks refuse alike."""
        model_plan = self._split.model_plan
        if (
            not model_plan.keeps_state
            or (signature := self._split.signature(inputs)) in self._fitting
        ):
            return
        latent = nested.tensors(inputs)[0]
        shape = (math.ceil(len(latent) / self._plan.cfg), *latent.shape[1:])
        footprint = footprint_of(model_plan, shape, latent.itemsize)
        free = self._mesh.world.all_reduce_min(free_bytes(latent.device))
        check_state_fits(model_plan, RankMemory(footprint, self._plan).state(), free)
        self._fitting.add(signature)

    def _run(self, forward: Forward, agree: Agree, inputs: Inputs) -> Any:
        if self._offload and self._offload.streamer:
            self._offload.streamer.refresh()  # fusing a LoRA writes to the weights, with no sign
        run = partial(self._run_way, forward, self._with_own_residuals(inputs))
        policy = self._split.model_plan.policy
        if not (policy and self._split.model_plan.keeps_state):
            return run(ExecutionMode())
        try:
            mode = self._split.decide(
                self._runs.locate(inputs, policy.residuals), inputs, run, agree
            )
            if self._plan.cache != "none":
                self._runs.count(
                    describe_cache(self._split.model_plan, inputs), mode.phase is Phase.SKIP
                )
            return run(mode)
        except BaseException:
            self._split.forget()  # a history is half written
            raise

    def _with_own_residuals(self, inputs: Inputs) -> Inputs:
        """The engine takes a UNet's residuals cut, as a host sends each rank only its own."""
        model_plan = self._split.model_plan
        if not model_plan.banding:
            return inputs
        bands = model_plan.bands(nested.tensors(inputs)[0].shape, self._mesh.tokens.rank)
        spatial = {name: inputs[name] for name in model_plan.residuals if name in inputs}
        return inputs | nested.map_tensors(bands.cut, spatial)

    def _run_way(self, forward: Forward, inputs: Inputs, mode: ExecutionMode) -> Any:
        # A probe leaves the forward early, before an older diffusers has undone a LoRA's scale.
        layers: list[Any] = self._modules if mode.phase is Phase.PROBE else []
        scales = [(m.scaling, dict(m.scaling)) for m in layers if "lora_A" in m._modules]
        result = self._split.run(forward, inputs, mode)
        for scaling, before in scales:
            scaling.update(before)
        return result

    def _end_run(self, own: Callable[..., None] | None, *args: Any, **kwargs: Any) -> None:
        self._runs.end()
        self._second.forget()
        if own:
            own(*args, **kwargs)

    def _check_was_called(self, *_: Any) -> None:
        was_called, self._was_called = self._was_called, False
        if self._beneath and not was_called:
            raise foreign_hooks.disturbed(self._beneath)


def _current(device: torch.device) -> AbstractContextManager[Any]:
    """Streams and events belong to the current card."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _only_for_others(load: Callable[..., Any], weights: Any = None, *a: Any, **k: Any) -> Any:
    """A pipeline also brings a LoRA here that is for its text encoder alone."""
    prefix = k.get("prefix")
    if not (prefix and isinstance(weights, dict)) or any(n.startswith(prefix) for n in weights):
        _refuse_cut()
    return load(weights, *a, **k)


def _refuse_cut() -> NoReturn:
    raise ValueError(
        "This model's weights are already cut by tensor parallel, so its plan and layers "
        "cannot change. Load it again, and add LoRAs or fuse before parallelize."
    )
