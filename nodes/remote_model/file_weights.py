"""Checks that a model in ComfyUI still has the weights of its file, which the workers read.

A comparison takes some whole rows of each weight, since all of them would take many seconds. It is
repeated only for weights whose mark has changed.
"""

import math
import weakref
from collections.abc import Container, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ...parallel_core.comfyui.formats import format_of, is_quantised, stored_values
from ...parallel_core.comfyui.gguf.weight import GGUFWeight, values_of
from ...parallel_core.comfyui.loader import Loaded
from ...parallel_core.comfyui.rank_weights import KEY_PREFIX
from ...parallel_core.comfyui.source import RELOAD, OtherWeights, Source
from ...parallel_core.offload.packing import stored_tensors
from .gguf_pack import as_gguf_weight, is_from_gguf_pack
from .node_names import nodes_mentioning
from .refusals import RefusedUnderAnyPlan
from .weight_marks import AllMarks, Mark, marks_of

# This part of a model has the sigmas. Only the host uses it, so nodes are free to change it.
SCHEDULE = "model_sampling"
_WAYS_TO_WEIGHTS = ("diffusion_model", "named_parameters", "load_diffusion_model_state_dict")
_ROWS = 16
_ALL_MARKS = "distri_marks"  # A model keeps its `AllMarks` in this attribute.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Expected(NamedTuple):
    """A weight of the file. A stock loader converts it to `dtype`, unless that pages weights."""

    shape: torch.Size
    format: str | None  # A plain tensor has none.
    parts: dict[str, Tensor]
    dtype: torch.dtype | None


class WeightChecks:
    """Holds the host's model, and the loader's model that it stands for, to their file.

    It lives as long as the host's model, and holds both weakly.
    """

    def __init__(self, loaded: Loaded, source: Source) -> None:
        self._source, self._file = source, _FileWeights(loaded)
        self._own: _ModelCheck | None = None
        self._stock: _ModelCheck | None = None

    def follow(self, patcher: ModelPatcher) -> None:
        """Take note of the first patcher of the host's model, before any node has had it."""
        self._own = _ModelCheck(patcher, self._file, is_read_only=False)
        self._own.take_as_unchanged()

    def compare_with(self, stock: ModelPatcher) -> None:
        """From now on, check a loader's model too."""
        is_paged = getattr(stock, "is_dynamic", bool)()
        self._stock = _ModelCheck(stock, self._file, is_paged or is_from_gguf_pack(stock))

    def of_stock_model(self) -> dict[str, Tensor]:
        """Return the weights of the loader's model by their keys, without any patches."""
        assert self._stock
        return {key: as_gguf_weight(weight) for key, weight in self._stock.weights().items()}

    def has_stock_model_changed(self) -> bool:
        return bool(self._stock and self._stock.difference())

    def check(self) -> None:
        """Raise a ValueError unless the workers would read the weights that ComfyUI has."""
        self._source.check_unchanged()  # Reading a view of a shortened file would end the process.
        if self._stock and (difference := self._stock.difference()):
            raise other_weights(self._source, difference)
        if self._own and (difference := self._own.difference()):
            raise RefusedUnderAnyPlan(
                f"Distri's MODEL {difference}, and the workers' model would not have that change. "
                f"Bypass {_suspects()}, and {RELOAD}"
            )


def sample_of(weight: Tensor | None) -> object:
    """Return the rows that a comparison takes, as a value that `==` can compare."""
    if weight is None:
        return None
    rows = (_rows_of(part).reshape(-1).contiguous() for part in _parts_of(weight).values())
    return weight.shape, [hash(row.view(torch.uint8).numpy().tobytes()) for row in rows]


def other_weights(source: Source, difference: str) -> OtherWeights:
    return OtherWeights(
        f"This MODEL differs from {Path(source.path).name}, which the workers would read: it "
        f"{difference}. Either the file has changed, or a node has changed the model. If it was "
        f"{_suspects()}, bypass that. Then {RELOAD}"
    )


def _suspects() -> str:
    """Nothing records who has changed a model, so name the nodes whose code could have."""
    return nodes_mentioning(*_WAYS_TO_WEIGHTS)


class _FileWeights:
    """The weights that our loader has built of a file."""

    def __init__(self, loaded: Loaded) -> None:
        self.read_only = loaded.read_only
        # ComfyUI leaves a weight uninitialised if the file lacks it.
        self._missing = {KEY_PREFIX + name for name in loaded.missing}
        self._expected: dict[str, _Expected] = {}
        for key, weight in _weights_of(loaded.patcher.model, {}).items():
            # A read-only view can wait until it is compared. A node may write into any other.
            parts = {
                name: part.detach() if part.data_ptr() in self.read_only else _rows_of(part)
                for name, part in _parts_of(weight).items()
            }
            dtype = loaded.dtypes.get(key.removeprefix(KEY_PREFIX))
            self._expected[key] = _Expected(weight.shape, _format(weight), parts, dtype)

    def unmatched(self, weights: Mapping[str, Tensor]) -> str | None:
        """Name a weight that only one of the two models has."""
        if keys := (weights.keys() ^ self._expected.keys()) - self._missing:
            key = min(keys)
            return f"has {key}, which the file lacks" if key in weights else f"lacks {key}"
        return None

    def matches(self, key: str, weight: Tensor) -> bool:
        if key in self._missing:
            return True
        expected, weight = self._expected[key], as_gguf_weight(weight)
        if expected.format is None and isinstance(weight, GGUFWeight):
            # Our loader dequantises the few weights that belong to no linear or convolution.
            weight = values_of(weight.as_dtype(expected.parts[""].dtype))
        if weight.is_meta or (weight.shape, _format(weight)) != (expected.shape, expected.format):
            return False
        parts = _parts_of(weight)
        return parts.keys() == expected.parts.keys() and all(
            _are_equal(_rows_of(part), _rows_of(expected.parts[name]), name, expected.dtype)
            for name, part in parts.items()
        )


class _ModelCheck:
    """Compares one model with its file, less what any clone of its patcher has applied to it."""

    def __init__(self, patcher: ModelPatcher, file: _FileWeights, is_read_only: bool) -> None:
        """If the model `is_read_only` its marks are addresses alone, which need no disk access."""
        self._model, self._file = weakref.ref(patcher.model), file
        # All clones share these dicts.
        self._merged, self._hooked = patcher.backup, patcher.hook_backup
        self._cast_buffers = getattr(patcher, "backup_buffers", {})
        self._replaced = patcher.object_patches_backup
        self._read_only: Container[int] = file.read_only
        if is_read_only:
            self._read_only = {stored_values(w).data_ptr() for w in self.weights().values()}
        self._marks: dict[str, Mark] = {}
        vars(patcher.model).pop(_ALL_MARKS, None)  # Those were compared with an earlier file.

    def take_as_unchanged(self) -> None:
        """Skip the first comparison, for the model that `_FileWeights` was made of."""
        self._marks = marks_of(self.weights(), self._read_only)

    def difference(self) -> str | None:
        """Say how the model differs from its file, as the predicate of a sentence, if it does."""
        model = self._model()
        if model is None or (_ALL_MARKS in vars(model) and vars(model)[_ALL_MARKS].are_unchanged()):
            return None
        weights = self.weights()
        marks = marks_of(weights, self._read_only)
        if unmatched := self._file.unmatched(weights):
            return unmatched
        for key, weight in weights.items():
            if marks[key] != self._marks.get(key) and not self._file.matches(key, weight):
                return f"has other values or another format in {key}"
        self._marks = marks
        backups = (self._merged, self._hooked, self._replaced)
        vars(model)[_ALL_MARKS] = AllMarks(model, backups, self._read_only)
        return None

    def weights(self) -> dict[str, Tensor]:
        model = self._model()
        assert model is not None
        weights = _weights_of(model, self._replaced)
        # A hook's backup has the model's own LoRAs merged in, so the backup of those comes last.
        originals = {key: entry[0] for key, entry in self._hooked.items()} | self._cast_buffers
        originals |= {key: entry.weight for key, entry in self._merged.items() if entry}
        return weights | {key: weight for key, weight in originals.items() if key in weights}


def _weights_of(model: nn.Module, replaced: Mapping[str, object]) -> dict[str, Tensor]:
    """Return parameters and saved buffers, as they are without the object patches `replaced`."""
    weights: dict[str, Tensor] = {}
    waiting = [("", model)]
    while waiting:
        prefix, layer = waiting.pop()
        for name, weight in layer._parameters.items():
            if weight is not None:
                weights[prefix + name] = weight
        for name, buffer in layer._buffers.items():
            if buffer is not None and name not in layer._non_persistent_buffers_set:
                weights[prefix + name] = buffer
        for name, child in layer._modules.items():
            path = prefix + name
            if path != SCHEDULE and isinstance(original := replaced.get(path, child), nn.Module):
                waiting.append((path + ".", original))
    for key in replaced.keys() & weights.keys():
        if isinstance(earlier := replaced[key], Tensor):
            weights[key] = earlier
        else:
            del weights[key]
    return weights


def _format(weight: Tensor) -> str | None:
    return format_of(weight).name(weight) if is_quantised(weight) else None


def _parts_of(weight: Tensor) -> dict[str, Tensor]:
    if isinstance(weight, GGUFWeight):  # A block is far shorter than a row.
        return {"blocks": weight.blocks.view(math.gcd(len(weight.blocks), len(weight)), -1)}
    return stored_tensors(weight)


def _rows_of(tensor: Tensor) -> Tensor:
    """Copy some rows to the CPU, with the first, the middle and the last. A copy gives itself."""
    tensor = tensor.detach().squeeze()
    if tensor.ndim < 2 or not tensor.numel() or tensor.is_complex():
        return tensor.to("cpu", copy=True)
    count = len(tensor)
    rows = sorted({count * index // _ROWS for index in range(_ROWS)} | {count - 1})
    return _as_integers(tensor)[rows].cpu().view(tensor.dtype)


def _as_integers(tensor: Tensor) -> Tensor:
    """Not every device can index or compare fp8."""
    return tensor.view(_INTEGERS[tensor.itemsize])


def _are_equal(found: Tensor, stored: Tensor, part: str, dtype: torch.dtype | None) -> bool:
    """Whether `found` has the values of `stored`, as they are or as a stock loader rounds them."""
    if found.shape != stored.shape:
        return False
    if not found.is_floating_point():
        return torch.equal(found, stored.to(found.dtype))
    # A part of a quantised weight keeps its dtype, except that ComfyUI turns e5m2 into e4m3.
    rounded = stored.to(found.dtype if part else dtype or stored.dtype)
    if rounded.dtype == found.dtype and torch.equal(_as_integers(found), _as_integers(rounded)):
        return True
    values = found.float().nan_to_num()  # A node may have converted it without loss.
    return any(torch.equal(values, other.float().nan_to_num()) for other in (rounded, stored))
