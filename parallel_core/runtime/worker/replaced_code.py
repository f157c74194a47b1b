"""Puts the replacements that the host has found into a worker's own model."""

import importlib
import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, reduce
from types import FunctionType
from typing import Any

import torch
from torch import nn

from ... import nested
from ...foreign_code import is_foreign
from ...layers.model_patches import PatchRejected
from ...nested import Inputs
from ...overrides import Overrides
from ...proof.passes import Provable
from ..patch_serializer import PatchDeserializer, requiring_purity, try_pickling
from ..payloads import EncodedPatches
from ..replacements import KIND, Replacement

_UNSET = object()
_SETTINGS = (bool, int, float, str, type(None), torch.dtype, torch.device)

_Attributes = dict[tuple[object, str], object]  # The key is an owner and a name.


class ReplacedCode:
    """One model's replacements in a worker. It lives as long as the model is open.

    Those on layers stay until the next `replace`, beneath the wrappers of offload and of the split.
    Those on classes and modules would reach other models too, so they hold only within `in_force`.
    """

    def __init__(self, denoiser: nn.Module, device: torch.device) -> None:
        self._denoiser, self._device = denoiser, device
        self._deserializer = PatchDeserializer(device)
        self._replacements: list[Replacement] = []
        self._names: frozenset[str] = frozenset()
        self._owners: dict[int, object] = {}  # These are the layers and their classes, by id.
        self._own_parts: dict[int, object] = {}  # These are the objects that have travelled, by id.
        self._earlier: _Attributes = {}  # This has all that has been set on layers since.
        self._written: set[tuple[object, str]] = set()  # The code itself has set these of them.
        self._rejection: str | None = None  # The code's state may be spoilt, so a rejection lasts.
        self._loads = 0

    def __bool__(self) -> bool:
        return bool(self._replacements or self._rejection)

    def replace(self, code: EncodedPatches | None, names: frozenset[str]) -> None:
        """Take these replacements in place of the last. The layers must have no wrappers."""
        _restore(self._earlier)
        self._replacements, self._earlier, self._rejection = [], {}, None
        self._names, self._own_parts, self._written = names, {}, set()
        if code is None:
            self._deserializer = PatchDeserializer(self._device)
            return
        self._deserializer.receive(code["tensors"])
        self._loads += 1
        try:
            loaded = self._deserializer.deserialize(
                KIND, code["pickles"][KIND], self._loads, self._find
            )
        except Exception as error:  # An object's own code takes part, and may raise anything.
            self._rejection = f"cannot be rebuilt in a worker ({error})"
            return
        self._replacements = [Replacement(*entry) for entry in loaded]
        self._install()

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with Overrides() as overrides:
            for owner, name, value in self._replacements:
                if owner is not None:
                    overrides.set(owner, name, value)
            yield

    @contextmanager
    def requiring_purity(self) -> Iterator[None]:
        """Raise `PatchRejected` if the code keeps state in the block, or draws random numbers."""
        if self._rejection:
            raise PatchRejected(self._rejection)
        if not self._replacements:
            yield
            return
        before = self._named_attributes()
        try:
            with requiring_purity(self._replacements, self._device, self._is_the_workers):
                yield
        except PatchRejected as error:
            if str(error) in (PatchRejected.KEEPS_STATE, PatchRejected.USES_RANDOMNESS):
                self._rejection = str(error)
            raise
        finally:
            if not self._note_writes(before):
                self._rejection = PatchRejected.KEEPS_STATE
        if self._rejection:
            raise PatchRejected(self._rejection)

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Take off the layers what the code writes on them within the block, as in a proof."""
        before, earlier, written = self._named_attributes(), dict(self._earlier), set(self._written)
        try:
            yield
        finally:
            _restore(_changes(before, self._named_attributes()))
            self._earlier, self._written = earlier, written

    def _install(self) -> None:
        layers = list(self._denoiser.modules())
        self._owners = {id(o): o for layer in layers for o in (layer, *type(layer).__mro__)}
        for owner, path, value in self._replacements:
            if owner is None:
                *parents, name = path.split(".")
                self._set(reduce(getattr, parents, self._denoiser), name, value)
        # Offload wraps whichever forward a block has, also while no class is replaced.
        stock = {type(layer): type(layer).forward for layer in layers}
        with self.in_force():
            for layer in layers:
                if type(layer).forward is not stock[type(layer)] and "forward" not in vars(layer):
                    self._set(layer, "forward", layer.forward)

        def note(part: object) -> object:
            self._own_parts[id(part)] = part
            return 0 if self._is_the_workers(part) else None

        try_pickling(self._replacements, note)
        self._own_parts |= {id(tensor): tensor for tensor in self._deserializer.tensors}

    def _set(self, owner: object, name: str, value: object) -> None:
        """Go round `setattr`, which would make a pack's own layers a part of the model."""
        self._earlier.setdefault((owner, name), vars(owner).get(name, _UNSET))
        vars(owner)[name] = value

    def _is_the_workers(self, part: object) -> bool:
        return id(part) in self._owners or (type(part) is FunctionType and not is_foreign(part))

    def _named_attributes(self) -> _Attributes:
        """Return all attributes of layers and their classes that the replaced code could write."""
        if not self._replacements:
            return {}
        return {
            (owner, name): vars(owner)[name]
            for owner in self._owners.values()
            for name in self._names.intersection(vars(owner))
            if not name.startswith("__")
        }

    def _note_writes(self, before: _Attributes) -> bool:
        """Return whether the code has only put its own settings on layers, as NAG does each time.

        Any computed tensor is state, and so is a value that differs from the one put there before.
        """
        after, is_pure = self._named_attributes(), True
        for place, earlier in _changes(before, after).items():
            value = after.get(place)
            is_own = id(value) in self._own_parts or _is_setting(value)
            is_pure = is_pure and is_own and place not in self._written
            self._written.add(place)
            self._earlier.setdefault(place, earlier)
        return is_pure

    def _find(self, kind: str, *details: Any) -> object:
        """Return the worker's own part for a reference that `ReplacementPickler` has made."""
        if kind == "function":
            return _stock_function(*details)
        layer = self._denoiser.get_submodule(details[0])
        if kind == "method":
            return partial(_call_method_of_class, layer, details[1])
        return type(layer).__mro__[details[1]] if kind == "class" else layer


class CheckedModel:
    """A model for a proof's passes, each of which requires that its replaced code is pure."""

    def __init__(self, model: Provable, code: ReplacedCode) -> None:
        self._model, self._code, self.network = model, code, model.network

    def for_proof(self, whole: bool) -> AbstractContextManager[None]:
        return self._model.for_proof(whole)

    def forward(self, inputs: Inputs) -> object:
        with self._code.leaving_no_trace(), self._code.requiring_purity():
            return self._model.forward(inputs)


def _is_setting(value: object) -> bool:
    if isinstance(value, tuple):
        return all(isinstance(leaf, _SETTINGS) for leaf in nested.leaves(value))
    return isinstance(value, _SETTINGS)


def _changes(before: _Attributes, after: _Attributes) -> _Attributes:
    """Return the earlier value of each attribute that has changed."""
    changes = {}
    for place in before.keys() | after.keys():
        old, new = before.get(place, _UNSET), after.get(place, _UNSET)
        if old is not new and not (_is_setting(old) and _is_setting(new) and old == new):
            changes[place] = old
    return changes


def _restore(earlier: _Attributes) -> None:
    for (owner, name), value in earlier.items():
        if isinstance(owner, type):
            delattr(owner, name) if value is _UNSET else setattr(owner, name, value)
        elif value is _UNSET:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = value


def _call_method_of_class(layer: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> object:
    return getattr(type(layer), name)(layer, *args, **kwargs)


def _stock_function(module: str, qualified_name: str, code_name: str) -> object:
    """A decorated function and the one within it have one name, but their code's names differ."""

    def has_that_code(function: Any) -> bool:
        return function.__code__.co_name == code_name

    found: Any = reduce(getattr, qualified_name.split("."), importlib.import_module(module))
    return inspect.unwrap(getattr(found, "__func__", found), stop=has_that_code)
