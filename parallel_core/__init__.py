"""Splits one denoiser call over several devices.

The names exported here are the public interface. Every module of this package is private.
"""

from .layers.shard import Shard
from .layers.tensor import ColumnParallelLinear, InputParallelConv2d, RowParallelLinear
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
