"""Reads a GGUF file with the `gguf` package, as read-only views."""

import math
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..mapped_file import DamagedFile
from .blocks import TYPES
from .weight import GGUFWeight, Layout

if TYPE_CHECKING:
    from gguf import GGUFReader, ReaderTensor

_PLAIN_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# A file that has this prefix may hold text encoders and a VAE too.
_PREFIX = "model.diffusion_model."
# A converter reshapes a tensor whose rows do not fill whole blocks, and notes its shape here.
_SHAPE_KEY = "comfy.gguf.orig_shape."
_SDXL_KEYS = {"label_emb.0.0.weight", "add_embedding.linear_1.weight"}
_OTHER_TYPES = "Use a file in Q8_0, Q4_0 to Q5_1, Q2_K to Q6_K, or 16 bits."


def is_gguf(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".gguf"


def read(path: Path, copy: bool = False) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the denoiser's tensors and the file's metadata. With `copy` none is a view."""
    reader = _open(path)
    stored = {tensor.name: tensor for tensor in reader.tensors}
    if any(name.startswith(_PREFIX) for name in stored):
        stored = {n.removeprefix(_PREFIX): t for n, t in stored.items() if n.startswith(_PREFIX)}
    _check_contents(path, reader, stored)
    try:
        shapes = {name: _shape_of(tensor, reader) for name, tensor in stored.items()}
        # ComfyUI detects some models, such as LTX 2, by the text of their `config`.
        texts = (f for f in reader.fields.values() if [t.name for t in f.types] == ["STRING"])
        metadata = {field.name: bytes(field.parts[-1]).decode() for field in texts}
    except (ValueError, TypeError) as error:
        raise DamagedFile(path, error) from error
    if stored.keys() & _SDXL_KEYS:
        # stable-diffusion.cpp stores these linears as convolutions, and ComfyUI would see no SDXL.
        projections = [n for n in shapes if n.endswith((".proj_in.weight", ".proj_out.weight"))]
        shapes |= {name: shapes[name][:2] for name in projections if shapes[name][2:] == (1, 1)}
    return {name: _tensor(stored[name], shapes[name], copy) for name in stored}, metadata


def _open(path: Path) -> "GGUFReader":
    try:
        import gguf
    except ImportError as error:
        raise ValueError(
            f"{path.name} is a GGUF file, and the gguf package that reads it cannot be imported "
            f"({error}). With ComfyUI's Python, run: python -m pip install gguf"
        ) from None
    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        if "GGMLQuantizationType" in str(error):
            raise ValueError(
                f"{path.name} has weights of a type that the gguf package does not know "
                f"({error}). {_OTHER_TYPES}"
            ) from error
        raise DamagedFile(path, f"the gguf package says: {error}") from error
    if reader.byte_order != "I":
        raise ValueError(f"{path.name} is for big-endian machines. Use the model's usual file.")
    return reader


def _check_contents(path: Path, reader: "GGUFReader", stored: dict[str, "ReaderTensor"]) -> None:
    # The architecture's name tells little: new models bring new ones, and some files have none.
    # But llama.cpp gives the layers of all of its models the same names.
    if any(name == "token_embd.weight" or "blk" in name.split(".")[:2] for name in stored):
        field = reader.get_field("general.architecture")
        named = f" ({bytes(field.parts[-1]).decode(errors='replace')})" if field else ""
        raise ValueError(
            f"{path.name} holds a language model or text encoder{named}, and no diffusion model. "
            "Choose the diffusion model's file here, and load this one with a CLIP loader for GGUF."
        )
    # ComfyUI counts a model's blocks by their names, and so might take a part for a smaller model.
    if (parts := reader.get_field("split.count")) and parts.parts[-1][0] > 1:
        raise ValueError(
            f"{path.name} is one of the {parts.parts[-1][0]} files of a split GGUF model. Join "
            "them with llama.cpp's llama-gguf-split --merge, or use the model's single file."
        )
    kinds = {tensor.tensor_type.name for tensor in stored.values()}
    if lacking := sorted(kinds - TYPES.keys() - _PLAIN_TYPES.keys()):
        raise ValueError(
            f"{path.name} has weights of the type {' and '.join(lacking)}, which Distri cannot "
            f"dequantise. {_OTHER_TYPES}"
        )


def _shape_of(tensor: "ReaderTensor", reader: "GGUFReader") -> tuple[int, ...]:
    field = reader.get_field(_SHAPE_KEY + tensor.name)
    if field is None:
        return tuple(reversed(tensor.shape.tolist()))  # GGUF lists the innermost axis first.
    shape = tuple(int(field.parts[index][0]) for index in field.data)
    if math.prod(shape) != tensor.n_elements or min(shape, default=0) < 0:
        raise ValueError(f"the shape of {tensor.name} does not match its bytes")
    return shape


def _tensor(tensor: "ReaderTensor", shape: tuple[int, ...], copy: bool) -> Tensor:
    array: Any = tensor.data.reshape(-1).view("uint8")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        data = torch.from_numpy(array.copy() if copy else array)
    kind = tensor.tensor_type.name
    if kind in _PLAIN_TYPES:
        return data.view(_PLAIN_TYPES[kind]).view(shape)
    # ComfyUI would prefer fp16 for a file of fp16 weights. With fp32 it chooses by the model and
    # the device alone, as it does for ComfyUI-GGUF's loader.
    return GGUFWeight(data.view(-1, TYPES[kind].nbytes), Layout(kind, shape), torch.float32)
