"""What must be known of ComfyUI-GGUF's models to take them over. None of its code is called.

Its loaders build a stock model of their own layer classes, whose tensors hold a file's bytes.
"""

from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...parallel_core import nested
from ...parallel_core.comfyui.gguf.blocks import TYPES
from ...parallel_core.comfyui.gguf.file import is_gguf
from ...parallel_core.comfyui.gguf.weight import GGUFWeight, Layout
from .node_names import nodes_mentioning
from .running_prompt import running_prompt

_SIZE_MARGIN = 0.25  # The pack converts some weights, and a file may hold more than the denoiser.
_PRECISIONS = ("dequant_dtype", "patch_dtype")


def is_from_gguf_pack(patcher: ModelPatcher) -> bool:
    operations = patcher.model.model_config.custom_operations
    has_its_layers = hasattr(getattr(operations, "Linear", None), "dequant_dtype")
    return has_its_layers and "GGUF" in type(patcher).__name__


def layer_classes(patcher: ModelPatcher) -> set[type]:
    """Return the pack's classes of layers, if the model has any. They compute what stock's do."""
    operations = patcher.model.model_config.custom_operations
    members = (getattr(operations, name) for name in dir(operations) if name[0] != "_")
    return {member for member in members if hasattr(member, "dequant_dtype")}


def candidate_files(patcher: ModelPatcher) -> list[Path]:
    """List the files that the model may have come from, the likeliest first.

    The pack does not record its file, so only a comparison of the weights can tell.
    """
    size = sum(as_gguf_weight(weight).nbytes for weight in patcher.model.parameters())
    roots = map(Path, folder_paths.get_folder_paths("diffusion_models"))
    names = {
        root.absolute() / name: name.replace("\\", "/")
        for root in roots
        for name in folder_paths.recursive_search(str(root))[0]
        if is_gguf(name)
    }
    distances = {path: abs(path.stat().st_size - size) for path in names if path.is_file()}
    inputs = nested.leaves([node.get("inputs") for node in running_prompt().values()])
    texts = {text.replace("\\", "/") for text in inputs if isinstance(text, str)}
    # A node may have computed the name, so files of about the right size come after those named.
    found = [p for p in distances if names[p] in texts or distances[p] < _SIZE_MARGIN * size]
    return sorted(found, key=lambda path: (names[path] not in texts, distances[path]))


def as_gguf_weight(weight: Any) -> Tensor:
    """Return one of the pack's tensors as our loader would give it, and any other as it is."""
    if not hasattr(weight, "tensor_type"):
        return weight
    kind, data = getattr(weight.tensor_type, "name", None), weight.as_subclass(Tensor)
    if kind == "BF16" and data.dtype == torch.uint8:
        return data.view(torch.bfloat16).view(weight.shape)
    if kind not in TYPES:
        return data
    blocks = data.view(-1, TYPES[kind].nbytes)
    return GGUFWeight(blocks, Layout(kind, tuple(weight.shape)), torch.float32)


def warnings_of(patcher: ModelPatcher) -> tuple[str, ...]:
    """Tell of the Advanced loader's choices of 16 bits, which only change how values round."""
    linear = patcher.model.model_config.custom_operations.Linear
    names = [n for n in _PRECISIONS if getattr(linear, n, None) not in (None, torch.float32)]
    if not names:
        return ()
    return (
        f"The workers do not follow {' and '.join(names)} of {nodes_mentioning(*_PRECISIONS)}: "
        "they dequantise in fp32, and add LoRAs in the compute dtype, so values round differently",
    )
