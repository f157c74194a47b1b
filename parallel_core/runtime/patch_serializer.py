"""Nodes' functions and objects on their way to the workers.

They are pickled at every call, since their pack may change them. Their tensors go by number, and
travel only when they are new, so a patch with weights costs little after its first call.
"""

import io
import itertools
import pickle
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..layers.model_patches import PatchRejected

_numbers = itertools.count()


def same_values(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and a.device == b.device and torch.equal(a, b)


class _Pickler(cloudpickle.Pickler):
    reference: Callable[[Any], Any]

    def persistent_id(self, value: Any) -> Any:
        return self.reference(value)


class _Unpickler(pickle.Unpickler):
    resolve: Callable[[Any], Any]

    def persistent_load(self, reference: Any) -> Any:
        return self.resolve(reference)


def _dumps(value: Any, reference: Callable[[Any], Any]) -> bytes:
    pickler = _Pickler(stream := io.BytesIO())
    pickler.reference = reference
    pickler.dump(value)
    return stream.getvalue()


@dataclass(frozen=True)
class SerializedPatches:
    pickles: dict[str, bytes]  # by kind
    tensors: dict[int, Tensor]  # that they refer to
    alive: frozenset[int]  # the numbers that a later call may refer to


class PatchSerializer:
    """The host's side, for one run."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()  # each tensor's number, and how it was then

    def pack(
        self, values: Mapping[str, Any], inspect: Callable[[str, Any], None]
    ) -> SerializedPatches:
        """`inspect` sees every object on the way, with its kind, and may raise."""
        tensors: dict[int, Tensor] = {}

        def reference(kind: str, value: Any) -> Any:
            if type(value) in (Tensor, nn.Parameter):
                tensors[number := self._number(value)] = value
                return (number, isinstance(value, nn.Parameter))
            if isinstance(value, torch.device) and value.type != "cpu":
                return "device"
            return inspect(kind, value)

        pickles = {kind: _dumps(value, partial(reference, kind)) for kind, value in values.items()}
        return SerializedPatches(
            pickles, tensors, frozenset(number for number, _ in self._known.values())
        )

    def _number(self, tensor: Tensor) -> int:
        number, then = self._known.get(tensor, (None, None))
        # Inference tensors count no versions. Weights are too large to compare, and stay put.
        if isinstance(tensor, nn.Parameter):
            if then != tensor.data_ptr():
                number, _ = self._known[tensor] = (next(_numbers), tensor.data_ptr())
        elif then is None or not same_values(then, tensor):
            number, _ = self._known[tensor] = (next(_numbers), tensor.clone())
        return number


class PatchDeserializer:
    """A worker's side, for one run. What was on the host's GPU goes to this worker's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: dict[int, Tensor] = {}
        self._values: dict[str, tuple[Any, Any]] = {}

    def receive(self, tensors: Mapping[int, tuple[Tensor, bool] | None]) -> None:
        """Each with whether it was on a GPU. None is one to keep, and all others go."""
        with torch.inference_mode(False):  # so that they count their versions
            self._tensors = {
                number: self._tensors[number]
                if new is None
                else new[0].to(self._device if new[1] else "cpu", copy=True)
                for number, new in tensors.items()
            }

    def unpack(self, kind: str, pickled: bytes, run: int) -> Any:
        """The same object as last time, while its run and its pickle are the same."""
        if self._values.get(kind, (None,))[0] != (run, pickled):
            unpickler = _Unpickler(io.BytesIO(pickled))
            unpickler.resolve = self._resolve
            with torch.inference_mode(False):
                self._values[kind] = ((run, pickled), unpickler.load())
            # A first pickling leaves notes on classes, which `pure` would take for a change.
            _dumps(self._values[kind][1], lambda part: 0 if isinstance(part, Tensor) else None)
        return self._values[kind][1]

    def _resolve(self, reference: Any) -> Any:
        if reference == "device":
            return self._device
        tensor = self._tensors[reference[0]]
        return nn.Parameter(tensor, requires_grad=False) if reference[1] else tensor


@contextmanager
def pure(value: Any, device: torch.device) -> Iterator[None]:
    """Objects if `value` changes in the block, or draws random numbers.

    The host's own copy would know nothing of either, and its nodes may count on both.
    """
    seen: list[Tensor] = []  # so that no id is used twice

    def reference(part: Any) -> Any:
        if not isinstance(part, Tensor):
            return None
        seen.append(part)
        return (id(part), 0 if part.is_inference() else part._version)

    def chance() -> Any:
        on_gpu = [torch.cuda.get_rng_state()] if device.type == "cuda" else []
        return random.getstate(), [s.numpy().tobytes() for s in (torch.get_rng_state(), *on_gpu)]

    state, dice = _dumps(value, reference), chance()
    yield
    if chance() != dice:
        raise PatchRejected(PatchRejected.USES_RANDOMNESS)
    if _dumps(value, reference) != state:
        raise PatchRejected(PatchRejected.KEEPS_STATE)
