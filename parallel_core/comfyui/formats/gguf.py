"""GGUF's quantised types."""

from typing import cast

import torch
from torch import Tensor, nn

from ...layers.tensor.shard_spec import ShardSpec
from ..gguf.shards import shard_of
from ..gguf.weight import GGUFWeight
from .base import WeightFormat


class GGUF(WeightFormat):
    """Blocks of 32 or 256 consecutive values, each with its own scales."""

    takes_loras_at_use = True

    def recognises(self, weight: Tensor) -> bool:
        return isinstance(weight, GGUFWeight)

    def name(self, weight: Tensor) -> str:
        return f"GGUF {cast(GGUFWeight, weight).block_layout.kind}"

    def moved(self, weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        return cast(GGUFWeight, weight.to(device)).as_dtype(dtype)

    def dequantises_in(self, layer: nn.Module) -> bool:
        return True

    def dequantised(self, weight: Tensor) -> Tensor:
        return cast(GGUFWeight, weight).dequantised()

    def take(self, weight: Tensor, spec: ShardSpec) -> Tensor:
        return shard_of(cast(GGUFWeight, weight), spec)
