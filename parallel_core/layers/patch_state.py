"""Undoes what one run of a model patch has noted for itself, so that it can run again.

Some patches carry a hint from one block to the next. Running one twice would take it two blocks on.
"""

import copy
import gc
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn


@contextmanager
def rolling_back(model_patch: object) -> Iterator[None]:
    """After the block, the patch's attributes and containers hold what they did before.

    Values that it writes into a tensor stay.
    """
    saved = [(part, copy.copy(part)) for part in _containers_of(model_patch)]
    yield
    for part, contents in saved:
        part.clear()
        (part.update if isinstance(part, dict | set) else part.extend)(contents)


def _containers_of(model_patch: object) -> Iterator[Any]:
    waiting, seen = [model_patch], set()
    while waiting:
        part = waiting.pop()
        # The layers of a network are too many to look through at each block.
        is_network = isinstance(part, nn.Module) and part is not model_patch
        if id(part) in seen or is_network or isinstance(part, Tensor | type | ModuleType):
            continue
        seen.add(id(part))
        if isinstance(part, dict | set | list | deque):
            yield part
        waiting += _held_by(part)


def _held_by(part: object) -> Iterable[object]:
    if isinstance(part, dict):
        return part.values()
    if isinstance(part, set | list | deque | tuple):
        return part
    if isinstance(part, MethodType):
        return [part.__self__]
    if isinstance(part, partial):
        return [part.func, *part.args, *part.keywords.values()]
    if isinstance(part, FunctionType):
        return gc.get_referents(*part.__closure__ or ())  # This skips a cell that is empty.
    with suppress(AttributeError):
        return [object.__getattribute__(part, "__dict__")]
    return []
