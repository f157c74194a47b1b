"""LoRAs and merges on their way from the host's patcher to the workers.

The host does not apply them for a worker. It makes them plain data with `portable`, and sends them
`in_batches`. Each worker turns them back with `restored`, and applies them in `WorkerModel`.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from .. import nested
from ..complaints import noting_complaints
from ..hardware.memory import means_out_of_memory
from .gguf.weight import as_data, from_data

# As in `ModelPatcher.patches`, this is (strength, value, model strength, offset, function).
LoraPatch = tuple[Any, ...]
Patches = dict[str, list[LoraPatch]]  # The keys are ComfyUI's names of the weights.
T = TypeVar("T")

_BATCH_BYTES = 32 << 20
# This is the only function that stock LoRAs come with. It travels by its name.
_SWAP = ("comfy.utils", "swap_scale_shift")


def in_batches(items: Iterable[tuple[str, T]]) -> Iterator[dict[str, T]]:
    """Yield a few layers at a time. A merge is a whole second model, too much for a worker."""
    batch, size = {}, 0
    for key, value in items:
        batch[key] = value
        size += sum(tensor.nbytes for tensor in nested.tensors(value))
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def portable(patches: Patches) -> Iterator[tuple[str, list[LoraPatch]]]:
    for key, row in patches.items():
        # A merge with a GGUF model brings that model's weights, which travel quantised.
        yield key, nested.map_tensors(as_data, list(map(_portable, row)))


def size_of(patches: Patches) -> int:
    return sum(tensor.nbytes for _, row in portable(patches) for tensor in nested.tensors(row))


def _portable(patch: LoraPatch) -> LoraPatch:
    """Turn the parts of a patch that are ComfyUI's own into plain data."""
    strength, value, *rest, function = patch
    if isinstance(value, list):  # A merge comes with a local function that dequantises it.
        weight, convert = value[0]
        value = [convert(weight).detach(), *map(_portable, value[1:])]
    elif type(value).__module__.startswith("comfy.weight_adapter."):
        value = {"adapter": type(value).__name__, "weights": value.weights}
    if function and (function.__module__, getattr(function, "__name__", "")) == _SWAP:
        function = _SWAP[1]
    return (strength, value, *rest, function)


def restored(patch: LoraPatch) -> LoraPatch:
    """Put a patch that has travelled into ComfyUI's form again."""
    import comfy.utils
    import comfy.weight_adapter

    strength, value, *rest, function = from_data(patch)
    if isinstance(value, list):
        value = [(value[0], lambda weight, **_: weight), *map(restored, value[1:])]
    elif isinstance(value, dict):
        kinds = {kind.__name__: kind for kind in comfy.weight_adapter.adapters}
        value = kinds[value["adapter"]](set(), value["weights"])
    if function == _SWAP[1]:
        function = comfy.utils.swap_scale_shift
    return (strength, value, *rest, function)


@contextmanager
def failing_loudly(name: str) -> Iterator[None]:
    """Raise if a patch of the weight `name` fails. The host has left out those of other shapes."""
    with noting_complaints() as complaints:
        try:
            yield
        except (RuntimeError, IndexError) as error:
            if means_out_of_memory(str(error)):
                raise
            complaints.append(str(error))
    if complaints:
        if any(map(means_out_of_memory, complaints)):
            raise MemoryError(f"There is no room to apply a LoRA to {name}: {complaints[0]}")
        raise ValueError(
            f"A LoRA or merge does not fit the layer {name} ({complaints[0]}). "
            "Use one that was made for this model."
        )
