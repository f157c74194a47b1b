"""Counts what some code's operators allocate, read and write, on any device."""

import weakref
from collections.abc import Mapping, Sequence

from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from .. import nested


class Tally(TorchDispatchMode):
    """Follows the operators that run within it, and the storages that they make and free.

    Attributes:
        peak_bytes: The most that those storages have held at once, without kernels' scratch space.
        moved_bytes: What the operators have read and written. A view moves nothing.
        operators: How many of them have moved any.
    """

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = self.moved_bytes = self.operators = 0
        self._alive: dict[int, int] = {}

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # A quantised weight then runs operators on what it stores.
        output = func(*args, **kwargs or {})
        given, made = nested.tensors([args, kwargs]), nested.tensors(output)
        old, writes = [tensor.untyped_storage() for tensor in given], func._schema.is_mutable
        for storage in (tensor.untyped_storage() for tensor in made):
            if id(storage) not in self._alive and not any(storage is other for other in old):
                self._alive[id(storage)], writes = storage.nbytes(), "empty" not in func.__name__
                weakref.finalize(storage, self._alive.pop, id(storage))
        self.peak_bytes = max(self.peak_bytes, sum(self._alive.values()))
        if writes:
            self.moved_bytes += sum({id(t): t.nbytes for t in (*given, *made)}.values())
            self.operators += 1
        return output
