"""LoRAs and merges on their way from the host's patcher to a worker's."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .. import nested
from ..hardware.memory import means_out_of_memory

Patches = dict[str, list[tuple[Any, ...]]]  # as in ModelPatcher.patches

_BATCH_BYTES = 32 << 20
_SWAP = ("comfy.utils", "swap_scale_shift")  # the one function that stock LoRAs come with


def in_batches(items: Iterable[tuple[str, Any]]) -> Iterator[dict[str, Any]]:
    """A few layers at a time: a merge is a whole second model, which no worker should hold."""
    batch, size = {}, 0
    for key, value in items:
        batch[key] = value
        size += sum(tensor.nbytes for tensor in nested.tensors(value))
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def portable(patches: Patches) -> Iterator[tuple[str, list[tuple[Any, ...]]]]:
    return ((key, list(map(_portable, row))) for key, row in patches.items())


def _portable(patch: tuple[Any, ...]) -> tuple[Any, ...]:
    """As plain data, as far as it is ComfyUI's own."""
    strength, value, *rest, function = patch
    if isinstance(value, list):  # a merge, with a local function that dequantises it
        weight, convert = value[0]
        value = [convert(weight), *map(_portable, value[1:])]
    elif type(value).__module__.startswith("comfy.weight_adapter."):
        value = {"adapter": type(value).__name__, "weights": value.weights}
    if function and (function.__module__, getattr(function, "__name__", "")) == _SWAP:
        function = _SWAP[1]
    return (strength, value, *rest, function)


def restored(patch: tuple[Any, ...]) -> tuple[Any, ...]:
    """A patch that has travelled, in ComfyUI's form again."""
    import comfy.utils
    import comfy.weight_adapter

    strength, value, *rest, function = patch
    if isinstance(value, list):
        value = [(value[0], lambda weight, **_: weight), *map(restored, value[1:])]
    elif isinstance(value, dict):
        kinds = {kind.__name__: kind for kind in comfy.weight_adapter.adapters}
        value = kinds[value["adapter"]](set(), value["weights"])
    return (
        strength,
        value,
        *rest,
        comfy.utils.swap_scale_shift if function == _SWAP[1] else function,
    )


@contextmanager
def failing_loudly(name: str) -> Iterator[None]:
    """ComfyUI only logs most patches that do not fit, and goes on without them."""
    complaints: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            complaints.append(record.getMessage())
        return True

    logging.root.addFilter(note)
    try:
        yield
    except (RuntimeError, IndexError) as error:
        if means_out_of_memory(str(error)):
            raise
        complaints.append(str(error))
    finally:
        logging.root.removeFilter(note)
    if complaints:
        if any(map(means_out_of_memory, complaints)):
            raise MemoryError(f"There is no room to apply a LoRA to {name}: {complaints[0]}")
        raise ValueError(
            f"A LoRA or merge does not fit the layer {name} ({complaints[0]}). "
            "Use one that was made for this model."
        )
