"""Gives layers other weights for a while, which are loaded for one layer at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..offload.packing import WeightRef
from ..overrides import Overrides


class _Parameters(dict[str, Any]):
    """Stands in for a layer's table of parameters. A hook would miss a fused kernel's read."""

    def __init__(self, layer: nn.Module, load: Callable[[str], Tensor | None]) -> None:
        super().__init__(layer._parameters)
        self._load = load

    def __getitem__(self, name: str) -> Any:
        loaded = self._load(name)
        return super().__getitem__(name) if loaded is None else loaded


@contextmanager
def loading_on_use(loaders: Mapping[WeightRef, Callable[[], Tensor]]) -> Iterator[None]:
    """Within this, whoever reads one of these weights gets the result of its loader.

    The placed weights stay where they are, so CUDA graphs that hold their addresses stay valid.
    """
    loaded: dict[WeightRef, Tensor] = {}  # These all belong to the layer that was read last.

    def load(layer: nn.Module, name: str) -> Tensor | None:
        if (layer, name) in loaders and (layer, name) not in loaded:
            if any(owner is not layer for owner, _ in loaded):
                loaded.clear()
            loaded[layer, name] = loaders[layer, name]()
        return loaded.get((layer, name))

    with Overrides() as overrides:
        for layer in dict.fromkeys(layer for layer, _ in loaders):
            overrides.set(layer, "_parameters", _Parameters(layer, partial(load, layer)))
        yield
