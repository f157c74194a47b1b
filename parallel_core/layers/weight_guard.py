"""Keeps a model from going round a split layer by reading its weight.

A split does its part, such as tensor parallel's sum, around a layer's `forward`. A fused kernel
that takes the weight and skips `forward` would miss that, and give wrong values with no error.
ComfyUI's known one is sent through `forward`. Any other is refused.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from torch import nn

from .. import nested
from .overrides import Overrides

_FUSED = "linear_input_act"  # ComfyUI's: an activation and a linear, in one kernel where it can
_HARMLESS = {"dtype", "device", "shape", "ndim", "size", "dim", "is_cuda", "requires_grad"}


class WeightGuard:
    def __init__(self, model: nn.Module, layers: Iterable[nn.Module], overrides: Overrides) -> None:
        """Make it after all else that wraps `layers`, since those wrappers may read weights."""
        self._stand_ins: dict[nn.Module, _StandIn] = {}
        self._layers = dict.fromkeys(layers)
        for path, layer in model.named_modules() if self._layers else ():
            if layer in self._layers:
                name = f"{path or 'the root'} of {type(model).__name__}"
                # A LoRA's layer keeps its weights in its children.
                owners = [part for part in layer.modules() if "weight" in part._parameters]
                self._stand_ins |= {owner: _StandIn(owner, name) for owner in owners}
                overrides.set(layer, "forward", partial(_revealing, owners, layer.forward))
        homes = {"comfy.ops", *(type(module).__module__ for module in model.modules())}
        self._routes = {
            home: partial(self._through_forward, getattr(home, _FUSED))
            for home in map(sys.modules.get, homes if self._layers else ())
            if hasattr(home, _FUSED)
        }

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around a call of the model. Between calls, weights are patched and moved as always."""
        with Overrides() as overrides:
            for home, route in self._routes.items():
                overrides.set(home, _FUSED, route)
            # accelerate's offload reads a layer's weight from outside our wrapper, to move it.
            owners = [owner for owner in self._stand_ins if "_hf_hook" not in vars(owner)]
            # An instance's own attribute comes before what `nn.Module` finds among its parameters.
            for owner in owners:
                vars(owner)["weight"] = self._stand_ins[owner]
            try:
                yield
            finally:
                for owner in owners:
                    vars(owner).pop("weight", None)

    def _through_forward(self, fused: Callable[..., Any], linear: Any, *a: Any, **k: Any) -> Any:
        return fused(_Unfusable(linear) if linear in self._layers else linear, *a, **k)


def _revealing(owners: list[nn.Module], forward: Callable[..., Any], *a: Any, **k: Any) -> Any:
    hidden = [(owner, vars(owner).pop("weight")) for owner in owners if "weight" in vars(owner)]
    try:
        return forward(*a, **k)
    finally:
        for owner, stand_in in hidden:
            vars(owner)["weight"] = stand_in


class _Unfusable:
    """A linear that none of ComfyUI's fused kernels takes, so that ComfyUI calls it."""

    weight = None
    _full_precision_mm = True

    def __init__(self, linear: nn.Module) -> None:
        self._linear = linear

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._linear(*args, **kwargs)


class _StandIn:
    """What a layer's `weight` is outside its forward. It tells the dtype, and not the values."""

    def __init__(self, owner: nn.Module, name: str) -> None:
        self._owner, self._name = owner, name

    def __getattr__(self, attribute: str) -> Any:
        if attribute in _HARMLESS:
            return getattr(self._owner._parameters["weight"], attribute)
        if attribute.startswith("__"):  # Python and torch ask what protocols an object has
            raise AttributeError(attribute)
        self._refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = nested.leaves([args, kwargs])
        next(leaf for leaf in leaves if isinstance(leaf, cls))._refuse()

    def _refuse(self, *_: Any) -> NoReturn:
        raise ValueError(
            f"This split cannot be applied to {self._name}: the model reads that layer's weight "
            "without calling the layer, which would give a wrong result. Update this pack, or use "
            "another split. CFG and sequence parallel leave the layers as they are."
        )

    __getitem__ = __matmul__ = __rmatmul__ = __mul__ = __rmul__ = __add__ = __radd__ = _refuse
