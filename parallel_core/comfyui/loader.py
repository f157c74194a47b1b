"""Builds a model with ComfyUI's own loader, its denoiser's weights being views of the file.

The host keeps those views and never touches them. A worker copies them to its device.
"""

import pickle
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import comfy.model_management
import comfy.sd
import comfy.utils
import torch
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE
from torch import nn

from ..hardware.memory import MORE_MEMORY, is_refusal_of_ram
from ..overrides import Overrides
from . import diffusers_folder
from .formats import is_quantised, note_input_groups, stored_values
from .formats.scaled import unconverted
from .gguf import file as gguf_file
from .gguf.loading import fit_to_layers, load_quantised
from .mapped_file import CopyOnWrite, DamagedFile, MappedFile
from .placeholders import Placeholders
from .setup import cast_at_use
from .source import Source, Stamp, stamp_of

_CPU = torch.device("cpu")


@dataclass
class Loaded:
    """An opened model.

    Attributes:
        patcher: The model, in a stock patcher.
        clip: The text encoder, if it was asked for and the file has one.
        vae: The VAE, likewise.
        dtypes: The dtype that the stock loader would have given each weight. A view has the file's.
        copied_bytes: The size of the weights that are no views, and so take RAM in each process.
        read_only: The addresses of the views into which nothing can write.
        missing: The names of the denoiser's weights that the file lacks.
        stamp: The file as it was when it was opened.
    """

    patcher: ModelPatcher = None
    clip: CLIP | None = None
    vae: VAE | None = None
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    copied_bytes: int = 0
    read_only: set[int] = field(default_factory=set)
    missing: list[str] = field(default_factory=list)
    stamp: Stamp | None = None


def load(
    source: Source, *, companions: bool = False, embeddings: list[str] | None = None
) -> Loaded:
    """Open `source`. With `companions`, also its text encoder and VAE, in the ordinary way.

    `embeddings` are the folders in which the text encoder looks for embeddings.
    """
    try:
        return _load(source, companions, embeddings)
    except KeyError as error:
        # ComfyUI reads a model's sizes off certain weights, and does not ask whether they exist.
        if not str(key := error.args[0]).endswith((".weight", ".bias")):
            raise
        raise ValueError(
            f"{Path(source.path).name} lacks the weight {key}, without which ComfyUI cannot build "
            "its model. It is a part of a model, or its conversion was not finished. Use a "
            "complete file."
        ) from error
    except (MemoryError, OSError, RuntimeError) as error:
        if not is_refusal_of_ram(error):
            raise
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise ValueError(
            f"The system has too little memory left to open {Path(source.path).name} ({reason}). "
            f"{MORE_MEMORY}"
        ) from error


def _load(source: Source, companions: bool, embeddings: list[str] | None) -> Loaded:
    path = Path(source.path)
    source.check_unchanged()
    loaded = Loaded(stamp=stamp_of(path))
    options: dict[str, object] = {"fp8_optimizations": source.fast_fp8}
    if source.dtype:
        options["dtype"] = source.dtype

    folder = diffusers_folder.Folder(path) if source.kind == "diffusers" else None
    file = folder.unet_file if folder else path
    weights, metadata = read_weights(file)
    source.check_unchanged()
    in_file = [] if comfy.utils.DISABLE_MMAP else list(map(stored_values, weights.values()))
    views = {data.data_ptr() for data in in_file}
    read_only = in_file if _is_safetensors(file) or gguf_file.is_gguf(file) else ()
    loaded.read_only = views if read_only else set()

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
        elif any(map(is_quantised, weights.values())):  # Only GGUF's are read as such.
            loaded.patcher = load_quantised(source, weights, options, metadata)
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
    if source.compute or source.force_cast:
        cast_at_use(loaded.patcher.model, source.force_cast)
    note_input_groups(loaded.patcher.model.diffusion_model)
    stored = map(stored_values, tensors_of(loaded.patcher.model.diffusion_model).values())
    loaded.copied_bytes = sum(data.nbytes for data in stored if data.data_ptr() not in views)
    return loaded


def read_weights(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str] | None]:
    """Return a file's tensors and metadata."""
    if gguf_file.is_gguf(path):
        return gguf_file.read(path, copy=comfy.utils.DISABLE_MMAP)
    if not _is_safetensors(path):
        return _read_pickled(path), None
    # This check is made in any case, as ComfyUI's reader does not compare header and length.
    file = MappedFile(path)
    # Under dynamic VRAM ComfyUI's reader maps read-only too, and speeds a text encoder's load up.
    if pages_weights() or comfy.utils.DISABLE_MMAP:
        return comfy.utils.load_torch_file(str(path), return_metadata=True)
    return file.tensors(), file.metadata


def pages_weights() -> bool:
    """Whether ComfyUI runs with dynamic VRAM."""
    return getattr(getattr(comfy, "memory_management", None), "aimdo_enabled", False)


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() in (".safetensors", ".sft")


def _read_pickled(path: Path) -> dict[str, torch.Tensor]:
    """Map the file, as ComfyUI would not. Otherwise every worker would read it all into RAM."""
    mappable = zipfile.is_zipfile(path) and not comfy.utils.DISABLE_MMAP
    try:
        contents = {**torch.load(path, map_location=_CPU, weights_only=True, mmap=mappable)}
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path.name} holds more than weights, or is damaged. Opening it could run its code, "
            "so it is refused. Use a safetensors version of the model."
        ) from error
    except Exception as error:
        # Torch words a failure of the system to open or map the file as an error of its own.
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
    # DeepSpeed puts the weights under `module`, as in HunyuanVideo's original release.
    keys = ["state_dict", "module"]
    if len(contents) == 1:
        keys += contents
    for key in keys:
        if isinstance(contents.get(key), dict):
            return contents[key]
    return contents


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return parameters and buffers. `state_dict` would split a quantised weight in two."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def network_of(denoiser: nn.Module) -> nn.Module:
    """Return the module that a policy applies to."""
    return denoiser.unet if isinstance(denoiser, diffusers_folder.PixelUNet) else denoiser


def seam_of(denoiser: nn.Module) -> str:
    """Name a denoiser's innermost method. ComfyUI's wrappers run outside it, in the host."""
    return "_forward" if hasattr(denoiser, "_forward") else "forward"


def _dtypes_of(denoiser: nn.Module) -> dict[str, torch.dtype]:
    """Return the dtypes of a denoiser that has been built, and has not loaded its weights.

    Under dynamic VRAM a linear has no weights at that point, and only notes their dtypes.
    """
    dtypes = {name: tensor.dtype for name, tensor in tensors_of(denoiser).items()}
    for path, layer in denoiser.named_modules(remove_duplicate=False):
        for name in ("weight", "bias"):
            if noted := getattr(layer, f"{name}_comfy_model_dtype", None):
                dtypes.setdefault(f"{path}.{name}", noted)
    return dtypes


def _mapping_weights(loaded: Loaded, source: Source) -> Overrides:
    """Make ComfyUI's loaders stay on the CPU and assign tensors instead of copying them."""
    placeholders = Placeholders()
    stock, stock_init = BaseModel.load_model_weights, BaseModel.__init__

    def init(*args: object, **kwargs: object) -> None:
        # Only the denoiser gets placeholders. A text encoder or a VAE copies its weights in.
        with placeholders.building():
            stock_init(*args, **kwargs)

    def load_model_weights(model: BaseModel, *args: object, **kwargs: object) -> object:
        denoiser = model.diffusion_model
        loaded.dtypes = _dtypes_of(denoiser)
        copy_in = denoiser.load_state_dict

        def assign(weights: dict[str, torch.Tensor], **options: object) -> object:
            if gguf_file.is_gguf(source.path):
                fit_to_layers(model, weights, loaded.dtypes)
            placeholders.fill_missing(denoiser, weights)
            with unconverted(denoiser, weights, loaded.dtypes):
                keys = copy_in(weights, **options | {"assign": True})
            placeholders.check_replaced(denoiser)
            loaded.missing = keys.missing_keys
            return keys

        with Overrides() as assigning:
            assigning.set(denoiser, "load_state_dict", assign)
            return stock(model, *args, **kwargs)

    overrides = Overrides()
    overrides.set(BaseModel, "__init__", init)
    overrides.set(BaseModel, "load_model_weights", load_model_weights)
    overrides.set(comfy.model_management, "unet_inital_load_device", lambda *_: _CPU)
    overrides.set(comfy.model_management, "unet_offload_device", lambda: _CPU)
    if source.settled:
        overrides.set(comfy.model_management, "unet_manual_cast", lambda *_, **__: source.cast)
    return overrides
