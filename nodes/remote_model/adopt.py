"""Makes a `RemotePatcher` of a stock loader's MODEL, with all that nodes have added to it."""

import logging
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import comfy.sd
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher

from ...parallel_core.comfyui import loader as comfy_loader
from ...parallel_core.comfyui.source import Source
from . import refusals
from .host import HostServices
from .patch_pickling import register_host_layers
from .patcher import RemotePatcher

_USE_OURS = "Load it with Distri Load Model."
# A stock model is shared by all its clones, so it cannot be changed. We open its file a second
# time, as views. That copy lives as long as the stock model, so a new LoRA reloads nothing.
_remote_copies: WeakKeyDictionary[BaseModel, RemotePatcher] = WeakKeyDictionary()

log = logging.getLogger("distri")


def as_remote(model: ModelPatcher, host: HostServices) -> RemotePatcher:
    """Return a patcher whose denoiser runs in the workers. `model` is left as it was."""
    if isinstance(model, RemotePatcher):
        return model
    source = _source_of(model)
    if model.model not in _remote_copies:
        _remote_copies[model.model] = RemotePatcher.adopt(comfy_loader.load(source), source, host)
        register_host_layers(model.model)
        if model.offload_device.type != "cpu":
            log.warning("Distri: the stock loader keeps its own copy on the GPU. %s", _USE_OURS)
    copy = _remote_copies[model.model]
    at_load = copy.remote.alterations_at_load
    refusals.check_unaltered(model.model, at_load, model.object_patches_backup)
    return copy.with_patches_of(model)


def _source_of(model: ModelPatcher) -> Source:
    """Find the file and the options from which ComfyUI loaded `model`."""
    kind = type(model).__name__
    if "GGUF" in kind:
        raise ValueError(
            "This is a GGUF model, whose weights Distri cannot split. Use a safetensors file; one "
            "in fp8 with Set TP Degree or Set Offload takes about as little memory."
        )
    arguments: Any
    loader, arguments, *_ = getattr(model, "cached_patcher_init", None) or (None, ())
    if not type(model).__module__.startswith("comfy."):
        raise ValueError(f"This MODEL is another pack's {kind}. {_USE_OURS}")
    if loader is comfy.sd.load_diffusion_model:
        folder, options = "diffusion_models", arguments[1]
    elif loader is comfy.sd.load_checkpoint_guess_config:
        folder, options = "checkpoints", arguments[6]
    else:
        raise ValueError(
            "ComfyUI does not tell which file this MODEL came from, so the workers cannot open it. "
            f"Older releases never do, nor do most other packs' loaders. {_USE_OURS}"
        )
    if unknown := sorted(options.keys() - {"dtype", "fp8_optimizations"}):
        raise ValueError(f"This MODEL's loader sets {unknown[0]}, as workers cannot. {_USE_OURS}")
    path = str(Path(arguments[0]).absolute())
    return Source(folder, path, options.get("dtype"), options.get("fp8_optimizations", False))
