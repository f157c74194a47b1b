"""Splits one denoiser call over several devices.

The names exported here are the public interface. Every module of this package is private.
"""

from .layers.tensor.modules import ColumnParallelLinear, InputParallelConv2d, RowParallelLinear
from .layers.tensor.sharding import Shard
from .library import parallelize, shard
from .plan import Plan

__all__ = [
    "ColumnParallelLinear",
    "InputParallelConv2d",
    "Plan",
    "RowParallelLinear",
    "Shard",
    "parallelize",
    "shard",
]
