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
from torch.nn.modules.module import _global_forward_pre_hooks

from ...parallel_core.comfyui.rank_weights import KEY_PREFIX
from ...parallel_core.foreign_code import is_foreign
from . import refusals
from .node_names import nodes_mentioning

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
    children: frozenset[str]  # It had layers of these names then.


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
        is_joined: Whether a call is within `joined`.
    """

    def __init__(self, stock: ModelPatcher, own_layers: Mapping[str, nn.Module]) -> None:
        self.is_joined = False
        self._model = ref(stock.model)
        # A clone of the stock patcher may have left these in force, and they are not this run's.
        self._object_patches = stock.object_patches_backup
        self._counterparts: WeakKeyDictionary[nn.Module, _Counterpart] = WeakKeyDictionary()
        for key, layer in self._as_loaded(stock.model.diffusion_model, _ROOT):
            path = f"{key}.".removeprefix(KEY_PREFIX).removesuffix(".")
            if path in own_layers:
                ours = ref(own_layers[path])
                children = frozenset(layer._modules)
                self._counterparts[layer] = _Counterpart(ours, f"{key}.", type(layer), children)

    def check_model(self) -> None:
        """Refuse what nodes have replaced around the network, since no join reaches that."""
        if (model := self._model()) is not None:
            refusals.check_own_methods(model, self._object_patches)

    def watch_calls(self, patcher: ModelPatcher) -> None:
        """Until `stop_watching`, refuse a call of a layer that lacks the LoRAs of `patcher`."""
        keys, uuid = list(patcher.patches), patcher.patches_uuid

        def check(layer: nn.Module, _: object) -> None:
            model, counterpart = self._model(), self._counterparts.get(layer)
            if self.is_joined or model is None or counterpart is None:
                return
            # The loader's model may be a guider's other one, or may have been loaded with them.
            is_loaded = getattr(model, "current_weight_patches_uuid", None) == uuid
            has_loras = any(key.startswith(counterpart.prefix) for key in keys)
            if has_loras and not (is_loaded or model.current_patcher):
                raise refusals.RefusedUnderAnyPlan(
                    f"A node before Distri's calls {counterpart.prefix[:-1]} of the loader's "
                    "model, which lacks this run's LoRAs. Put "
                    f"{nodes_mentioning(_ROOT, 'apply_model')} after Distri's nodes."
                )

        self.stop_watching()
        if keys:  # To register it would count as a new hook, and have all layers checked again.
            _global_forward_pre_hooks[id(self)] = check

    def stop_watching(self) -> None:
        _global_forward_pre_hooks.pop(id(self), None)

    def has_changes_around_seam(self, ours: nn.Module) -> bool:
        """Whether nodes have changed what runs before the seam: a forward, hooks or the class."""
        model = self._model()
        if model is None:
            return False
        theirs = self._object_patches.get(_ROOT, model.diffusion_model)
        if (counterpart := self._counterparts.get(theirs)) is None:
            return False
        changes = self._changes(theirs, ours, counterpart)
        has_other_class = type(theirs) is not counterpart.loaded_class
        return has_other_class or not changes.keys().isdisjoint(("forward", *_HOOKS))

    def has_moved_layers(self) -> bool:
        """Whether a node has given a layer with weights another path, or has taken it out."""
        if (model := self._model()) is None:
            return False
        now = dict(self._as_loaded(model.diffusion_model, _ROOT))
        return any(
            layer._parameters and now.get(counterpart.prefix[:-1]) is not layer
            for layer, counterpart in self._counterparts.items()
        )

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
                changes = self._changes(theirs, ours, counterpart)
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

    def _changes(self, theirs: nn.Module, ours: nn.Module, counterpart: _Counterpart) -> Attributes:
        """Return the attributes by which nodes have changed a layer of the loader's."""
        own, other, prefix = vars(ours), vars(theirs), counterpart.prefix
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
            if not (child is None or self._is_as_loaded(child, prefix + name))
        }
        removed = counterpart.children - theirs._modules.keys()
        if new_layers or removed:
            kept = {name: child for name, child in ours._modules.items() if name not in removed}
            changes["_modules"] = kept | new_layers
        return changes

    def _is_as_loaded(self, layer: nn.Module, key: str) -> bool:
        counterpart = self._counterparts.get(layer)
        return key in self._object_patches or bool(counterpart and counterpart.prefix == f"{key}.")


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
