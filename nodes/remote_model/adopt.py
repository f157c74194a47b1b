"""Takes up the MODEL of a stock loader, with all that nodes have added to it."""

import logging
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import comfy.sd

from ...parallel_core.comfyui import loader as comfy_loader
from ...parallel_core.comfyui.source import Source
from . import refusals
from .host import HostServices
from .patch_pickling import note_layers
from .patcher import RemotePatcher

_USE_OURS = "Load it with Distri Load Model."
# Clones share their model with the loader's output, so ours is a second one: views of the file.
# It lives as long as the stock one, and a change before our node reloads nothing.
_twins: WeakKeyDictionary[Any, RemotePatcher] = WeakKeyDictionary()

log = logging.getLogger("distri")


def as_remote(model: Any, host: HostServices) -> RemotePatcher:
    """`model` is left as it was."""
    if isinstance(model, RemotePatcher):
        return model
    source = _source_of(model)
    if model.model not in _twins:
        _twins[model.model] = RemotePatcher.adopt(comfy_loader.load(source), source, host)
        note_layers(model.model)
        if model.offload_device.type != "cpu":
            log.warning("Distri: the stock loader keeps its own copy on the GPU. %s", _USE_OURS)
    twin = _twins[model.model]
    refusals.check_unaltered(model.model, twin.remote.pristine, model.object_patches_backup)
    return twin.with_patches_of(model)


def _source_of(model: Any) -> Source:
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
