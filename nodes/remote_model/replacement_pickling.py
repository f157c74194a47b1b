"""Pickles replaced code for the workers. What they have themselves is only referred to.

That is a layer of the model, be it the stock loader's or the host's, and a method or function of
ComfyUI or torch. A replacement often calls the one that it hides, which no name leads to any more.
"""

import hashlib
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ...parallel_core.comfyui.loader import seam_of
from ...parallel_core.foreign_code import is_foreign, package_of
from ...parallel_core.runtime.patch_serializer import (
    PatchSerializer,
    Reference,
    SerializedPatches,
    try_pickling,
)
from ...parallel_core.runtime.replacements import KIND, Replacement
from . import patch_pickling, replacement_refusals
from .outside_forward import RedirectedMethod

# This is cloudpickle's mark for a class that goes by value. It differs from start to start.
_CLASS_MARK = re.compile("[0-9a-f]{32}")
_SETTINGS = (bool, int, float, complex, bytes, type(None), torch.dtype)

# The layers of stock loaders' models have their paths here.
_stock_paths: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()


class Pickled(NamedTuple):
    serialized: SerializedPatches
    digest: str  # It covers the code and its settings, and of tensors only shapes and dtypes.
    names: frozenset[str]  # These are all names and strings in the code and its data.
    functions: frozenset[FunctionType]


def register_stock_layers(denoiser: nn.Module) -> None:
    _stock_paths.update({layer: path for path, layer in denoiser.named_modules()})


def is_stock_denoiser(value: object) -> bool:
    return isinstance(value, nn.Module) and _stock_paths.get(value) == ""


def holds_stock_layers(value: object) -> bool:
    found = []

    def inspect(part: object) -> object:
        if isinstance(part, nn.Module) and part in _stock_paths:
            found.append(part)
        return 0 if isinstance(part, nn.Module) else None

    # This code stays in the host, so it is free to hold what cannot be pickled.
    with patch_pickling.nodes_by_value(), suppress(Exception):
        try_pickling(value, inspect)
    return bool(found)


class ReplacementPickler:
    """Pickles the replacements of one model. It lives in the host for one run."""

    def __init__(self, denoiser: nn.Module, stock: nn.Module | None = None) -> None:
        self._serializer, self._seam = PatchSerializer(), seam_of(denoiser)
        self._at_seam = vars(denoiser)[self._seam]
        networks = [denoiser, stock] if stock else [denoiser]
        self._paths = {layer: path for each in networks for path, layer in each.named_modules()}
        self._weights = {id(weight) for each in networks for weight in each.parameters()}
        # ComfyUI defines the layers of quantised models within a function, anew for each model.
        self._local_classes = {
            base: (path, index)
            for cls, path in {type(layer): path for layer, path in self._paths.items()}.items()
            for index, base in enumerate(cls.__mro__)
            if "<locals>" in base.__qualname__ and base.__module__.startswith("comfy.")
        }
        self._has_stock = stock is not None

    def pickle(self, replacements: Sequence[Replacement]) -> Pickled:
        """Raises a ValueError that names the node, if one of them cannot travel."""
        parts: list[object] = []

        def inspect(_: str, part: object) -> Reference | None:
            reference = self._reference(part)
            parts.append(part)
            if reference:
                parts.append(repr(reference))
            return reference

        with patch_pickling.nodes_by_value():
            try:
                serialized = self._serializer.serialize(
                    {KIND: list(map(tuple, replacements))}, inspect
                )
                self._check_tensors(serialized.tensors.values())
            except Exception as error:  # An object's own code takes part, and may raise anything.
                self._refuse_first_unfit(replacements)
                raise error
        names = [part for part in parts if type(part) is str and not _CLASS_MARK.fullmatch(part)]
        settings = [part for part in parts if isinstance(part, _SETTINGS)]
        shapes = [(tensor.shape, tensor.dtype) for tensor in serialized.tensors.values()]
        digest = hashlib.sha256(repr((names, settings, shapes)).encode()).hexdigest()
        functions = frozenset(part for part in parts if isinstance(part, FunctionType))
        return Pickled(serialized, digest, frozenset(names), functions)

    def _reference(self, part: Any) -> Reference | None:
        """Return what a worker needs to find its own `part`, or None if that must travel."""
        if isinstance(part, Tensor):  # The serializer takes plain ones by itself.
            self._check_tensors([part])
        elif isinstance(part, nn.Module):
            # A stock loader's model may be gone by now, but for the layers that a patch holds.
            path = self._paths.get(part, None if self._has_stock else _stock_paths.get(part))
            if path is not None:
                return ("layer", path)
        elif isinstance(part, RedirectedMethod) and part.layer in self._paths:
            return ("method", self._paths[part.layer], part.name)
        elif isinstance(part, MethodType) and part == self._at_seam:
            return ("method", "", self._seam)
        elif isinstance(part, type) and part in self._local_classes:
            return ("class", *self._local_classes[part])
        elif isinstance(part, FunctionType) and _is_stock(part):
            return ("function", part.__module__, part.__qualname__, part.__code__.co_name)
        patch_pickling.check_part("patches", part)
        return None

    def _check_tensors(self, tensors: Iterable[Tensor]) -> None:
        if not self._weights.isdisjoint(map(id, tensors)):
            raise patch_pickling.CannotTravel(
                "holds a weight of the model itself, of which a copy would lack the LoRAs"
            )

    def _refuse_first_unfit(self, replacements: Sequence[Replacement]) -> None:
        def inspect(_: str, part: object) -> Reference | None:
            return self._reference(part)

        for replacement in replacements:
            try:
                alone = PatchSerializer().serialize({KIND: tuple(replacement)}, inspect)
                self._check_tensors(alone.tensors.values())
            except patch_pickling.CannotTravel as error:
                replacement_refusals.refuse([replacement], str(error))
            except Exception as error:
                replacement_refusals.refuse([replacement], f"cannot be pickled ({error})")


def _is_stock(function: FunctionType) -> bool:
    """Whether the function's names lead to it in a process in which no pack has replaced it."""
    is_a_hosts = str(function.__module__).startswith(("comfy.", "torch.nn."))
    is_named = is_a_hosts and "<" not in function.__qualname__
    return is_named and package_of(function) in ("comfy", "torch") and not is_foreign(function)
