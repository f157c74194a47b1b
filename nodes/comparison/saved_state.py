"""Puts back what sampling changes beside its result, so that the next run finds it as it was."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from comfy.model_patcher import ModelPatcher

from ...parallel_core import nested
from ..remote_model.running_prompt import server

# ComfyUI changes the first three as it loads a model, and the others belong to no one node.
_NOT_A_NODES = (ModelPatcher, torch.nn.Module, torch.Tensor, ModuleType, type)


@contextmanager
def restoring_random_states(device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def restoring_variables(additions: object) -> Iterator[None]:
    """Restore the variables of the functions and objects that nodes have put into `additions`.

    Some keep those from run to run, and count on each run's getting to its end. APG does so with
    its momentum, and caches with their number of steps.
    """
    with ExitStack() as stack:
        seen: set[int] = set()
        for addition in nested.leaves(additions):
            _save(addition, stack, seen)
        yield


def _save(value: Any, stack: ExitStack, seen: set[int], opens_objects: bool = True) -> None:
    """An object's attributes are saved, but not those of the objects that it refers to."""
    if id(value) in seen or isinstance(value, _NOT_A_NODES) or value is server():
        return
    parts: list[object] = []
    if type(value) in (dict, list):
        stack.callback(_refill, value, value.copy())
        parts = list(value.values() if isinstance(value, dict) else value)
    elif isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                parts.append(cell.cell_contents)
                stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
    elif isinstance(value, MethodType):
        parts = [value.__self__]
    elif isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif opens_objects and hasattr(value, "__dict__"):
        parts, opens_objects = [vars(value)], False
    else:
        return
    seen.add(id(value))
    for part in parts:
        _save(part, stack, seen, opens_objects)


def _refill(container: Any, contents: Any) -> None:
    """Another thread may be reading it, so it is never emptied."""
    if isinstance(container, list):
        container[:] = contents
        return
    for key in container.keys() - contents.keys():
        del container[key]
    container.update(contents)
