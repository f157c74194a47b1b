"""What it costs that a layer dequantises its weight at each use, for the planner and for memory.

The format's own code is run on the meta device and counted, once for each type and shape.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..planning.tally import Tally
from ..planning.work import Load
from .formats import format_of, is_quantised
from .rank_weights import KEY_PREFIX

# ComfyUI makes an adapter's difference in fp32, scales that, and casts it to the weight's dtype.
_LORA_BYTES_PER_VALUE = 8


@dataclass(frozen=True)
class _Cost:
    load: Load
    peak_bytes: int


_COSTS: dict[tuple[str, torch.Size, torch.dtype], _Cost] = {}


def dequantising_loads(network: nn.Module, dtype: torch.dtype) -> dict[nn.Module, Load]:
    """Return the work that each such layer adds to its product, at each call."""
    return {layer: _cost(weight, dtype).load for _, layer, weight in _layers(network)}


def dequantised_bytes(denoiser: nn.Module, dtype: torch.dtype, lora_keys: Container[str]) -> int:
    """Return the most memory that any layer takes while it runs, beside its stored weight."""
    largest = 0
    for path, _, weight in _layers(denoiser):
        largest = max(largest, _cost(weight, dtype).peak_bytes)
        if f"{KEY_PREFIX}{path}.weight" in lora_keys and format_of(weight).takes_loras_at_use:
            largest = max(largest, weight.numel() * (2 * dtype.itemsize + _LORA_BYTES_PER_VALUE))
    return largest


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
