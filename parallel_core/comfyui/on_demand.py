"""Loads a weight from the file when a layer reads it, for work that the placed weights cannot do.

A proof needs the whole of each weight that tensor parallel has cut. A method that is called before
the plan is known needs a model that is not placed yet. Both replace a layer's table of parameters,
since a hook on its forward would miss the read of a fused kernel.
"""

from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor, nn

from ..offload.packing import WeightRef
from ..overrides import Overrides
from .gguf.weight import GGUFWeight
from .lora import Patches

if TYPE_CHECKING:
    from .rank_weights import RankWeight
    from .worker_model import WorkerModel

# A model that is not placed keeps about this much of its most recently read weights on the device.
ON_DEMAND_BYTES = 1 << 28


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
            overrides.set(
                layer, "_parameters", _WatchedTable(layer._parameters, partial(load, layer))
            )
        yield


class OnDemandWeights:
    """Puts each weight of a model that is not placed on the device when a layer reads it.

    It lives in a worker, for one method's call. Auto needs it, because `extra_conds` comes before
    the first step, from which the plan is chosen, and the plan says where all other weights go.

    Attributes:
        read_keys: ComfyUI's keys of the weights that have been read.
    """

    def __init__(self, model: "WorkerModel", lora_patches: Patches) -> None:
        self.read_keys: set[str] = set()
        self._model, self._lora_patches = model, lora_patches
        self._on_device: list[RankWeight] = []  # The oldest comes first.
        self._is_moving = False  # Moving a weight reads it too.

    @contextmanager
    def serving(self) -> Iterator[None]:
        by_ref = {weight.ref: weight for weight in self._model.weights}

        def load(layer: nn.Module, name: str) -> None:
            if (layer, name) in by_ref:
                self._load(by_ref[layer, name])

        with Overrides() as overrides:
            for layer in {layer for layer, _ in by_ref}:
                for table in ("_parameters", "_buffers"):
                    # Undoing this gives the layer its own table again, with the views of the file.
                    watched = _WatchedListing(vars(layer)[table], partial(load, layer))
                    overrides.set(layer, table, watched)
            for weight in by_ref.values():
                if self._lora_patches.get(weight.key) and isinstance(weight.mapped, GGUFWeight):
                    overrides.set(weight.ref[0], "weight_function", [partial(self._patch, weight)])
            yield

    def _patch(self, weight: "RankWeight", values: Tensor) -> Tensor:
        return self._model.loras_at_use.prepared(weight, self._lora_patches[weight.key])(values)

    def _load(self, weight: "RankWeight") -> None:
        if self._is_moving or weight in self._on_device:
            return
        self._is_moving = True
        # A weight that a layer still computes with lives on in that layer's variables.
        while sum(loaded.shard_bytes for loaded in self._on_device) > ON_DEMAND_BYTES:
            self._on_device.pop(0).unload()
        self._model.load_weight(weight, self._lora_patches)
        self._on_device.append(weight)
        self.read_keys.add(weight.key)
        self._is_moving = False


class _WatchedTable(dict[str, Tensor | None]):
    """A layer's tensors by name. Each read calls `on_read`, which may return another tensor."""

    def __init__(
        self, tensors: Mapping[str, Tensor | None], on_read: Callable[[str], Tensor | None]
    ) -> None:
        super().__init__(tensors)
        self._on_read = on_read

    def __getitem__(self, name: str) -> Tensor | None:
        other = self._on_read(name)
        return super().__getitem__(name) if other is None else other


class _WatchedListing(_WatchedTable):
    """Such a table for which a loop over the tensors, as in `parameters()`, reads each too."""

    def items(self) -> ItemsView[str, Tensor | None]:  # type: ignore[override]
        return ItemsView(self)

    def values(self) -> ValuesView[Tensor | None]:  # type: ignore[override]
        return ValuesView(self)
