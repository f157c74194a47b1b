"""Lets a node after ours write into the host's weights, which would otherwise end the process.

They are read-only views of the file. A write gets a copy in RAM instead, and `file_weights.py`
then finds that the model has changed. ComfyUI and the planner tell tensors apart by their exact
class, so the guard is off during a run, and while ComfyUI moves the weights.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import filterfalse
from typing import Any
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor, nn

from ...parallel_core import nested
from ...parallel_core.comfyui.formats import is_quantised
from ...parallel_core.comfyui.mapped_file import writes_in_place
from ...parallel_core.runtime.messages import is_plain_tensor


class _Memory:
    """A piece of the file's mapping, with the weights that lie in it."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.weights: list[Tensor] = []
        self.real_weights: list[Tensor] = []  # Auto's fallback makes these of the others.
        self._mapped = storage
        self._copy: torch.UntypedStorage | None = None

    def make_writable(self, view: Tensor) -> None:
        """Move the weights and this `view` of them to one copy, so that they still share it."""
        if self._copy is None:
            self._copy = self._mapped.clone()
        for tensor in (view, *self.weights, *self.real_weights):
            if _memory_of(tensor) is self:
                place = (tensor.storage_offset(), tensor.shape, tensor.stride())
                tensor.data = tensor.new_empty(0).set_(self._copy, *place)


_memories: WeakValueDictionary[int, _Memory] = WeakValueDictionary()  # The keys are addresses.


def _memory_of(value: object) -> _Memory | None:
    if not is_plain_tensor(value) or value.layout is not torch.strided:
        return None
    return _memories.get(value.untyped_storage().data_ptr())


class _Guarded(nn.Parameter):
    """A weight in the file's mapping, or a view of one."""

    is_plain = True  # It travels as its bytes.

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            # The functions of `torch.nn.init` pass their tensor by keyword.
            first = args[:1] or kwargs.get("tensor")
            for target in nested.tensors([kwargs.get("out"), writes_in_place(func) and first]):
                if memory := _memory_of(target):
                    memory.make_writable(target)
            result: Any = func(*args, **kwargs)
            if func is Tensor.to:  # Layers get the weights that they compute with through this.
                return result.as_subclass(Tensor) if isinstance(result, _Guarded) else result
            for tensor in result if isinstance(result, tuple | list) else [result]:
                if type(tensor) is Tensor and _memory_of(tensor):
                    tensor.__class__ = _Guarded
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.to(self.device), requires_grad=False).__reduce_ex__(protocol)


@cache
def _guarded_class(own: type[nn.Parameter]) -> type[nn.Parameter]:
    """A weight that shows another dtype than its file's has a class for that, and keeps it."""
    return _Guarded if own is nn.Parameter else type(own.__name__, (_Guarded, own), {})


class WriteGuard:
    """Guards the unquantised weights of one model. It lives as long as that model."""

    def __init__(
        self, model: nn.Module, read_only: Container[int], has_real_weights: Callable[[], bool]
    ) -> None:
        self._model, self._has_real_weights, self._is_on = ref(model), has_real_weights, False
        self._memories: dict[int, _Memory] = {}
        self._classes: list[tuple[Tensor, type[nn.Parameter]]] = []
        for weight in filterfalse(is_quantised, model.parameters()):
            storage = weight.untyped_storage()
            if (address := storage.data_ptr()) in read_only:
                self._memories.setdefault(address, _Memory(storage)).weights.append(weight)
                self._classes.append((weight, type(weight)))
        _memories.update(self._memories)

    def turn_on(self) -> None:
        self._is_on = True
        for weight, own in self._classes:
            weight.__class__ = _guarded_class(own)
        if self._has_real_weights() and (model := self._model()) is not None:
            for weight in model.parameters():
                if type(weight) is nn.Parameter and (memory := _memory_of(weight)):
                    memory.real_weights.append(weight)
                    weight.__class__ = _Guarded

    def turn_off(self) -> None:
        self._is_on = False
        for weight, own in self._classes:
            weight.__class__ = own
        for memory in self._memories.values():
            while memory.real_weights:
                memory.real_weights.pop().__class__ = nn.Parameter

    @contextmanager
    def lifted(self) -> Iterator[None]:
        if not self._is_on:
            yield
            return
        self.turn_off()
        try:
            yield
        finally:
            self.turn_on()
