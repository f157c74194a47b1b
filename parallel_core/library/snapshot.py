"""Notices when a script has changed its model in a way that a CUDA graph would miss."""

import math
import operator
from collections.abc import Collection, Iterable
from itertools import chain

import torch
from torch import Tensor, nn


class ModelSnapshot:
    """What a capture freezes of a model: its Python attributes, and where its tensors lie.

    It knows no library. Loading, scaling, switching or fusing a LoRA, a new attention processor, a
    hook, a cast and a move all show as a changed attribute or address. Values that are written
    into a weight in place do not show, and need not, since a graph reads them at each replay.

    A script's rank keeps one for as long as the graphs that were captured after it.
    """

    def __init__(self, modules: Collection[nn.Module]) -> None:
        # A processor is no module, and its attributes choose the attention kernel.
        self.processors = [vars(m)["processor"] for m in modules if "processor" in vars(m)]
        self.classes = list({type(part) for part in chain(modules, self.processors)})
        self.tensors: list[Tensor] = []
        self._containers: list[Collection[object]] = []  # These are live views, and no copies.
        seen: set[int] = set()
        for part in chain(modules, self.processors):
            self._add(getattr(part, "__dict__", None), seen)
        self._lengths = list(map(len, self._containers))
        self._filled = [container for container in self._containers if container]
        self._values = list(self._live_values())
        self._addresses = self._live_addresses()

    def is_current(self) -> bool:
        """This runs before every call, on tens of thousands of values, so C does the loops."""
        if list(map(len, self._containers)) != self._lengths:
            return False
        if not all(map(operator.is_, self._live_values(), self._values)) and not all(
            map(_is_same, self._live_values(), self._values)
        ):
            return False
        return self._live_addresses() == self._addresses

    def _add(self, value: object, seen: set[int]) -> None:
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, dict | list | set | tuple) and id(value) not in seen:
            seen.add(id(value))
            items = value.values() if isinstance(value, dict) else value
            self._containers.append(items)
            for item in items:
                self._add(item, seen)

    def _live_values(self) -> Iterable[object]:
        forwards = (getattr(kind, "forward", kind.__call__) for kind in self.classes)
        return chain(chain.from_iterable(self._filled), forwards)

    def _live_addresses(self) -> list[tuple[int, torch.dtype, torch.Size]]:
        # A subclass, such as a quantised weight, has no address. Such a model is never captured.
        plain = (tensor for tensor in self.tensors if is_plain_tensor(tensor))
        return [(tensor.data_ptr(), tensor.dtype, tensor.shape) for tensor in plain]


def is_plain_tensor(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided


def _is_same(new: object, old: object) -> bool:
    if new is old:
        return True
    if isinstance(new, float) and isinstance(old, float):
        # diffusers scales a LoRA and scales it back in each call, which rounds.
        return math.isclose(new, old, rel_tol=1e-12)
    return type(new) is type(old) and isinstance(new, int | str) and new == old
