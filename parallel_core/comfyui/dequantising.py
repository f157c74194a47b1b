"""What it costs that a layer dequantises its weight at each use, for the planner and for memory.

The format's own code is run on the meta device and counted, once for each type and shape.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..planning.tally import Tally
from ..planning.work import Load
from .formats import format_of, is_quantised
from .gguf.lora import as_low_rank
from .lora import Patches
from .rank_weights import KEY_PREFIX

# ComfyUI makes an adapter's difference in fp32 and scales it, beside up to three tensors in the
# weight's dtype.
_ADAPTER_BYTES_PER_VALUE = 8


@dataclass(frozen=True)
class _Cost:
    load: Load
    peak_bytes: int


_COSTS: dict[tuple[str, torch.Size, torch.dtype], _Cost] = {}


def dequantising_loads(network: nn.Module, dtype: torch.dtype) -> dict[nn.Module, Load]:
    """Return the work that each such layer adds to its product, at each call."""
    return {layer: _cost(weight, dtype).load for _, layer, weight in _layers(network)}


def dequantised_bytes(network: nn.Module, dtype: torch.dtype) -> int:
    """Return the most memory that any layer takes to dequantise its weight."""
    return max((_cost(weight, dtype).peak_bytes for _, _, weight in _layers(network)), default=0)


def adapted_bytes(denoiser: nn.Module, dtype: torch.dtype, lora_patches: Patches) -> int:
    """Return the most memory that any layer takes to apply its adapters at each use.

    A plain LoRA takes none, since it is added to the dequantised weight in place.
    """
    values = [
        weight.numel()
        for path, _, weight in _layers(denoiser)
        for patch in lora_patches.get(f"{KEY_PREFIX}{path}.weight", ())
        if format_of(weight).takes_loras_at_use and not as_low_rank(weight.shape, patch)
    ]
    return max(values, default=0) * (3 * dtype.itemsize + _ADAPTER_BYTES_PER_VALUE)


def _layers(network: nn.Module) -> Iterator[tuple[str, nn.Module, Tensor]]:
    for path, layer in network.named_modules():
        weight = layer._parameters.get("weight")
        if weight is not None and is_quantised(weight) and format_of(weight).dequantises_in(layer):
            yield path, layer, weight


def _cost(weight: Tensor, dtype: torch.dtype) -> _Cost:
    weight_format = format_of(weight)
    key = (weight_format.name(weight), weight.shape, dtype)
    if key not in _COSTS:
        on_meta = weight_format.moved(weight, torch.device("meta"), dtype)
        with Tally() as tally:
            weight_format.dequantised(on_meta)
        # Like the reading of weights, this does not depend on the number of tokens or prompts.
        load = Load(weights=tally.moved_bytes, operators=tally.operators)
        _COSTS[key] = _Cost(load, tally.peak_bytes)
    return _COSTS[key]
