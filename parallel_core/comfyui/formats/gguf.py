"""GGUF's quantised types."""

from typing import cast

import torch
from torch import Tensor

from ..gguf.weight import GGUFWeight
from .base import WeightFormat


class GGUF(WeightFormat):
    """Blocks of 32 or 256 consecutive values, each with its own scales."""

    def recognises(self, weight: Tensor) -> bool:
        return isinstance(weight, GGUFWeight)

    def name(self, weight: Tensor) -> str:
        return f"GGUF {cast(GGUFWeight, weight).block_layout.kind}"

    def moved(self, weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        return cast(GGUFWeight, weight.to(device)).as_dtype(dtype)
