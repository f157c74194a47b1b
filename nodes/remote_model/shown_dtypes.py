"""Has the host's weights show the dtype that a stock loader gives them, and not their file's.

A node that calls a layer often takes the dtype for its input from that layer's weight. Converting
the weights would take as much RAM as the model has, so only their attribute `dtype` changes.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache

import torch
from torch import nn


def show_dtypes(denoiser: nn.Module, dtypes: Mapping[str, torch.dtype]) -> None:
    """Any tensor that is made of such a weight, as by `detach`, has the file's dtype again."""
    for name, weight in denoiser.named_parameters():
        if type(weight) is nn.Parameter and dtypes.get(name, weight.dtype) != weight.dtype:
            weight.__class__ = _class_for(weight.dtype, dtypes[name])


@contextmanager
def as_plain_parameters(model: nn.Module) -> Iterator[None]:
    """Torch makes no new parameter of one that has such a class, as ComfyUI does to save it."""
    shown = [(weight, type(weight)) for weight in model.parameters() if isinstance(weight, _Shown)]
    for weight, _ in shown:
        weight.__class__ = nn.Parameter  # type: ignore[assignment]
    try:
        yield
    finally:
        for weight, own in shown:
            weight.__class__ = own


class _Shown(nn.Parameter):
    """The base of the classes that show another dtype."""


@cache
def _class_for(stored: torch.dtype, shown: torch.dtype) -> type[nn.Parameter]:
    class Unconverted(_Shown):
        @property
        def dtype(self) -> torch.dtype:  # type: ignore[override]
            # A node may have converted the layer since.
            return shown if super().dtype == stored else super().dtype

    return Unconverted
