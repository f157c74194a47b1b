"""Hands a UNet's ControlNets to the workers, which split them like the UNet.

ComfyUI still schedules each ControlNet and prepares its arguments. In place of the residuals, the
denoiser's call then holds those arguments.
"""

import itertools
import logging
import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import comfy.model_management
import torch
from comfy.controlnet import ControlBase, ControlNet, StrengthType
from comfy.model_patcher import ModelPatcher
from torch import nn

from ...parallel_core import nested
from ...parallel_core.comfyui.controlnet import Config, config_of
from ...parallel_core.env import memory_limit
from ...parallel_core.hardware.devices import machine_of
from ...parallel_core.hardware.memory import total_bytes
from ...parallel_core.nested import Inputs
from ...parallel_core.overrides import Overrides
from ...parallel_core.runtime.job import ControlNetSpec, Job
from . import refusals
from .comfy_types import Cond, Options

log = logging.getLogger("distri")


class _Description(NamedTuple):
    number: int  # The workers know the network by this.
    config: Config  # This is empty if the workers cannot rebuild the network.


_MODEL_WRAPPER_OPTIONS = ("model_function_wrapper", "sampler_calc_cond_batch_function")
_numbers = itertools.count()
_descriptions: WeakKeyDictionary[nn.Module, _Description] = WeakKeyDictionary()


class _DeferredChain(list[Inputs]):
    """The arguments of a chain's ControlNets, in the order in which their residuals add up."""


class _ArgumentRecorder:
    """Replaces a ControlNet's network for one step, and returns its arguments as its output."""

    def __init__(self, controlnet: ControlNet, number: int | None) -> None:
        self.dtype = controlnet.control_model.dtype
        self._identity = {"number": number, "strength": controlnet.strength}

    def __call__(self, **arguments: object) -> Inputs:
        return arguments | self._identity


def controlnets_of(rows: Iterable[list[Cond] | None]) -> list[ControlBase]:
    """The ControlNets of all those conditionings, with the ones chained to them, each once."""

    def chain(controlnet: ControlBase | None) -> Iterator[ControlBase]:
        while controlnet is not None:
            yield controlnet
            controlnet = controlnet.previous_controlnet

    found = (c for row in rows for cond in row or () for c in chain(cond.get("control")))
    return list(dict.fromkeys(found))


def specs_for_workers(
    controlnets: Sequence[ControlBase],
    model_options: Options,
    devices: Sequence[str],
    dtype: torch.dtype | None,
) -> tuple[ControlNetSpec, ...]:
    """Describe all of a run's ControlNets to the workers, or none, and then log the reason."""
    obstacles = filter(None, (_obstacle(controlnet, dtype) for controlnet in controlnets))
    reason = _obstacle_in_run(devices, model_options) or next(obstacles, None)
    if not reason:
        networks = dict.fromkeys(controlnet.control_model for controlnet in controlnets)
        specs = tuple(map(_spec_of, networks))
        # Workers cannot offload a ControlNet, while ComfyUI can keep a part of one in RAM.
        smallest_device = min(memory_limit(), *map(total_bytes, devices))
        if 3 * sum(spec.nbytes for spec in specs) <= smallest_device:
            return specs
        reason = "they would take over a third of a worker's memory"
    log.info("Distri: ControlNets run in ComfyUI, on one card, because %s", reason)
    return ()


def leaving_unloaded(controlnets: Sequence[ControlBase]) -> Overrides:
    """A context in which ComfyUI loads the models of a run, less these ControlNets."""
    overrides = Overrides()
    for controlnet in controlnets:
        overrides.set(controlnet, "get_models", list)
    return overrides


def load_on_demand(controlnets: Sequence[ControlNet], overrides: Overrides) -> None:
    """Load a ControlNet in the host after all, if code such as a sampler calls it there."""
    patchers = {c.control_model: c.control_model_wrapped for c in controlnets}
    for network, patcher in patchers.items():
        if not network._forward_pre_hooks:  # The run of a guider's other model may have set it.
            hooks = OrderedDict({refusals.OUR_HOOK: partial(_load_in_host, patcher)})
            overrides.set(network, "_forward_pre_hooks", hooks)


def deferring(rows: Iterable[list[Cond] | None], model_options: Options, job: Job) -> Overrides:
    """A context in which a step's ControlNets give their arguments in place of their residuals.

    It changes nothing unless the workers hold every ControlNet of the step.
    """
    overrides = Overrides()
    if not job.controlnets or _obstacle_in_run(job.devices, model_options):
        return overrides
    controlnets = controlnets_of(rows)
    numbers = [_number_of(controlnet) for controlnet in controlnets]
    if set(numbers) <= {spec.number for spec in job.controlnets}:
        for controlnet, number in zip(controlnets, numbers, strict=True):
            overrides.set(controlnet, "control_model", _ArgumentRecorder(controlnet, number))
            overrides.set(controlnet, "control_merge", _append_to_chain)
    return overrides


def with_deferred_arguments(inputs: Inputs) -> Inputs:
    """Move what `deferring` has left in the `control` argument to where the workers look for it."""
    if isinstance(inputs.get("control"), _DeferredChain):
        return inputs | {"control": None, nested.CONTROLNETS: list(inputs["control"])}
    return inputs


def _append_to_chain(
    arguments: Inputs, earlier: _DeferredChain | None, output_dtype: torch.dtype | None
) -> _DeferredChain:
    """Replaces `ControlBase.control_merge`, which would add the residuals."""
    return _DeferredChain([*(earlier or ()), arguments])


def _spec_of(network: nn.Module) -> ControlNetSpec:
    weights: dict[str, torch.Tensor] = dict(network.named_parameters())
    dtype = network.dtype
    assert isinstance(dtype, torch.dtype)
    nbytes = sum(weight.numel() for weight in weights.values()) * dtype.itemsize
    return ControlNetSpec(*_descriptions[network], weights, nbytes)


def _load_in_host(patcher: ModelPatcher, *_: object) -> None:
    if patcher not in comfy.model_management.loaded_models():
        comfy.model_management.load_models_gpu([patcher])


def _is_plain(controlnet: ControlBase) -> bool:
    return (
        type(controlnet) is ControlNet
        and "get_control" not in vars(controlnet)
        and controlnet.strength_type is StrengthType.CONSTANT
    )


def _number_of(controlnet: ControlBase) -> int | None:
    if _is_plain(controlnet) and controlnet.control_model in _descriptions:
        return _descriptions[controlnet.control_model].number
    return None


def _obstacle_in_run(devices: Sequence[str], model_options: Options) -> str | None:
    """Why no ControlNet of this run can go to the workers, if there is a reason."""
    if any(map(machine_of, devices)):
        return "some workers are on another machine"
    wrappers = model_options.get("transformer_options", {}).get("wrappers", {})
    keys = {key for kind in ("apply_model", "diffusion_model") for key in wrappers.get(kind, ())}
    if keys - {"easycache"} or model_options.keys() & _MODEL_WRAPPER_OPTIONS:
        return "a node wraps the model, and may read their output"
    return None


def _obstacle(controlnet: ControlBase, dtype: torch.dtype | None) -> str | None:
    """Why this ControlNet cannot go to workers that compute in `dtype`, if there is a reason."""
    if not _is_plain(controlnet):
        return f"there is no policy for a {type(controlnet).__name__}"
    network, cast = controlnet.control_model, controlnet.manual_cast_dtype
    if network not in _descriptions:
        _descriptions[network] = _Description(next(_numbers), config_of(network, cast))
    if not _descriptions[network].config:
        return f"there is no policy for this {type(network).__name__}"
    types = controlnet.extra_args.get("control_type", ())
    if any(kind >= getattr(network, "num_control_type", math.inf) for kind in types):
        return "one lacks the type that is set"  # ComfyUI's own error then lists its types.
    if controlnet.global_average_pooling:
        return "one averages over the whole picture"
    if refusals.alterations(network) or controlnet.control_model_wrapped.patches:
        return "a node has changed one"
    if (cast or network.dtype) != dtype:
        return "one computes in another dtype than the model"
    return None
