"""Has the host's weights show the dtype that a stock loader gives them, and not their file's.

A node that calls a layer often takes the dtype for its input from that layer's weight. Converting
the weights would take as much RAM as the model has, so only their attribute `dtype` changes.
"""

from collections.abc import Mapping
from functools import cache

import torch
from torch import nn


def show_dtypes(denoiser: nn.Module, dtypes: Mapping[str, torch.dtype]) -> None:
    """Any tensor that is made of such a weight, as by `detach`, has the file's dtype again."""
    for name, weight in denoiser.named_parameters():
        if type(weight) is nn.Parameter and dtypes.get(name, weight.dtype) != weight.dtype:
            weight.__class__ = _class_for(weight.dtype, dtypes[name])


@cache
def _class_for(stored: torch.dtype, shown: torch.dtype) -> type[nn.Parameter]:
    class Unconverted(nn.Parameter):
        @property
        def dtype(self) -> torch.dtype:  # type: ignore[override]
            # A node may have converted the layer since.
            return shown if super().dtype == stored else super().dtype

    return Unconverted
