"""Notices at every call whether a node has changed a network's layers in place.

`refusals.alterations` takes some milliseconds, which is too long for every call. So it runs only if
one of a few thousand references differs from the last time, and those are compared in C.
"""

from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from . import refusals

_ATTRIBUTE = "distri_watch"
_REPLACEABLE = ("padding_mode", "_modules")  # Torch makes a new table as it deletes from a list.


class LayerWatch:
    """Refuses all alterations of one denoiser that are newer than this object.

    The denoiser keeps it. It holds the inner layers and not the denoiser, so that no cycle keeps
    a stock loader's weights in memory.

    Attributes:
        object_patches: The keys of the object patches that a patcher has in force.
    """

    def __init__(
        self, denoiser: nn.Module, stock_layers: set[str], object_patches: Collection[str]
    ) -> None:
        """`stock_layers` are those of the file's model, whatever object patches are in force."""
        self.object_patches, self._stock_layers = object_patches, stock_layers
        self._accepted = self._alterations(denoiser)
        self._remember(denoiser)

    @staticmethod
    def begin(
        denoiser: nn.Module, stock_layers: set[str], object_patches: Collection[str] = ()
    ) -> None:
        vars(denoiser)[_ATTRIBUTE] = None  # The attribute is there when the others are listed.
        vars(denoiser)[_ATTRIBUTE] = LayerWatch(denoiser, stock_layers, object_patches)

    @staticmethod
    def of(denoiser: nn.Module) -> "LayerWatch":
        return vars(denoiser)[_ATTRIBUTE]

    def check(self, denoiser: nn.Module) -> None:
        """Raises a ValueError that names the node, if there is a new alteration."""
        if self._state(denoiser) == self._last_state:
            return
        if changes := self._alterations(denoiser) - self._accepted:
            refusals.refuse_alteration(denoiser, min(changes))
        refusals.check_stock_layers(denoiser, self._stock_layers, self.object_patches)
        self._remember(denoiser)

    def _alterations(self, denoiser: nn.Module) -> set[str]:
        return refusals.without_object_patches(refusals.alterations(denoiser), self.object_patches)

    def _remember(self, denoiser: nn.Module) -> None:
        self._layers = list(denoiser.modules())[1:]
        attributes = list(map(vars, self._layers))
        self._growing = [*attributes, *(layer._modules for layer in (denoiser, *self._layers))]
        # A new attribute or layer shows in the list of names. These may be replaced by others.
        watched = [(own, name) for own in attributes for name in _replaceable(own)]
        for layer in (denoiser, *self._layers):
            watched += [(layer._modules, name) for name in layer._modules]
        self._tables: list[Any] = [table for table, _ in watched]
        self._names = [name for _, name in watched]
        self._own_names = _replaceable(vars(denoiser))
        self._last_state = self._state(denoiser)

    def _state(self, denoiser: nn.Module) -> tuple[object, ...]:
        own = vars(denoiser)
        return (
            RemovableHandle.next_id,  # Torch counts the hooks that are put on any layer.
            len(self.object_patches),
            (type(denoiser), list(own), list(map(own.get, self._own_names))),
            list(chain.from_iterable(self._growing)),
            list(map(type, self._layers)),
            list(map(dict.get, self._tables, self._names)),
        )


def _replaceable(attributes: Mapping[str, object]) -> list[str]:
    return [name for name, value in attributes.items() if callable(value) or name in _REPLACEABLE]
