"""Puts back what sampling changes beside its result, so that the next run finds it as it was."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType

import numpy as np
import torch
from comfy.model_patcher import ModelPatcher

from ...parallel_core import nested
from ..remote_model.running_prompt import server

_Undo = Callable[[], None]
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
        for addition in nested.leaves(additions):
            for undo in _undos(addition):
                stack.callback(undo)
        yield


def _undos(value: object) -> Iterator[_Undo]:
    if isinstance(value, MethodType):
        yield from _undos(value.__self__)
    elif isinstance(value, partial):
        for part in (value.func, *value.args, *value.keywords.values()):
            yield from _undos(part)
    elif isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                yield partial(setattr, cell, "cell_contents", cell.cell_contents)
                yield from _undos_of_variable(cell.cell_contents)
    else:
        yield from _undos_of_variable(value)


def _undos_of_variable(value: object) -> Iterator[_Undo]:
    """Save an object's attributes, and go no further into other objects, which may be shared."""
    if isinstance(value, _NOT_A_NODES) or value is server():
        return
    attributes = getattr(value, "__dict__", {})
    for container in (value, attributes, *attributes.values()):
        if type(container) in (dict, list):
            yield partial(_refill, container, container.copy())


def _refill(container: dict[object, object] | list[object], contents: object) -> None:
    if isinstance(container, dict):
        assert isinstance(contents, dict)
        for key in container.keys() - contents.keys():
            del container[key]
        container.update(contents)
    else:
        assert isinstance(contents, list)
        container[:] = contents
