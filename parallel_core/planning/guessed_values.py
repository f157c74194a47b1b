"""Lets a forward that reads values before its blocks be traced, although meta tensors have none."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from ..nested import Inputs
from .meta import SCALAR_READS


class GuessedValues(TorchDispatchMode):
    """During one trace, a number that is read is zero, and a boolean index selects everything.

    So a mask seems to be uniform and to drop no token, which makes the blocks' work an upper bound.
    """

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Inputs | None = None,
    ) -> object:
        name = func.overloadpacket.__name__
        if name in SCALAR_READS and args[0].is_meta:
            return func(torch.zeros((), dtype=args[0].dtype, device="cpu"))
        if name == "index":
            args = (args[0], [axis for index in args[1] for axis in _as_positions(index)])
        return func(*args, **kwargs or {})


def _as_positions(index: Tensor | None) -> list[Tensor | None]:
    if index is None or not (index.is_meta and index.dtype == torch.bool):
        return [index]
    return [index.new_empty(index.numel(), dtype=torch.long)] * index.ndim
