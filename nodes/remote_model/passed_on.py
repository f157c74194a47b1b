"""A MODEL that the workers cannot take over, which Auto passes on as it is, but for its reports.

Set Devices, Set Offload and Set Feature Cache ask for no split, so they pass it on too. If it then
reaches a sampler without having come through Auto, it is refused there.
"""

import weakref
from dataclasses import dataclass, replace
from functools import partial

from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP, WrapperExecutor, WrappersMP, add_wrapper_with_key
from torch import Tensor

from ...parallel_core.comfyui import loader
from ...parallel_core.comfyui.source import Source
from . import lora_shapes, run_tracking
from .comfy_types import Options, StepConds
from .host import HostServices
from .host_weights import HostWeights
from .logged_warnings import warn_of
from .lora_warnings import lora_warnings_of
from .stock_reports import StockNotice, timing_step

_KEY = "distri_passed_on"


@dataclass(frozen=True)
class _PassedOn:
    """A patcher holds this as an attachment, which its clones inherit."""

    host: HostServices
    notice: StockNotice
    has_auto: bool = False


def obstacle_of(model: ModelPatcher) -> str | None:
    """Return the message with which an earlier node has passed this MODEL on, if one has."""
    passed = model.get_attachment(_KEY)
    return passed.notice.message if passed else None


def pass_on(model: ModelPatcher, host: HostServices, message: str) -> ModelPatcher:
    """Return a clone whose runs tell of the obstacle that `message` describes."""
    clone = model.clone()
    clone.is_injected = False  # If `model` is loaded, ComfyUI has that one eject its injections.
    _add_reports(clone, _PassedOn(host, StockNotice(message, type(model.model).__name__)))
    return clone


def through_node(
    model: ModelPatcher, node_id: str | None, title: str, is_auto: bool
) -> ModelPatcher:
    """Return a clone of a MODEL that has been passed on, which has come through one more node."""
    passed: _PassedOn = model.get_attachment(_KEY)
    notice = replace(passed.notice, node_ids=(*passed.notice.node_ids, node_id))
    if not is_auto:
        notice = replace(notice, without_effect=(*notice.without_effect, title))
    clone = model.clone()
    clone.set_attachments(_KEY, _PassedOn(passed.host, notice, passed.has_auto or is_auto))
    return clone


def open_as_stock(source: Source, **_: object) -> ModelPatcher:
    """Open the file once more, for a node that needs a model of its own, as a trainer does.

    This is the `cached_patcher_init` of Auto's MODEL.
    """
    loaded = loader.load(source)
    weights = HostWeights(loaded.patcher.model.diffusion_model, loaded.dtypes)
    weights.make_real()
    weights.make_writable()
    return loaded.patcher


def report_copy(copy: ModelPatcher, host: HostServices, notice: StockNotice) -> None:
    """Have the runs of a patcher from `open_as_stock` tell that they are ComfyUI's own."""
    _add_reports(copy, _PassedOn(host, notice, has_auto=True))


def _add_reports(patcher: ModelPatcher, passed: _PassedOn) -> None:
    patcher.set_attachments(_KEY, passed)
    run_tracking.track_runs_of(patcher, passed.host.session.status, passed.notice.model)
    # This goes into the options, which are all that DualModelGuider takes of a second model.
    add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, _KEY, _begin_run, patcher.model_options, True)
    patcher.add_wrapper_with_key(WrappersMP.CALC_COND_BATCH, _KEY, _evaluate)
    patcher.add_callback_with_key(CallbacksMP.ON_CLEANUP, _KEY, _end_run)
    patcher.add_callback_with_key(CallbacksMP.ON_CLONE, _KEY, _check_new_loras)


def _check_new_loras(_: ModelPatcher, clone: ModelPatcher) -> None:
    """After our nodes a LoRA that fits no layer is an error, wherever the model runs."""
    clone.add_patches = partial(_add_patches, weakref.ref(clone))


def _add_patches(
    reference: weakref.ref[ModelPatcher],
    patches: dict[object, object],
    strength_patch: float = 1.0,
    strength_model: float = 1.0,
) -> list[object]:
    patcher = reference()
    assert patcher is not None
    # Only the names are checked, as another pack's weights may be packed into other shapes.
    if not patches and strength_patch != 0:
        raise lora_shapes.no_layer_fits(patcher, "This LoRA")
    return type(patcher).add_patches(patcher, patches, strength_patch, strength_model)


def _begin_run(
    executor: WrapperExecutor, patcher: ModelPatcher, *args: object, **kwargs: object
) -> object:
    passed: _PassedOn | None = patcher.get_attachment(_KEY)
    if passed is None:  # A guider gave our options to another model.
        return executor(patcher, *args, **kwargs)
    run_tracking.note_preparation(patcher)
    if not passed.has_auto:
        raise ValueError(passed.notice.message)
    passed.notice.announce(passed.host, patcher.load_device)
    warn_of(lora_warnings_of(patcher))
    passed.notice.begin_run(passed.host.session.status, patcher.load_device)
    return executor(patcher, *args, **kwargs)


def _evaluate(
    executor: WrapperExecutor,
    model: BaseModel,
    conds: StepConds,
    x: Tensor,
    sigma: Tensor,
    model_options: Options,
    *more: object,
) -> list[Tensor]:
    passed: _PassedOn | None = model.current_patcher.get_attachment(_KEY)
    if passed is None:
        return executor(model, conds, x, sigma, model_options, *more)
    with timing_step(passed.host.session.status, sigma, model_options):
        return executor(model, conds, x, sigma, model_options, *more)


def _end_run(patcher: ModelPatcher) -> None:
    run_tracking.note_cleanup(patcher.get_attachment(_KEY).host.session.status)
