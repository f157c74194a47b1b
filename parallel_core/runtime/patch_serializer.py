"""Nodes' model patches and attention overrides, on their way to the workers.

They are pickled at every call, since their pack may change them. Their tensors go by number, and
travel only when they are new, so a patch with weights costs little after its first call.
"""

import importlib
import io
import itertools
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import nested
from ..comfyui import second_model
from ..comfyui.second_model import SecondModel
from ..comm.downloads import differs, download
from ..foreign_code import is_foreign, is_foreign_module
from ..layers.model_patches import PatchRejected
from .messages import is_plain_tensor
from .remote_vae import RemoteVae, VaeOutline
from .withheld import Tripwire, Withheld, tripwire_for

# A pickle refers to some parts by their kind, and then what a worker needs to find or make them.
Reference = tuple[Any, ...]

_numbers = itertools.count()


class _Pickler(cloudpickle.Pickler):
    """Pickles one value, less the parts for which `reference` returns a stand-in."""

    reference: Callable[[object], object]

    def persistent_id(self, value: object) -> object:
        return self.reference(value)

    def reducer_override(self, value: object) -> object:
        # A pack's wrapper may bear a stock function's names, by which a worker finds the original.
        is_a_packs = type(value) is FunctionType and is_foreign(value)
        if is_a_packs and not is_foreign_module(str(value.__module__)):
            return self._dynamic_function_reduce(value)
        # cloudpickle knows no subclass of a module, such as `torch.backends`.
        name = getattr(value, "__name__", "") if isinstance(value, ModuleType) else ""
        if type(value) is not ModuleType and name and sys.modules.get(name) is value:
            return importlib.import_module, (name,)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    """Loads one such pickle in a worker. `resolve` turns each stand-in into its object."""

    resolve: Callable[[Reference], object]

    def persistent_load(self, reference: Reference) -> object:
        return self.resolve(reference)


def _dumps(value: object, reference: Callable[[object], object]) -> bytes:
    """Pickle `value`. Where `reference` returns anything but None, that stands for the part."""
    pickler = _Pickler(stream := io.BytesIO())
    pickler.reference = reference
    pickler.dump(value)
    return stream.getvalue()


def try_pickling(value: object, inspect: Callable[[object], object]) -> None:
    """Raise what serializing `value` would, without copying a tensor."""

    def reference(part: object) -> object:
        return 0 if is_plain_tensor(part) else inspect(part)

    _dumps(value, reference)


@dataclass(frozen=True)
class SerializedPatches:
    pickles: dict[str, bytes]  # There is one for each kind: "patches" and "override".
    tensors: dict[int, Tensor]  # The pickles refer to these by their numbers.
    alive: frozenset[int]  # A later call may refer to these numbers, so workers keep them.
    # These are the VAE's answers by their question's key. All calls of a run share the one dict.
    answers: dict[str, object] = field(default_factory=dict)


class PatchSerializer:
    """The host's side, for one run, in which a tensor keeps its number until it changes."""

    def __init__(self) -> None:
        # Each tensor has its number, and a copy or an address by which a change is found.
        self._known = WeakIdKeyDictionary()
        self._answers: dict[str, object] = {}

    def serialize(
        self, values: Mapping[str, object], inspect: Callable[[str, object], Reference | None]
    ) -> SerializedPatches:
        """`values` are by kind. `inspect` sees every part of them, with its kind, and may raise.

        It may also return a reference to stand for the part, which `deserialize` is to `find`.
        """
        tensors: dict[int, Tensor] = {}
        self._forget_changed()

        def reference(kind: str, value: object) -> Reference | None:
            if is_plain_tensor(value):
                tensors[number := self._number(value)] = value
                return ("tensor", number, isinstance(value, nn.Parameter))
            if isinstance(value, torch.device) and value.type != "cpu":
                return ("device",)
            if isinstance(value, Withheld):
                return ("withheld", *value)
            return inspect(kind, value)

        pickles = {kind: _dumps(value, partial(reference, kind)) for kind, value in values.items()}
        alive = frozenset(number for number, _ in self._known.values())
        return SerializedPatches(pickles, tensors, alive, self._answers)

    def _forget_changed(self) -> None:
        """Inference tensors count no versions, so all are compared by value, in one read."""
        copies = [(t, copy) for t, (_, copy) in self._known.items() if isinstance(copy, Tensor)]
        flags = download([differs(tensor, copy) for tensor, copy in copies])
        for (tensor, _), has_changed in zip(copies, flags, strict=True):
            if has_changed:
                del self._known[tensor]

    def _number(self, tensor: Tensor) -> int:
        number, earlier = self._known.get(tensor, (None, None))
        # Parameters are too large to copy, and are not written in place, so their address will do.
        if isinstance(tensor, nn.Parameter):
            if earlier != tensor.data_ptr():
                number, _ = self._known[tensor] = (next(_numbers), tensor.data_ptr())
        elif earlier is None:
            number, _ = self._known[tensor] = (next(_numbers), tensor.clone())
        return number


class PatchDeserializer:
    """A worker's side, for one run. What was on the host's GPU goes to this worker's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: dict[int, Tensor] = {}
        self._answers: dict[str, object] = {}
        self.second_models: Mapping[int, SecondModel] = {}  # They belong to the call's model.
        # Each kind has its last options, with the run and the pickle that they came from.
        self._sources: dict[str, tuple[int, bytes]] = {}
        self._options: dict[str, dict[str, object]] = {}

    @property
    def tensors(self) -> list[Tensor]:
        return list(self._tensors.values())

    def receive(self, tensors: Mapping[int, tuple[Tensor, bool] | None]) -> None:
        """Take the `tensors` of `EncodedPatches`, and drop all others."""
        received = {}
        with torch.inference_mode(False):  # They must count versions, for `requiring_purity`.
            for number, new in tensors.items():
                if new is None:
                    received[number] = self._tensors[number]
                else:
                    tensor, was_on_gpu = new
                    received[number] = tensor.to(self._device if was_on_gpu else "cpu", copy=True)
        self._tensors = received

    def receive_answers(self, answers: Mapping[str, tuple[object, bool] | None]) -> None:
        """Take the `answers` of `EncodedPatches`, and drop all others."""
        for key in self._answers.keys() - answers.keys():
            del self._answers[key]
        for key, new in answers.items():
            if new is not None:
                device = self._device if new[1] else torch.device("cpu")
                self._answers[key] = nested.map_tensors(partial(Tensor.to, device=device), new[0])

    def forget(self) -> None:
        """Have the next call start from the host's objects, as this one has stopped halfway."""
        self._sources.clear()

    def deserialize(
        self, kind: str, pickled: bytes, run: int, find: Callable[..., object] | None = None
    ) -> Any:
        """Return entries for `transformer_options`: the same objects, while nothing has changed."""
        if self._sources.get(kind) != (run, pickled):
            unpickler = _Unpickler(io.BytesIO(pickled))
            unpickler.resolve = partial(self._resolve, find)
            with torch.inference_mode(False):
                self._options[kind] = unpickler.load()
            self._sources[kind] = (run, pickled)
            # A first pickling leaves notes on classes, which `requiring_purity` would take for a
            # change. So that one is done here.
            if find is None:  # Otherwise the caller does it, as it knows what to leave out.
                _dumps(self._options[kind], lambda part: 0 if _is_opaque(part) else None)
        return self._options[kind]

    def _resolve(self, find: Callable[..., object] | None, reference: Reference) -> object:
        kind, *details = reference
        if kind == "device":
            return self._device
        if kind == "withheld":
            return tripwire_for(Withheld(*details))
        if kind == "vae":
            return RemoteVae(VaeOutline(*details), self._answers)
        if kind == second_model.SECOND_MODEL:
            number, path = details
            return self.second_models[number].part(path)
        if find and kind != "tensor":
            return find(*reference)
        number, is_parameter = details
        tensor = self._tensors[number]
        return nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


def _is_opaque(part: object) -> bool:
    """Whether a worker leaves out the contents of this part, when it pickles patches again."""
    if isinstance(part, Tensor | Tripwire | RemoteVae):
        return True
    return isinstance(part, nn.Module) and part in second_model.LAYERS


@contextmanager
def requiring_purity(
    patches: object, device: torch.device, is_left_out: Callable[[object], bool] = lambda _: False
) -> Iterator[None]:
    """Raise `PatchRejected` if `patches` change within the block, or random numbers are drawn.

    The host's own copy would know nothing of either, and its nodes may count on both. Only a patch
    that has encoded an image may change, to keep the result: the host's copy would encode it too.
    """
    seen: list[Tensor] = []  # Holding them keeps their ids from being used again.
    encodings: dict[RemoteVae, int] = {}

    def reference(part: object) -> object:
        if isinstance(part, Tripwire):
            return type(part).trip() if type(part).was_used else 0
        if isinstance(part, RemoteVae):
            if part.rejection:
                raise part.rejection
            return encodings.setdefault(part, part.encodings)
        if isinstance(part, nn.Module) and part in second_model.LAYERS:
            return repr(second_model.settings_of(part))
        if not isinstance(part, Tensor):
            return id(part) if is_left_out(part) else None
        seen.append(part)
        return (id(part), 0 if part.is_inference() else part._version)

    def generator_states() -> object:
        on_gpu = [torch.cuda.get_rng_state()] if device.type == "cuda" else []
        return random.getstate(), [s.numpy().tobytes() for s in (torch.get_rng_state(), *on_gpu)]

    state, generators = _dumps(patches, reference), generator_states()
    yield
    if generator_states() != generators:
        raise PatchRejected(PatchRejected.USES_RANDOMNESS)
    has_changed = _dumps(patches, reference) != state
    if has_changed and all(vae.encodings == earlier for vae, earlier in encodings.items()):
        raise PatchRejected(PatchRejected.KEEPS_STATE)
