"""Hands a UNet's ControlNets to the workers, which split them like the UNet.

ComfyUI still schedules each one and prepares its arguments. In place of the residuals, the
denoiser's call then holds those arguments.
"""

import itertools
import logging
import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import comfy.controlnet
import comfy.model_management

from ...parallel_core.comfyui.controlnet import Config, config_of
from ...parallel_core.env import memory_limit
from ...parallel_core.hardware.devices import machine_of
from ...parallel_core.hardware.memory import total_bytes
from ...parallel_core.overrides import Overrides
from ...parallel_core.runtime.job import ControlNetSpec, Job
from . import refusals

_AROUND_THE_MODEL = ("model_function_wrapper", "sampler_calc_cond_batch_function")
_numbers = itertools.count()
_described: WeakKeyDictionary[Any, tuple[int, Config]] = WeakKeyDictionary()

log = logging.getLogger("distri")


class Deferred(list[dict[str, Any]]):
    """The arguments of a chain's ControlNets, in the order in which their residuals add up."""


def controls_of(rows: Iterable[Any]) -> list[Any]:
    """Of all conditionings, with those that are chained to them."""

    def chain(control: Any) -> Iterator[Any]:
        while control is not None:
            yield control
            control = control.previous_controlnet

    found = (c for row in rows for cond in row or () for c in chain(cond.get("control")))
    return list(dict.fromkeys(found))


def for_the_workers(
    controls: Sequence[Any], options: dict[str, Any], devices: Sequence[str], dtype: Any
) -> tuple[ControlNetSpec, ...]:
    """All of a run's ControlNets, or none."""
    each = filter(None, (_obstacle(control, dtype) for control in controls))
    reason = _obstacle_in_run(devices, options) or next(each, None)
    networks = {} if reason else dict.fromkeys(control.control_model for control in controls)
    given = tuple(map(_for_the_journey, networks))
    # They cannot stream, while ComfyUI can run them with only some of their weights on the card.
    if given and 3 * sum(c.nbytes for c in given) > min(memory_limit(), *map(total_bytes, devices)):
        reason = "they would take over a third of a worker's memory"
    if reason:
        log.info("Distri: ControlNets run in ComfyUI, on one card, because %s", reason)
    return () if reason else given


def leaving_unloaded(controls: Sequence[Any]) -> Overrides:
    """While ComfyUI loads the models of a run."""
    overrides = Overrides()
    for control in controls:
        overrides.set(control, "get_models", list)
    return overrides


def load_on_demand(controls: Sequence[Any], overrides: Overrides) -> None:
    """For whoever runs them in the host after all, such as a sampler that calls them itself."""
    for network, patcher in {c.control_model: c.control_model_wrapped for c in controls}.items():
        if not network._forward_pre_hooks:  # a guider's other model may have set it
            hooks = OrderedDict({refusals.OUR_HOOK: partial(_load, patcher)})
            overrides.set(network, "_forward_pre_hooks", hooks)


def deferring(rows: Iterable[Any], options: dict[str, Any], job: Job) -> Overrides:
    """While ComfyUI evaluates a step, for which `job` has the ControlNets."""
    overrides, held = Overrides(), {control.number for control in job.controls}
    controls = controls_of(rows) if held and not _obstacle_in_run(job.devices, options) else []
    numbers = [_number_of(control) for control in controls]
    for control, number in zip(controls, numbers, strict=True) if held >= {*numbers} else ():
        overrides.set(control, "control_model", _Arguments(control, number))
        overrides.set(control, "control_merge", _chained)
    return overrides


class _Arguments:
    def __init__(self, control: Any, number: int | None) -> None:
        self.dtype = control.control_model.dtype
        self._own = {"number": number, "strength": control.strength}

    def __call__(self, **arguments: Any) -> dict[str, Any]:
        return arguments | self._own


def _chained(arguments: dict[str, Any], earlier: Deferred | None, output_dtype: Any) -> Deferred:
    return Deferred([*(earlier or ()), arguments])


def _for_the_journey(network: Any) -> ControlNetSpec:
    weights = dict(network.named_parameters())
    nbytes = sum(weight.numel() for weight in weights.values()) * network.dtype.itemsize
    return ControlNetSpec(*_described[network], weights, nbytes)


def _load(patcher: Any, *_: Any) -> None:
    if patcher not in comfy.model_management.loaded_models():
        comfy.model_management.load_models_gpu([patcher])


def _is_plain(control: Any) -> bool:
    return (
        type(control) is comfy.controlnet.ControlNet
        and "get_control" not in vars(control)
        and control.strength_type is comfy.controlnet.StrengthType.CONSTANT
    )


def _number_of(control: Any) -> int | None:
    is_known = _is_plain(control) and control.control_model in _described
    return _described[control.control_model][0] if is_known else None


def _obstacle_in_run(devices: Sequence[str], options: dict[str, Any]) -> str | None:
    if any(map(machine_of, devices)):
        return "some workers are on another machine"
    wrappers = options.get("transformer_options", {}).get("wrappers", {})
    keys = {key for kind in ("apply_model", "diffusion_model") for key in wrappers.get(kind, ())}
    if keys - {"easycache"} or options.keys() & _AROUND_THE_MODEL:
        return "a node wraps the model, and may read their output"
    return None


def _obstacle(control: Any, dtype: Any) -> str | None:
    if not _is_plain(control):
        return f"there is no policy for a {type(control).__name__}"
    network, cast = control.control_model, control.manual_cast_dtype
    if network not in _described:
        _described[network] = (next(_numbers), config_of(network, cast))
    if not _described[network][1]:
        return f"there is no policy for this {type(network).__name__}"
    types = control.extra_args.get("control_type", ())
    if any(kind >= getattr(network, "num_control_type", math.inf) for kind in types):
        return "one lacks the type that is set"  # ComfyUI then says which it has
    if control.global_average_pooling:
        return "one averages over the whole picture"
    if refusals.alterations(network) or control.control_model_wrapped.patches:
        return "a node has changed one"
    if (cast or network.dtype) != dtype:
        return "one computes in another dtype than the model"
    return None
