"""Distri Load Model."""

import os
from collections.abc import Collection
from pathlib import Path

import folder_paths
import torch
from comfy.sd import CLIP, VAE

from ..parallel_core.comfyui import loader as comfy_loader
from ..parallel_core.comfyui.gguf.file import is_gguf
from ..parallel_core.comfyui.source import Source
from ..parallel_core.complaints import noting_complaints
from .remote_model.host import current_host
from .remote_model.patcher import RemotePatcher

_WEIGHT_DTYPES = {
    "default": None,
    "fp8_e4m3fn": torch.float8_e4m3fn,
    "fp8_e4m3fn_fast": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_NOTICEABLE_BYTES = 50e6


class DistriLoadModel:
    CATEGORY = "Distri"
    DESCRIPTION = (
        "Loads a model whose denoiser runs in background workers, one for each device. "
        "Follow it with a Set node or the Patch-Parallel Sampler."
    )
    RETURN_TYPES = ("MODEL", "CLIP", "VAE")
    OUTPUT_TOOLTIPS = (
        "Works with the stock samplers and LoRA loaders.",
        "The text encoder, if the file or folder has one.",
        "The VAE, if the file or folder has one.",
    )
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, object]:
        return {
            "required": {
                "model_name": (
                    list(_models()),
                    {"tooltip": "A checkpoint, diffusion model, GGUF file or diffusers folder."},
                ),
                "weight_dtype": (
                    list(_WEIGHT_DTYPES),
                    {"tooltip": "fp8 halves the memory of the weights, at some cost in quality."},
                ),
            }
        }

    @classmethod
    def VALIDATE_INPUTS(cls, model_name: str | None) -> bool | str:
        try:
            return model_name is None or bool(_find(model_name))  # A linked input is None here.
        except ValueError as error:
            return str(error)

    @classmethod
    def IS_CHANGED(cls, model_name: str | None = None, **_: object) -> str | None:
        # The weights are views of the file, so another file under that name is another model.
        if model_name is None:
            return None
        path = _find(model_name)[1]
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
        return str([(file.stat().st_mtime_ns, file.stat().st_size) for file in files])

    def load(
        self, model_name: str, weight_dtype: str = "default"
    ) -> tuple[RemotePatcher, CLIP | None, VAE]:
        if weight_dtype not in _WEIGHT_DTYPES:
            raise ValueError(f"weight_dtype is {weight_dtype!r}. Use one of {[*_WEIGHT_DTYPES]}.")
        kind, path = _find(model_name)
        source = Source(kind, str(path), _WEIGHT_DTYPES[weight_dtype], "fast" in weight_dtype)
        embeddings = folder_paths.get_folder_paths("embeddings")
        loaded = comfy_loader.load(source, companions=True, embeddings=embeddings)
        model = RemotePatcher.adopt(loaded, source, current_host())
        if loaded.copied_bytes > _NOTICEABLE_BYTES:
            model = model.with_warning(
                f"{loaded.copied_bytes / 1e9:.1f} GB of {model_name} cannot be mapped, so ComfyUI "
                "and each worker keep a copy in RAM. To avoid that, use a safetensors file with "
                "ComfyUI's own names for its weights, and do not start with --disable-mmap."
            )
        # An empty VAE raises ComfyUI's own explanation when it is used, which None would not.
        with noting_complaints(are_logged=False):
            vae = loaded.vae or VAE(sd={})
        return model, loaded.clip, vae


def _models() -> dict[str, Path | None]:
    """Every name on offer, with its path if it is a folder.

    Names have forward slashes on all systems, so that a saved workflow opens on each.
    """
    found: dict[str, Path | None] = {}
    for kind in ("checkpoints", "diffusion_models"):
        for name in folder_paths.get_filename_list(kind):
            found[f"{kind}/{Path(name).as_posix()}"] = None  # `_find` asks ComfyUI for its path.
    for root in folder_paths.get_folder_paths("diffusion_models"):
        # ComfyUI's list leaves this suffix out, since its own loaders cannot open such files.
        names = folder_paths.recursive_search(root, excluded_dir_names=[".git"])[0]
        for name in sorted(filter(is_gguf, names)):
            found[f"diffusion_models/{Path(name).as_posix()}"] = None
    for root in folder_paths.get_folder_paths("diffusers"):
        for folder, subfolders, files in os.walk(root, followlinks=True):
            subfolders.sort()
            if folder != root and {"model_index.json", "config.json"}.intersection(files):
                name = Path(folder).relative_to(root).as_posix()
                found.setdefault(f"diffusers/{name}", Path(folder))
                subfolders.clear()
    return found


def _with_folder(name: str, listed: Collection[str]) -> str:
    """Complete a name that lacks its folder, as a template's must for ComfyUI to offer the file."""
    matches = [other for other in listed if other.partition("/")[2] == name]
    if name in listed or not matches:
        return name
    if len(matches) > 1:
        raise ValueError(f"Several models are named {name!r}. Choose {' or '.join(matches)}.")
    return matches[0]


def _find(model_name: str) -> tuple[str, Path]:
    """Return the kind of model and its path.

    Only a name on the list is ever made into a path, because a workflow may come from a stranger.
    """
    models = _models()
    name = _with_folder(str(model_name).replace("\\", "/"), models)
    kind, _, file = name.partition("/")
    if name in models and (path := models[name] or folder_paths.get_full_path(kind, file)):
        return kind, Path(path).absolute()
    raise ValueError(
        f"{model_name!r} is not in ComfyUI's model folders. Put the model there and choose it "
        "from the list, as checkpoints/FILE, diffusion_models/FILE or diffusers/FOLDER."
    )
