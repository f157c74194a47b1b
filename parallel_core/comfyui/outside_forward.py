"""A worker's side of work outside the forward, such as a text refiner that `extra_conds` calls."""

from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .. import nested
from ..nested import Inputs
from ..overrides import Overrides
from . import input_objects
from .lora import Patches

if TYPE_CHECKING:
    from .worker_model import RankWeight, WorkerModel

# A model that is not placed keeps about this much of its most recently read weights on the device.
ON_DEMAND_BYTES = 1 << 28


def run_method(denoiser: nn.Module, path: str, args: list[Any], kwargs: Inputs) -> object:
    """Call the method at `path`, such as "preprocess_text_embeds" or "head.forward".

    Raises a ValueError if it changes its arguments or its layer, as the host would not see that.
    """
    layer_path, _, name = path.rpartition(".")
    layer, given = denoiser.get_submodule(layer_path), [args, kwargs]
    before, attributes = nested.map_tensors(torch.clone, given), dict(vars(layer))
    output = getattr(layer, name)(*input_objects.restored(args), **input_objects.restored(kwargs))
    has_new_state = any(attributes.get(key) is not value for key, value in vars(layer).items())
    if has_new_state or not _are_equal(before, given):
        raise ValueError(
            f"{type(denoiser).__name__}.{path} runs outside the model's forward and keeps state, "
            "which would stay in one worker. Run this workflow without Distri's nodes."
        )
    return input_objects.as_data(output)


def _are_equal(before: object, after: object) -> bool:
    pairs = zip(nested.tensors(before), nested.tensors(after), strict=True)
    same_spec = nested.tree_spec(before) == nested.tree_spec(after)
    return same_spec and all(a.isclose(b, 0, 0, equal_nan=True).all() for a, b in pairs)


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
                    watched = _WatchedTable(vars(layer)[table], partial(load, layer))
                    overrides.set(layer, table, watched)
            yield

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
    """A layer's parameters or buffers by name. It calls `before_read` with each that is read."""

    def __init__(
        self, tensors: Mapping[str, Tensor | None], before_read: Callable[[str], None]
    ) -> None:
        super().__init__(tensors)
        self._before_read = before_read

    def __getitem__(self, name: str) -> Tensor | None:
        self._before_read(name)
        return super().__getitem__(name)

    def items(self) -> ItemsView[str, Tensor | None]:  # type: ignore[override]
        return ItemsView(self)

    def values(self) -> ValuesView[Tensor | None]:  # type: ignore[override]
        return ValuesView(self)
