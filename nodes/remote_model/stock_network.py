"""Makes a loader's network and the host's copy of it one, for a call that ComfyUI runs.

Nodes before ours hold the loader's layers, which are not loaded and have no LoRAs. They may call
them from a patch, or change them just around a call, as caching packs do. Nodes after ours hold the
copy's layers. So for such a call each pair of layers shares one set of attributes: the copy's, with
what nodes have set on the loader's.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import comfy.model_management
from comfy.model_patcher import ModelPatcher
from torch import nn

from ...parallel_core.comfyui.rank_weights import KEY_PREFIX
from ...parallel_core.foreign_code import is_foreign
from .gguf_pack import is_from_gguf_pack

Attributes = dict[str, Any]

_ROOT = "diffusion_model"
_ALL_MEMORY = 1e30
_HOOKS = (
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
)


class _Counterpart(NamedTuple):
    layer: ref[nn.Module]  # This is the copy's.
    prefix: str  # The keys of the object patches on this layer begin with it.
    loaded_class: type  # The loader's layer had this class when it was taken over.


class _Before(NamedTuple):
    """A layer's class and attributes outside the call."""

    layer: nn.Module
    cls: type
    attributes: Attributes

    @staticmethod
    def of(layer: nn.Module) -> "_Before":
        return _Before(layer, type(layer), vars(layer))


class StockNetwork:
    """The denoiser of the MODEL that was taken over. It holds both networks weakly.

    Attributes:
        has_usable_weights: Whether the copy's layers could compute with this network's weights.
        is_joined: Whether a call is within `joined`.
    """

    def __init__(self, stock: ModelPatcher, own_layers: Mapping[str, nn.Module]) -> None:
        self.has_usable_weights = not is_from_gguf_pack(stock)
        self.is_joined = False
        self._model = ref(stock.model)
        # A clone of the stock patcher may have left these in force, and they are not this run's.
        self._object_patches = stock.object_patches_backup
        self._counterparts: WeakKeyDictionary[nn.Module, _Counterpart] = WeakKeyDictionary()
        for key, layer in self._as_loaded(stock.model.diffusion_model, _ROOT):
            path = f"{key}.".removeprefix(KEY_PREFIX).removesuffix(".")
            if path in own_layers:
                ours = ref(own_layers[path])
                self._counterparts[layer] = _Counterpart(ours, f"{key}.", type(layer))

    def unload(self) -> None:
        """Have ComfyUI take an earlier run's patches off, which it must not do while `joined`."""
        model, entries = self._model(), comfy.model_management.current_loaded_models
        own = [entry for entry in entries if entry.model and entry.model.model is model]
        # A model that is sampling is the other one of a guider, and must stay.
        if own and model is not None and model.current_patcher is None:
            others = [entry for entry in entries if entry not in own]
            comfy.model_management.free_memory(_ALL_MEMORY, own[0].device, others)

    @contextmanager
    def joined(self) -> Iterator[None]:
        pairs = []
        for theirs, counterpart in self._counterparts.items():
            if (ours := counterpart.layer()) is not None:
                changes = self._changes(theirs, ours, counterpart.prefix)
                pairs.append((_Before.of(theirs), _Before.of(ours), changes))
                cls = type(ours) if type(theirs) is counterpart.loaded_class else type(theirs)
                shared = vars(ours) | changes if changes else vars(ours)
                for layer in (theirs, ours):
                    _become(layer, cls, shared)
        self.is_joined = True
        try:
            yield
        finally:
            self.is_joined = False
            for their_state, our_state, changes in pairs:
                if changes:
                    _keep_writes(our_state, their_state.attributes, changes)
                _become(*their_state)
                _become(*our_state)

    def _as_loaded(self, layer: nn.Module, key: str) -> Iterator[tuple[str, nn.Module]]:
        """Yield a layer and all within it by their keys, as they are without object patches."""
        layer = self._object_patches.get(key, layer)
        yield key, layer
        for name, child in layer.named_children():
            yield from self._as_loaded(child, f"{key}.{name}")

    def _changes(self, theirs: nn.Module, ours: nn.Module, prefix: str) -> Attributes:
        """Return the attributes by which nodes have changed a layer of the loader's."""
        own, other = vars(ours), vars(theirs)
        changes = {
            name: value
            for name, value in other.items()
            if _is_set_by_a_node(name, value, own) and prefix + name not in self._object_patches
        }
        if changes and _has_replaced_method(ours) and not _has_replaced_method(theirs):
            changes = {}  # The node comes after ours, and these are left from a run without Auto.
        changes |= {name: own[name] | other[name] for name in _HOOKS if other[name]}
        new_layers = {
            name: child
            for name, child in theirs._modules.items()
            if not (child is None or child in self._counterparts)
            and prefix + name not in self._object_patches
        }
        return changes | {"_modules": ours._modules | new_layers} if new_layers else changes


def _is_set_by_a_node(name: str, value: object, own: Attributes) -> bool:
    if name not in own:  # ComfyUI keeps notes of its own on the layers that it has loaded.
        return not (name.startswith("_") or name.endswith("_function") or "comfy" in name)
    if name == "padding_mode":
        return value != "zeros"
    return callable(value) and is_foreign(value) and not is_foreign(own[name])


def _has_replaced_method(layer: nn.Module) -> bool:
    methods = (value for value in vars(layer).values() if isinstance(value, MethodType))
    return any(method.__self__ is layer and is_foreign(method) for method in methods)


def _keep_writes(ours: _Before, their_attributes: Attributes, changes: Attributes) -> None:
    """Leave what the call has written where its node will look for it, as a cache's state."""
    for name, value in vars(ours.layer).items():
        if name in ours.attributes and name not in changes:
            ours.attributes[name] = value
        elif name not in changes or value is not changes[name]:
            their_attributes[name] = value


def _become(layer: nn.Module, cls: type, attributes: Attributes) -> None:
    # A module's own `__setattr__` would take several times as long.
    object.__setattr__(layer, "__class__", cls)
    object.__setattr__(layer, "__dict__", attributes)
