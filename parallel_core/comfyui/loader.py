"""Builds a model with ComfyUI's own loader, its denoiser's weights being views of the file.

The host keeps those views and never touches them. A worker copies them to its device.
"""

import pickle
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import comfy.model_base
import comfy.model_management
import comfy.sd
import comfy.utils
import torch
from torch import nn

from ..hardware.memory import MORE_MEMORY, is_refusal_of_ram
from ..overrides import Overrides
from . import diffusers_folder, quantised
from .mapped_file import CopyOnWrite, DamagedFile, MappedFile
from .placeholders import Placeholders
from .source import Source

_CPU = torch.device("cpu")


@dataclass
class Loaded:
    patcher: Any = None  # a stock ModelPatcher
    clip: Any = None
    vae: Any = None
    # The dtype that the stock loader would have given each weight; a view has the file's.
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    copied_bytes: int = 0  # of weights that are no views, and so take RAM in each process


def load(source: Source, *, companions: bool = False, embeddings: Any = None) -> Loaded:
    """Open `source`. With `companions`, also its text encoder and VAE, in the ordinary way."""
    try:
        return _load(source, companions, embeddings)
    except (MemoryError, OSError, RuntimeError) as error:
        if not is_refusal_of_ram(error):
            raise
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise ValueError(
            f"The system has too little memory left to open {Path(source.path).name} ({reason}). "
            f"{MORE_MEMORY}"
        ) from error


def _load(source: Source, companions: bool, embeddings: Any) -> Loaded:
    loaded, path = Loaded(), Path(source.path)
    options: dict[str, Any] = {"fp8_optimizations": source.fast_fp8}
    if source.dtype:
        options["dtype"] = source.dtype

    folder = diffusers_folder.Folder(path) if source.kind == "diffusers" else None
    file = folder.unet_file if folder else path
    weights, metadata = read_weights(file)
    views = set() if comfy.utils.DISABLE_MMAP else {w.data_ptr() for w in weights.values()}
    read_only = weights.values() if views and _is_safetensors(file) else ()

    with _mapping_weights(loaded, source), CopyOnWrite(read_only):
        if folder:
            loaded.patcher = folder.denoiser(weights, options)
            if companions:
                loaded.clip, loaded.vae = folder.companions(embeddings)
        elif source.kind == "checkpoints":
            found = comfy.sd.load_state_dict_guess_config(
                weights,
                output_vae=companions,
                output_clip=companions,
                embedding_directory=embeddings,
                model_options=options,
                metadata=metadata,
            )
            loaded.patcher, loaded.clip, loaded.vae = found[:3] if found else (None, None, None)
        else:
            loaded.patcher = comfy.sd.load_diffusion_model_state_dict(weights, options, metadata)
    if loaded.patcher is None:
        raise ValueError(
            f"ComfyUI does not recognise a diffusion model in {path.name}. Choose a checkpoint or "
            "diffusion model that the stock loaders open, or update ComfyUI."
        )
    ignored = source.dtype not in (None, loaded.patcher.model.get_dtype())
    if ignored and source.kind == "checkpoints" and not source.settled:
        raise ValueError(
            f"ComfyUI ignores weight_dtype for {path.name}, which is no full checkpoint. "
            "Move it to diffusion_models, or set weight_dtype to default."
        )
    stored = map(quantised.stored, tensors_of(loaded.patcher.model.diffusion_model).values())
    loaded.copied_bytes = sum(data.nbytes for data in stored if data.data_ptr() not in views)
    return loaded


def read_weights(path: Path) -> tuple[dict[str, torch.Tensor], Any]:
    """A file's tensors and metadata."""
    if not _is_safetensors(path):
        return _read_pickled(path), None
    file = MappedFile(path)  # ComfyUI's own reader does not compare the header with the length
    # Under dynamic VRAM that reader maps read-only too, and marks what a text encoder reads faster.
    is_dynamic = getattr(getattr(comfy, "memory_management", None), "aimdo_enabled", False)
    if is_dynamic or comfy.utils.DISABLE_MMAP:
        return comfy.utils.load_torch_file(str(path), return_metadata=True)
    return file.tensors(), file.metadata


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() in (".safetensors", ".sft")


def _read_pickled(path: Path) -> dict[str, torch.Tensor]:
    """Mapped, unlike ComfyUI's default, or every worker would read the whole file into RAM."""
    mappable = zipfile.is_zipfile(path) and not comfy.utils.DISABLE_MMAP
    try:
        contents = {**torch.load(path, map_location=_CPU, weights_only=True, mmap=mappable)}
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path.name} holds more than weights, or is damaged. Opening it could run its code, "
            "so it is refused. Use a safetensors version of the model."
        ) from error
    except Exception as error:
        # torch words a failure of the system to open or map the file as an error of its own.
        reason = str(error).partition("\n")[0] or type(error).__name__
        is_systems = isinstance(error, PermissionError | FileNotFoundError) or any(
            sign in reason for sign in ("unable to mmap", "unable to open", "error code: <")
        )
        if is_systems or is_refusal_of_ram(error):
            raise
        raise DamagedFile(path, reason) from error
    if any(getattr(weight, "itemsize", 0) == 1 for weight in contents.get("module", {}).values()):
        raise NotImplementedError(
            f"{path.name} is in fp8, with its scales in another file that ComfyUI does not read. "
            "Use the 16-bit original, or an fp8 safetensors file."
        )
    # `module` is where DeepSpeed puts them, as in HunyuanVideo's original release.
    for key in ("state_dict", "module", *(contents if len(contents) == 1 else ())):
        if isinstance(contents.get(key), dict):
            return contents[key]
    return contents


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Not `state_dict`, in which a quantised weight falls apart into data and scales."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def network_of(denoiser: nn.Module) -> nn.Module:
    """The module that a policy applies to."""
    return denoiser.unet if isinstance(denoiser, diffusers_folder.PixelUNet) else denoiser


def seam_of(denoiser: nn.Module) -> str:
    """The innermost method of a denoiser: ComfyUI's wrappers run outside it, in the host."""
    return "_forward" if hasattr(denoiser, "_forward") else "forward"


def _dtypes_of(denoiser: nn.Module) -> dict[str, torch.dtype]:
    """Before it is loaded. Under dynamic VRAM a linear has no weights yet, and notes the dtypes."""
    dtypes = {name: tensor.dtype for name, tensor in tensors_of(denoiser).items()}
    for path, layer in denoiser.named_modules(remove_duplicate=False):
        for name in ("weight", "bias"):
            if noted := getattr(layer, f"{name}_comfy_model_dtype", None):
                dtypes.setdefault(f"{path}.{name}", noted)
    return dtypes


def _mapping_weights(loaded: Loaded, source: Source) -> Overrides:
    """Makes ComfyUI's loaders stay on the CPU and assign tensors instead of copying them."""
    base_model, placeholders = comfy.model_base.BaseModel, Placeholders()
    stock, stock_init = base_model.load_model_weights, base_model.__init__

    def init(*args: Any, **kwargs: Any) -> None:
        with placeholders.building():  # only here: a text encoder or VAE copies its weights in
            stock_init(*args, **kwargs)

    def load_model_weights(model: Any, *args: Any, **kwargs: Any) -> Any:
        denoiser = model.diffusion_model
        loaded.dtypes = _dtypes_of(denoiser)
        copy_in = denoiser.load_state_dict

        def assign(weights: dict[str, torch.Tensor], **options: Any) -> Any:
            placeholders.fill_missing(denoiser, weights)
            with quantised.unconverted(denoiser, weights, loaded.dtypes):
                keys = copy_in(weights, **options | {"assign": True})
            placeholders.check_replaced(denoiser)
            return keys

        with Overrides() as assigning:
            assigning.set(denoiser, "load_state_dict", assign)
            return stock(model, *args, **kwargs)

    overrides = Overrides()
    overrides.set(base_model, "__init__", init)
    overrides.set(base_model, "load_model_weights", load_model_weights)
    overrides.set(comfy.model_management, "unet_inital_load_device", lambda *_: _CPU)
    overrides.set(comfy.model_management, "unet_offload_device", lambda: _CPU)
    if source.settled:
        overrides.set(comfy.model_management, "unet_manual_cast", lambda *_, **__: source.cast)
    return overrides
