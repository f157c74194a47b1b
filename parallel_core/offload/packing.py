"""A block's weights laid end to end as bytes, so that one copy moves them all."""

import mmap
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..comm.group import rounded_up

WeightRef = tuple[nn.Module, str]  # A parameter is named by its owner and its name there.


class Packing:
    """Where each weight lies in a block's bytes. `templates` give the final shapes and dtypes.

    The owner of a rank's weights makes one for each block that may stream. It never changes.
    """

    def __init__(self, templates: Mapping[WeightRef, Tensor]) -> None:
        self._templates = templates
        self._offsets: dict[WeightRef, list[int]] = {}
        size = 0
        for ref, template in templates.items():
            self._offsets[ref] = []
            for part in stored_tensors(template).values():
                self._offsets[ref].append(size)
                size += rounded_up(part.nbytes)
        self.nbytes = rounded_up(size, mmap.PAGESIZE)  # Memory is pinned by the page.

    def __iter__(self) -> Iterator[WeightRef]:
        return iter(self._templates)

    def views(self, memory: Tensor) -> dict[WeightRef, Tensor]:
        """Return the weights as views of `memory`. A quantised one's scales are in there too."""
        return {ref: self._view(ref, memory) for ref in self._templates}

    def write(self, ref: WeightRef, weight: Tensor, memory: Tensor) -> None:
        targets, parts = stored_tensors(self._view(ref, memory)), stored_tensors(weight)
        if _outline(targets) != _outline(parts):
            raise ValueError(
                f"Offload cannot stream a {ref[1]} that a LoRA has given another shape or format. "
                "Set resident_percent to 100, or leave that LoRA out."
            )
        for name, target in targets.items():
            target.copy_(parts[name].reshape(target.shape))

    def _view(self, ref: WeightRef, memory: Tensor) -> Tensor:
        template: Any = self._templates[ref]
        parts = {
            name: memory[offset : offset + part.nbytes]
            .view(part.dtype)
            .as_strided(part.shape, part.stride())
            for (name, part), offset in zip(
                stored_tensors(template).items(), self._offsets[ref], strict=True
            )
        }
        if "" in parts:
            return parts[""]
        return template.__tensor_unflatten__(parts, template.__tensor_flatten__()[1], None, None)


def bind(weights: Mapping[WeightRef, Tensor]) -> None:
    # They are not made `nn.Parameter`s, as that would copy a quantised weight's scales.
    for (owner, name), weight in weights.items():
        owner._parameters[name] = weight  # type: ignore[assignment]


def stored_tensors(weight: Tensor) -> dict[str, Tensor]:
    """The plain tensors that a weight consists of, by name. A plain weight's name is empty."""
    if not hasattr(weight, "__tensor_flatten__"):
        return {"": weight}
    return {name: getattr(weight, name) for name in weight.__tensor_flatten__()[0]}


def _outline(parts: Mapping[str, Tensor]) -> dict[str, tuple[int, torch.dtype]]:
    return {name: (part.numel(), part.dtype) for name, part in parts.items()}
