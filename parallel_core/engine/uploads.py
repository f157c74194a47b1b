"""Has a model make on its device the small tensors that it would upload in each call.

No CUDA graph can hold an upload. A policy says where its model makes them, in `cpu_factories` and
`makes_constants`.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .. import nested
from ..overrides import Overrides
from ..policies.policy import Policy


@contextmanager
def without_uploads(model: nn.Module, policy: Policy | None) -> Iterator[None]:
    """Within this, the model makes the tensors that its policy names on its device."""
    source = sys.modules[type(model).__module__]
    constants = _ConstantsOnDevice() if policy and policy.makes_constants(model) else nullcontext()
    with Overrides() as overrides, constants:
        for path in policy.cpu_factories if policy else ():
            class_name, _, name = path.rpartition(".")
            owner = getattr(source, class_name, None) if class_name else source
            if hasattr(owner, name):
                overrides.set(owner, name, _on_last_device(getattr(owner, name)))
        yield


def _on_last_device(function: Callable[..., object]) -> Callable[..., object]:
    """Make the device of the last tensor among a function's arguments its default."""

    # This may be set on a class, where a `partial` would not be bound as a method.
    def on_device(*args: object, **kwargs: object) -> object:
        with nested.tensors([args, kwargs])[-1].device:
            return function(*args, **kwargs)

    return on_device


class _ConstantsOnDevice(TorchFunctionMode):
    """Replaces `torch.tensor` on a list of numbers, an upload that no CUDA graph can hold."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        if func is torch.tensor and args and kwargs and kwargs.keys() & {"dtype", "device"}:
            values = args[0] if isinstance(args[0], list) else []
            if values and all(isinstance(value, int | float) for value in values):
                return torch.stack([torch.full((), value, **kwargs) for value in values])
        return func(*args, **kwargs or {})
