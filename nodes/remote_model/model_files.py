"""Finds the file from which ComfyUI has loaded a model, and the options that it was built with."""

import os
from pathlib import Path
from typing import Any

import comfy.sd
import folder_paths
from comfy.model_patcher import ModelPatcher

from ...parallel_core import nested
from ...parallel_core.comfyui.source import Source
from . import gguf_pack
from .node_names import node_of, nodes_mentioning

USE_OURS = "Load it with Distri Load Model."
_STOCK_LOADERS = {
    comfy.sd.load_diffusion_model: "diffusion_models",
    comfy.sd.load_checkpoint_guess_config: "checkpoints",
}
_FOLDERS = ("diffusion_models", "checkpoints")
_SUFFIXES = {*folder_paths.supported_pt_extensions, ".gguf"}


def sources_of(patcher: ModelPatcher) -> list[Source]:
    """List the sources that `patcher` may have, the likeliest first. Its weights must then tell.

    The options come from the model itself, since another pack's arguments could mean anything.
    """
    config = patcher.model.model_config
    dtype, is_fast = config.unet_config.get("dtype"), config.optimizations.get("fp8", False)
    return [
        Source(kind, str(path), dtype, is_fast, settled=True, cast=config.manual_cast_dtype)
        for kind, path in _files_of(patcher)
    ]


def _files_of(patcher: ModelPatcher) -> list[tuple[str, Path]]:
    arguments: Any
    loader, arguments, *_ = getattr(patcher, "cached_patcher_init", None) or (None, ())
    if loader in _STOCK_LOADERS:
        return [(_STOCK_LOADERS[loader], Path(arguments[0]).absolute())]
    if named := _named_files(arguments):
        if len(named) > 1:
            raise ValueError(
                f"This MODEL's loader, {node_of(loader)}, joins the files "
                f"{' and '.join(path.name for path in named)}, and the workers read only one. "
                "Merge them into one file, or leave the second out."
            )
        return [(_folder_of(named[0], loader), named[0])]
    if gguf_pack.is_from_gguf_pack(patcher) and (paths := gguf_pack.candidate_files(patcher)):
        return [("diffusion_models", path) for path in paths]
    raise ValueError(
        "ComfyUI does not tell which file this MODEL came from, so the workers cannot open it. "
        f"Older releases never do, nor do some other packs' loaders. {USE_OURS}"
    )


def check_built_by_comfyui(patcher: ModelPatcher) -> None:
    """Refuse another pack's patcher or layers. The workers do what those of ComfyUI-GGUF do."""
    if gguf_pack.is_from_gguf_pack(patcher):
        return
    if not type(patcher).__module__.startswith("comfy."):
        raise ValueError(
            f"This MODEL is another pack's {type(patcher).__name__}, from "
            f"{node_of(type(patcher))}. {USE_OURS}"
        )
    if patcher.model.model_config.custom_operations is not None:
        raise ValueError(
            f"This MODEL's loader, {nodes_mentioning('custom_operations')}, builds it of layers of "
            f"its own, which the workers do not have. {USE_OURS}"
        )


def _named_files(arguments: object) -> list[Path]:
    """Return the model files among a loader's arguments. Each is a path, or a name in a folder."""
    found = []
    for leaf in nested.leaves(arguments):
        if isinstance(leaf, str | Path) and Path(leaf).suffix.lower() in _SUFFIXES:
            listed = (folder_paths.get_full_path(kind, str(leaf)) for kind in _FOLDERS)
            path = leaf if os.path.isabs(leaf) else next(filter(None, listed), leaf)
            # This drops each "..", and keeps the links that users put into their model folders.
            found.append(Path(os.path.abspath(path)))
    return list(dict.fromkeys(found))


def _folder_of(path: Path, loader: object) -> str:
    for kind in _FOLDERS:
        if any(map(path.is_relative_to, map(os.path.abspath, folder_paths.get_folder_paths(kind)))):
            return kind
    raise ValueError(
        f"This MODEL's loader, {node_of(loader)}, has read {path.name} from outside ComfyUI's "
        "model folders, where the workers do not read. Move it to diffusion_models or checkpoints."
    )
