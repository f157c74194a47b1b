"""Finds out whether a CUDA graph may replay a model that has no written policy.

A replay freezes whatever Python decides. A graph's key covers the shapes and the plain arguments,
and its warm-up finds reads from the GPU and uploads to it. That leaves what the model remembers or
draws in Python, which shows in its attributes, or as two equal calls that run differently.
"""

import inspect
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import nested
from ..engine.techniques.technique import Forward
from ..nested import Inputs
from ..planning.meta import META
from ..policies.inferred import InferredPolicy
from .recorder import record


def with_replay_checked(
    found: InferredPolicy, network: nn.Module, forward: Forward, inputs: Inputs
) -> InferredPolicy:
    """Add to `found` why the model must run eagerly, or else the uploads that it must avoid."""
    uploads = _Uploads(sys.modules[type(network).__module__])
    with uploads:
        # Here even the smallest tensors have no values, as none on a GPU may be read.
        recordings = (
            record(network, forward, nested.map_tensors(lambda t: t.to(META, copy=True), inputs))
            for _ in range(3)
        )
        first, second = next(recordings), next(recordings)
        if repr(first.operators) != repr(second.operators):
            # The first call may have filled a memo. The eager call before a capture does that too.
            first, second = second, next(recordings)
    if first.failure or first.passed_over:
        return replace(found, eager_because="it reads values from the GPU to decide what to run")
    if second.remembered:
        return replace(found, eager_because=f"it keeps {second.remembered} from call to call")
    if repr(first.operators) != repr(second.operators):
        return replace(found, eager_because="two equal calls of it do not run the same operators")
    factories = sorted(uploads.factories)
    return replace(found, cpu_factories=factories, makes_constants=uploads.makes_constants)


class _Uploads(TorchFunctionMode):
    """Watches some calls for the two sorts of upload that `engine/uploads.py` can avoid."""

    def __init__(self, source: ModuleType) -> None:
        super().__init__()
        self._source = source
        self.factories: set[str] = set()
        self.makes_constants = False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        output = func(*args, **kwargs or {})
        if isinstance(output, Tensor) and output.is_meta:
            self.makes_constants |= func is torch.tensor and isinstance(args[0], list)
            if func is Tensor.to and args[0].is_cpu and not isinstance(args[0], nn.Parameter):
                self._note_factory()
        return output

    def _note_factory(self) -> None:
        """Look for a caller in the model's Python module whose last argument is a tensor."""
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            function = getattr(self._source, frame.f_code.co_name, None)
            if getattr(function, "__code__", None) is frame.f_code:
                call = inspect.getargvalues(frame)
                if call.args and isinstance(call.locals.get(call.args[-1]), Tensor):
                    self.factories.add(frame.f_code.co_name)
