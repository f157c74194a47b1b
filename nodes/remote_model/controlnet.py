"""Hands ControlNets to the workers, which split them like their denoiser.

ComfyUI still schedules each ControlNet and prepares its arguments. In place of the residuals, the
denoiser's call then holds those arguments. A chain may begin with ControlNets that stay in the
host, whose residuals travel as they are. None of those can come later, as it would read the
earlier ones' residuals.
"""

import hashlib
import itertools
import logging
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import comfy.controlnet
import comfy.model_management
import torch
from comfy.controlnet import ControlBase, ControlNet, StrengthType
from comfy.model_patcher import ModelPatcher
from torch import nn

from ...parallel_core import nested
from ...parallel_core.comfyui.controlnet_config import (
    RECIPES,
    UNET,
    Config,
    build,
    config_of,
    weights_of,
)
from ...parallel_core.engine.model_plan import ModelPlan
from ...parallel_core.env import memory_limit
from ...parallel_core.hardware.devices import machine_of
from ...parallel_core.hardware.memory import total_bytes
from ...parallel_core.nested import Inputs, Residuals
from ...parallel_core.overrides import Overrides
from ...parallel_core.plan import Plan
from ...parallel_core.planning.controlnets import stack_size
from ...parallel_core.policies import policy_for
from ...parallel_core.policies.policy import class_name
from ...parallel_core.runtime.job import ControlNetSpec, Job, controlnet_numbers
from . import refusals
from .call_builder import objects_in
from .comfy_types import Cond, CondsByPrompt, Options
from .model_code import runs_replaced_code

log = logging.getLogger("distri")


class _Description(NamedTuple):
    number: int  # The workers know the network by this.
    config: Config  # This is empty if the workers cannot rebuild the network, or cannot split it.
    as_built: set[str]  # These would be alterations, if the class did not make them by itself.


class _DeferredChain(NamedTuple):
    """What a chain gives in its residuals' place."""

    residuals: Residuals | None  # These are from the ControlNets that have run in the host.
    arguments: list[Inputs]  # These are the others', in the order in which their residuals add up.
    in_host: Callable[[], Residuals]  # This runs those in the host after all, and gives the sum.


_MODEL_WRAPPER_OPTIONS = ("model_function_wrapper", "sampler_calc_cond_batch_function")
_OWNERS = {getattr(comfy.controlnet, recipe.owner, None) for recipe in RECIPES.values()}
_descriptions: WeakKeyDictionary[nn.Module, _Description] = WeakKeyDictionary()


class _ArgumentRecorder:
    """Replaces a ControlNet's network for one step, and returns its arguments as its output."""

    def __init__(self, controlnet: ControlNet) -> None:
        self.dtype = controlnet.control_model.dtype
        self._controlnet, self._network = controlnet, controlnet.control_model
        self._last_arguments: Inputs = {}
        self._number, config, _ = _descriptions[controlnet.control_model]
        self._denoiser_argument = RECIPES[config["class"]].denoiser_argument
        # This makes a kind of call, and so a proof, of each architecture.
        self._structure = hashlib.sha256(repr(config).encode()).hexdigest()[:16]

    def __call__(self, **arguments: object) -> Inputs:
        self._last_arguments = arguments
        own = {name: value for name, value in arguments.items() if name != self._denoiser_argument}
        # The strength is read only now, as Qwen's Fun ControlNet changes it around this call.
        strength = self._controlnet.strength
        return own | {"number": self._number, "strength": strength, "structure": self._structure}

    def append_to_chain(
        self,
        arguments: Inputs,
        earlier: _DeferredChain | Residuals | None,
        output_dtype: torch.dtype | None,
    ) -> _DeferredChain:
        """Replaces `ControlBase.control_merge`, which would add the residuals."""
        controlnet, given = self._controlnet, self._last_arguments

        def in_host() -> Residuals:
            before = residuals_in_host(earlier)
            with Overrides() as overrides:
                overrides.set(controlnet, "strength", arguments["strength"])
                own = self._network(**given)
                return ControlBase.control_merge(controlnet, own, before, output_dtype)

        if isinstance(earlier, _DeferredChain):
            return _DeferredChain(earlier.residuals, [*earlier.arguments, arguments], in_host)
        return _DeferredChain(earlier, [arguments], in_host)


def controlnets_of(rows: Iterable[Sequence[Cond] | None]) -> list[ControlBase]:
    """The ControlNets of all those conditionings, with the ones chained to them, each once."""
    found = (c for row in rows for cond in row or () for c in _chain(cond.get("control")))
    return list(dict.fromkeys(found))


def for_workers(
    conds: CondsByPrompt,
    denoiser: nn.Module,
    model_options: Options,
    devices: Sequence[str],
    dtype: torch.dtype | None,
) -> list[ControlNet]:
    """Choose those of a run's ControlNets that go to the workers, and log why the others stay."""
    controlnets = controlnets_of(conds.values())
    if reason := _obstacle_in_run(devices, model_options):
        log.info("Distri: ControlNets run in ComfyUI, on one card, because %s", reason)
        return []
    has_hooks = any(cond.get("hooks") for row in conds.values() for cond in row or ())
    obstacles = {c: _obstacle(c) or _mismatch(c, denoiser, dtype, has_hooks) for c in controlnets}
    chosen = _after_the_hosts(controlnets, lambda controlnet: not obstacles[controlnet])
    reason = next(filter(None, obstacles.values()), None)
    # Workers cannot offload a ControlNet, while ComfyUI can keep a part of one in RAM.
    smallest_device = min(memory_limit(), *map(total_bytes, devices))
    if 3 * sum(spec.nbytes for spec in specs_of(chosen)) > smallest_device:
        chosen, reason = [], "they would take over a third of a worker's memory"
    elif len(chosen) < list(obstacles.values()).count(None):
        reason = f"{reason}. Apply that one first, and the others can run in the workers"
    if reason:
        some = f"{len(controlnets) - len(chosen)} of {len(controlnets)} " if chosen else ""
        log.info("Distri: %sControlNets run in ComfyUI, on one card, because %s", some, reason)
    return chosen


def specs_of(controlnets: Sequence[ControlNet]) -> tuple[ControlNetSpec, ...]:
    """Describe the networks of those that `for_workers` has chosen, each once."""
    uses: Counter[nn.Module] = Counter()
    for last in controlnets:  # This keeps the most uses that any one chain makes of each.
        uses |= Counter(c.control_model for c in _chain(last) if c in controlnets)
    return tuple(itertools.starmap(_spec_of, uses.items()))


def leaving_unloaded(controlnets: Sequence[ControlBase]) -> Overrides:
    """A context in which ComfyUI loads the models of a run, less these ControlNets."""
    overrides = Overrides()
    for controlnet in controlnets:
        # The base class lists only the models of the earlier ones in the chain.
        overrides.set(controlnet, "get_models", partial(ControlBase.get_models, controlnet))
    return overrides


def load_on_demand(controlnets: Sequence[ControlNet], overrides: Overrides) -> None:
    """Load a ControlNet in the host after all, if code such as a sampler calls it there."""
    patchers = {c.control_model: c.control_model_wrapped for c in controlnets}
    for network, patcher in patchers.items():
        if not network._forward_pre_hooks:  # The run of a guider's other model may have set it.
            hooks = OrderedDict({refusals.OUR_HOOK: partial(_load_in_host, patcher)})
            overrides.set(network, "_forward_pre_hooks", hooks)


def deferring(rows: Iterable[list[Cond] | None], model_options: Options, job: Job) -> Overrides:
    """A context in which the workers' ControlNets give their arguments in place of residuals."""
    overrides = Overrides()
    if not job.controlnets or _obstacle_in_run(job.devices, model_options):
        return overrides
    numbers = {spec.number for spec in job.controlnets}

    def is_placed(controlnet: ControlBase) -> bool:
        # A sampler may bring ControlNets that the run's start has not seen.
        description = _is_plain(controlnet) and _descriptions.get(controlnet.control_model)
        return bool(
            description and description.number in numbers and not _obstacle_in_use(controlnet)
        )

    for controlnet in _after_the_hosts(controlnets_of(rows), is_placed):
        recorder = _ArgumentRecorder(controlnet)
        overrides.set(controlnet, "control_model", recorder)
        overrides.set(controlnet, "control_merge", recorder.append_to_chain)
    return overrides


def with_deferred_arguments(inputs: Inputs) -> Inputs:
    """Move what `deferring` has left in the `control` argument to where the workers look for it."""
    if isinstance(chain := inputs.get("control"), _DeferredChain):
        return inputs | {"control": chain.residuals, nested.CONTROLNETS: chain.arguments}
    return inputs


def residuals_in_host(argument: Any) -> Any:
    """Run what `deferring` has left in a denoiser's argument, for a call that ComfyUI makes."""
    return argument.in_host() if isinstance(argument, _DeferredChain) else argument


def _chain(controlnet: ControlBase | None) -> Iterator[ControlBase]:
    while controlnet is not None:
        yield controlnet
        controlnet = controlnet.previous_controlnet


def _after_the_hosts(
    controlnets: Sequence[ControlBase], can_go: Callable[[ControlBase], bool]
) -> list[ControlNet]:
    """Return those that can go to the workers, and whose residuals none in the host reads."""
    staying = {earlier for c in controlnets if not can_go(c) for earlier in _chain(c)}
    return [controlnet for controlnet in controlnets if controlnet not in staying]


def _spec_of(network: nn.Module, uses: int) -> ControlNetSpec:
    weights, dtype = weights_of(network), network.dtype
    assert isinstance(dtype, torch.dtype)
    nbytes = sum(weight.numel() for weight in weights.values()) * dtype.itemsize
    number, config, _ = _descriptions[network]
    blocks, width = stack_size(network)
    return ControlNetSpec(number, config, weights, nbytes, uses * blocks, width)


def _load_in_host(patcher: ModelPatcher, *_: object) -> None:
    if patcher not in comfy.model_management.loaded_models():
        comfy.model_management.load_models_gpu([patcher])


def _is_plain(controlnet: ControlBase) -> bool:
    return (
        type(controlnet) in _OWNERS
        and not vars(controlnet).keys() & {"get_control", "control_merge"}
        and controlnet.strength_type is StrengthType.CONSTANT
    )


def _describe(controlnet: ControlNet) -> _Description:
    network = controlnet.control_model
    if network not in _descriptions:
        config = config_of(network, controlnet.manual_cast_dtype)
        if config and config["class"] != UNET:
            try:  # A later ComfyUI may have renamed a layer that the policy names.
                ModelPlan(network, Plan(ulysses=2, tp=2))
            except ValueError:
                config = {}
        as_built = refusals.alterations(build(config)) if config else set()
        _descriptions[network] = _Description(next(controlnet_numbers), config, as_built)
    return _descriptions[network]


def _obstacle_in_run(devices: Sequence[str], model_options: Options) -> str | None:
    """Why no ControlNet of this run can go to the workers, if there is a reason."""
    if any(map(machine_of, devices)):
        return "some workers are on another machine"
    wrappers = model_options.get("transformer_options", {}).get("wrappers", {})
    keys = {key for kind in ("apply_model", "diffusion_model") for key in wrappers.get(kind, ())}
    if keys - {"easycache"} or model_options.keys() & _MODEL_WRAPPER_OPTIONS:
        return "a node wraps the model, and may read their output"
    return None


def _obstacle(controlnet: ControlBase) -> str | None:
    """Why this ControlNet cannot go to any workers, if there is a reason."""
    if not _is_plain(controlnet):
        return f"there is no policy for a {type(controlnet).__name__}"
    network = controlnet.control_model
    description = _describe(controlnet)
    alterations = refusals.alterations(network) - description.as_built
    if not description.config:
        return f"there is no policy for this {type(network).__name__}"
    if alterations or controlnet.control_model_wrapped.patches or runs_replaced_code(network):
        return "a node has changed one"
    return _obstacle_in_use(controlnet)


def _obstacle_in_use(controlnet: ControlNet) -> str | None:
    """Why this use of a network cannot go to the workers, though another use of it could."""
    network = controlnet.control_model
    recipe = RECIPES[class_name(network)]
    if type(controlnet).__name__ != recipe.owner:
        return f"there is no policy for this {type(network).__name__}"
    types = controlnet.extra_args.get("control_type", ())
    # ComfyUI's own error then lists its types. In a worker, a GPU would not survive the look-up.
    known_types = getattr(network, "num_control_type", 0) or getattr(network, "num_union_modes", 0)
    if any(kind >= (known_types or math.inf) for kind in types):
        return "one lacks the type that is set"
    if objects_in([v for k, v in controlnet.extra_args.items() if k != recipe.denoiser_argument]):
        return "a node has given one an argument that cannot travel"
    if controlnet.global_average_pooling:
        return "one averages over the whole picture"
    return None


def _mismatch(
    controlnet: ControlNet, denoiser: nn.Module, dtype: torch.dtype | None, has_hooks: bool
) -> str | None:
    """Why this ControlNet cannot run within calls of `denoiser` in `dtype`, if it cannot."""
    network = controlnet.control_model
    own_dtype, is_unets = controlnet.manual_cast_dtype or network.dtype, class_name(network) == UNET
    # A transformer's is split by itself, so it may keep its dtype. But if the model does not
    # compute in bf16, some card may lack that.
    if own_dtype != dtype and (is_unets or own_dtype == torch.bfloat16):
        return "one computes in another dtype than the model"
    if is_unets:
        return None
    policy = policy_for(denoiser)
    if not (policy and policy.stacks and policy.residuals) or policy.is_inferred:
        return f"no written policy says where {type(denoiser).__name__} adds their output"
    if has_hooks and RECIPES[class_name(network)].copied_layers(network):
        return "one copies layers of the model, which a hook LoRA may change in the workers"
    return None
