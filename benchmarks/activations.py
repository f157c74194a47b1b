"""The most memory that a call's own tensors take at once, from the operators that make them."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from parallel_core import nested


def peak_bytes(call: Callable[[], Any]) -> int:
    """It leaves out weights, inputs and a kernel's own scratch space."""
    with _Tally() as tally:
        call()
    return tally.peak


class _Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._alive: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        given = [tensor.untyped_storage() for tensor in nested.tensors([args, kwargs])]
        for storage in (tensor.untyped_storage() for tensor in nested.tensors(output)):
            if id(storage) not in self._alive and not any(storage is old for old in given):
                self._alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._alive.pop, id(storage))
        self.peak = max(self.peak, sum(self._alive.values()))
        return output
