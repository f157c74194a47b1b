"""Makes a `RemotePatcher` of a loader's MODEL, with all that nodes have added to it."""

from pathlib import Path
from weakref import WeakKeyDictionary

from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher

from ...parallel_core.comfyui import loader as comfy_loader
from ...parallel_core.comfyui.source import Source
from . import dtypes, gguf_pack, refusals
from .file_weights import SCHEDULE, other_weights
from .host import HostServices
from .model_files import USE_OURS, check_built_by_comfyui, sources_of
from .patch_pickling import register_host_layers
from .patcher import RemotePatcher

# A stock model is shared by all its clones, so it cannot be changed. We open its file a second
# time, as views. That copy lives as long as the stock model, so a new LoRA reloads nothing.
_remote_copies: WeakKeyDictionary[BaseModel, RemotePatcher] = WeakKeyDictionary()


def as_remote(model: ModelPatcher, host: HostServices) -> RemotePatcher:
    """Return a patcher whose denoiser runs in the workers. `model` is left as it was."""
    if isinstance(model, RemotePatcher):
        return model
    check_built_by_comfyui(model)
    in_force = model.object_patches_backup
    denoiser = in_force.get("diffusion_model", model.model.diffusion_model)
    copy = _remote_copies.get(model.model)
    if copy is None or copy.remote.source.has_changed:
        copy = _remote_copies[model.model] = _open_again(model, host)
        register_host_layers(model.model)
        copy.remote.replacements.watch_stock(denoiser, in_force)
    at_load, classes = copy.remote.alterations_at_load, gguf_pack.layer_classes(model)
    refusals.check_unaltered(model.model, at_load, in_force, classes)
    refusals.check_stock_layers(denoiser, copy.remote.replacements.stock_layers, in_force)
    copy.remote.fallback.leave_comfyui_if_idle()
    copy.remote.weights.check()
    _share_schedule(model, copy)
    clone = copy.with_patches_of(model)
    dtypes.take_over_compute_dtype(model, clone)
    if gguf_pack.is_from_gguf_pack(model):
        clone = clone.with_settings(warnings=gguf_pack.warnings_of(model))
    if model.offload_device.type != "cpu":
        warning = f"The stock loader keeps its own copy of the model on the GPU. {USE_OURS}"
        clone = clone.with_warning(warning)
    return clone


def _share_schedule(model: ModelPatcher, copy: RemotePatcher) -> None:
    """Some nodes put their sigmas into the loader's model itself, and not into an object patch."""
    schedule = model.object_patches_backup.get(SCHEDULE, model.model.model_sampling)
    if SCHEDULE in copy.object_patches_backup:
        copy.object_patches_backup[SCHEDULE] = schedule
    else:
        copy.model.model_sampling = schedule


def _open_again(model: ModelPatcher, host: HostServices) -> RemotePatcher:
    """Open the first of the possible files that has the model's weights."""
    errors = []
    for source in sources_of(model):
        try:
            return _open_as(model, source, host)
        except ValueError as error:
            errors.append(str(error))
        except OSError as error:
            errors.append(f"{Path(source.path).name} can no longer be read ({error}). Restore it.")
    raise ValueError(errors[0])


def _open_as(model: ModelPatcher, source: Source, host: HostServices) -> RemotePatcher:
    loaded = comfy_loader.load(source)
    if difference := _difference_in_settings(model.model, loaded.patcher.model):
        raise other_weights(source, difference)
    copy = RemotePatcher.adopt(loaded, source, host)
    copy.remote.weights.compare_with(model)
    copy.remote.weights.check()
    return copy


def _difference_in_settings(model: BaseModel, of_file: BaseModel) -> str | None:
    """A loader may build another model of the same weights, as by leaving out their metadata."""
    config, file_config = model.model_config, of_file.model_config
    if type(config) is not type(file_config):
        return f"is a {type(config).__name__}, where the file has a {type(file_config).__name__}"
    own, expected = ({**c.unet_config, **c.optimizations} for c in (config, file_config))
    for name in sorted(own.keys() | expected.keys()):
        if own.get(name) != expected.get(name):
            return f"has {name} = {own.get(name)}, where the file gives {expected.get(name)}"
    return None
