"""The two wrappers by which ComfyUI's sampler enters Distri: one for a run, and one for a step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor
from torch import Tensor

from ...parallel_core.hardware.devices import machine_of
from . import controlnet, run_tracking, second_models
from .comfy_types import CondsByPrompt, Options
from .controlnet_shared_layers import load_shared_layers
from .logged_warnings import warn_of

if TYPE_CHECKING:
    from .patcher import RemotePatcher

Result = TypeVar("Result")
# ComfyUI's `prepare_sampling` returns the model, the conditioning and the other loaded patchers.
Prepared = tuple[BaseModel, CondsByPrompt, list[ModelPatcher]]


def prepare_sampling(
    executor: WrapperExecutor, patcher: ModelPatcher, *args: object, **kwargs: object
) -> Prepared:
    """Begin a run. No other place before a run sees both the conditioning and the latent's size."""
    if not hasattr(patcher, "remote"):  # A guider gave our options to another model.
        return executor(patcher, *args, **kwargs)
    run_tracking.note_preparation(patcher)
    return _run_innermost(executor, _begin_run, patcher, *args, **kwargs)


def calc_cond_batch(executor: WrapperExecutor, model: BaseModel, *args: object) -> list[Tensor]:
    """Evaluate a step. This comes innermost, as other wrappers expect one call with all prompts."""
    if not hasattr(model, "distri_remote"):
        return executor(model, *args)
    return _run_innermost(executor, model.distri_remote.evaluate, model, *args)


def _run_innermost(
    executor: WrapperExecutor, wrapper: Callable[..., Result], *args: object, **kwargs: object
) -> Result:
    """Run `wrapper` inside all other nodes' wrappers, with ComfyUI's function as first argument."""
    later = executor.wrappers[executor.idx + 1 :]
    inner = WrapperExecutor.new_executor(partial(wrapper, executor.original), later)
    return inner.execute(*args, **kwargs)


def _begin_run(
    stock: Callable[..., Prepared],
    patcher: "RemotePatcher",
    latent_shape: Sequence[int],
    conds: CondsByPrompt,
    *args: Any,
    **kwargs: Any,
) -> Prepared:
    def prepare(loaded: "RemotePatcher") -> Prepared:
        return stock(loaded, latent_shape, conds, *args, **kwargs)  # This calls `load`.

    remote, fallback = patcher.remote, patcher.remote.fallback
    remote.drop_run()  # A run is still open if it failed before ComfyUI would clean up.
    remote.write_guard.turn_off()
    options = kwargs.get("model_options") or (args[0] if args else None) or patcher.model_options
    in_workers = partial(_begin_in_workers, prepare, patcher, latent_shape, conds, options)
    try:
        with remote.host.session.status.noting_errors():
            if patcher.settings.auto:  # No fallback makes up for a mistake in Set Devices.
                patcher.settings.resolved(patcher.load_device, remote.host.joined_devices())
            warn_of(patcher.warnings)  # They hold even if the run is left to ComfyUI.
            fallback.begin(patcher, latent_shape, prepare)
            return fallback.attempt(in_workers, fallback.prepare_in_comfyui, is_load=True)
    except BaseException:
        remote.end_run()  # ComfyUI cleans up only after a preparation that has succeeded.
        raise


def _begin_in_workers(
    prepare: Callable[["RemotePatcher"], Prepared],
    patcher: "RemotePatcher",
    latent_shape: Sequence[int],
    conds: CondsByPrompt,
    options: Options,
) -> Prepared:
    remote = patcher.remote
    remote.drop_run()
    in_workers = []
    if controlnet.controlnets_of(conds.values()):
        denoiser = patcher.model.diffusion_model
        in_workers = controlnet.for_workers(conds, denoiser, options, *patcher.devices_and_dtype())

    with controlnet.leaving_unloaded(in_workers):
        prepared = prepare(patcher)
    patcher.caller_expects_patched_weights = False
    specs = controlnet.specs_of(in_workers)
    if not any(map(machine_of, remote.clone.job.devices)):  # There the first call refuses a patch.
        specs += second_models.specs_of(options)
    run = remote.open_run(latent_shape, conds, specs)
    controlnet.load_on_demand(in_workers, run.overrides)
    load_shared_layers(remote.host.comfy, patcher, conds, run.overrides)
    run.begin(host_patchers=prepared[2])
    return prepared
