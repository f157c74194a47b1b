"""Keeps a model from going round a split layer by reading its weight.

A split does its part, such as tensor parallel's sum, around a layer's `forward`. A fused kernel
that takes the weight and skips `forward` would miss that, and give wrong values with no error.
ComfyUI's known one is sent through `forward`. Any other is refused.
"""

import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .. import nested
from ..overrides import Overrides

Output = TypeVar("Output")

# This function of ComfyUI runs an activation and a linear, in one kernel where it can.
_FUSED = "linear_input_act"
# A model may ask for these attributes of a weight, as none of them reads the values.
_HARMLESS = {
    *("dtype", "device", "shape", "ndim", "size", "dim", "numel", "element_size", "requires_grad"),
    *("is_cuda", "is_cpu", "is_meta", "is_floating_point"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
}
# A model may also cast another tensor to a weight's dtype and device.
_CASTS = {"to", "type_as"}


class WeightGuard:
    """During a call, hides the weights of split layers from all but those layers' own forwards.

    Each rank has one for each network that is split, for as long as the split is installed.
    """

    def __init__(self, model: nn.Module, layers: Iterable[nn.Module], overrides: Overrides) -> None:
        """Make the guard after all else that wraps `layers`, since wrappers may read weights."""
        self._stand_ins: dict[nn.Module, _StandIn] = {}
        self._unfused: dict[object, Callable[..., object]] = {}  # The keys are Python modules.
        self._layers = dict.fromkeys(layers)
        if not self._layers:
            return
        for path, layer in model.named_modules():
            if layer in self._layers:
                name = f"{path or 'the root'} of {type(model).__name__}"
                # A LoRA's layer keeps its weights in its children.
                owners = [part for part in layer.modules() if "weight" in part._parameters]
                self._stand_ins |= {owner: _StandIn.of(owner, name) for owner in owners}
                overrides.set(layer, "forward", partial(_revealing, owners, layer.forward))
        self._unfused = _unfused(model, self._layers)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Guard one call of the model. Between calls, weights can be changed and moved as ever."""
        with Overrides() as overrides:
            for python_module, unfused in self._unfused.items():
                overrides.set(python_module, _FUSED, unfused)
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


def call_all_linears(model: nn.Module, overrides: Overrides) -> None:
    """Until `overrides` is undone, no fused kernel takes a weight of `model` from its layer.

    A trace and a proof need that, since they replace the layers' forwards.
    """
    for python_module, unfused in _unfused(model, set(model.modules())).items():
        overrides.set(python_module, _FUSED, unfused)


def _unfused(model: nn.Module, layers: Container[nn.Module]) -> dict[object, Callable[..., object]]:
    """For each Python module with the fused function, return a version that calls `layers`."""
    names = {"comfy.ops", *(type(module).__module__ for module in model.modules())}
    return {
        python_module: partial(_through_forward, layers, getattr(python_module, _FUSED))
        for python_module in map(sys.modules.get, names)
        if hasattr(python_module, _FUSED)
    }


def _through_forward(
    layers: Container[nn.Module],
    fused: Callable[..., Output],
    linear: nn.Module,
    *args: object,
    **kwargs: object,
) -> Output:
    return fused(_Unfusable(linear) if linear in layers else linear, *args, **kwargs)


def _revealing(
    owners: list[nn.Module], forward: Callable[..., Output], *args: object, **kwargs: object
) -> Output:
    hidden = [(owner, vars(owner).pop("weight")) for owner in owners if "weight" in vars(owner)]
    try:
        return forward(*args, **kwargs)
    finally:
        for owner, stand_in in hidden:
            vars(owner)["weight"] = stand_in


class _Unfusable:
    """A linear that none of ComfyUI's fused kernels takes, so that ComfyUI calls it."""

    weight = None
    _full_precision_mm = True

    def __init__(self, linear: nn.Module) -> None:
        self._linear = linear

    def __call__(self, *args: object, **kwargs: object) -> Tensor:
        return self._linear(*args, **kwargs)


class _StandIn(Tensor):
    """What a layer's `weight` is outside its forward. It tells the dtype, and not the values."""

    _is_param = True  # With this, `isinstance` takes a subclass of Tensor for a Parameter.
    _owner: nn.Module
    _path: str

    @classmethod
    def of(cls, owner: nn.Module, path: str) -> "_StandIn":
        stand_in = torch.empty(0, device="meta").as_subclass(cls)
        stand_in._owner, stand_in._path = owner, path
        return stand_in

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _HARMLESS or (name in _CASTS and not isinstance(args[0], cls)):
            real_args, real_kwargs = nested.map_tensors(_real_weight, [args, kwargs or {}])
            return func(*real_args, **real_kwargs)
        path = next(leaf._path for leaf in nested.leaves([args, kwargs]) if isinstance(leaf, cls))
        raise ValueError(
            f"This split cannot be applied to {path}: the model reads that layer's weight "
            "without calling the layer, which would give a wrong result. Update this pack, or use "
            "another split. Sequence parallel leaves the layers as they are."
        )


def _real_weight(tensor: Tensor) -> Tensor | None:
    return tensor._owner._parameters["weight"] if isinstance(tensor, _StandIn) else tensor
