"""ComfyUI's model patches under CFG parallel, where a rank has only some of the samples.

A patch gets a batch of the whole size, in which the other half's samples are NaN. If none of
those reaches this half's result, the patch did not use them, and the result is exact. A
comparison can swallow NaN, so at a run's first step a patch also runs beside finite samples.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import nested
from ..nested import Inputs
from .model_patches import Options, Patch, PatchRejected, adapted, showing


class BatchPadding:
    """For one call, which has `samples` of a batch of `size` that holds the prompts `chunks`."""

    def __init__(self, samples: range, size: int, chunks: Sequence[int], first: bool) -> None:
        self._first = first
        self._own, self._size, self._chunks = slice(samples.start, samples.stop), size, chunks
        self._count = len(samples)
        self._tainted: list[Tensor] = []

    def adapt(self, inputs: Inputs) -> Inputs:
        return adapted(inputs, lambda _, __, patch: partial(self._run, patch))

    def check(self) -> None:
        """After the call, so that the CPU does not wait for the GPU at each patch."""
        if any(map(bool, self._tainted)):
            raise PatchRejected(PatchRejected.MIXES_SAMPLES)

    def _run(self, patch: Patch, *args: Any, **kwargs: Any) -> Any:
        output, written = self._beside(torch.nan, patch, args, kwargs)
        if self._first:
            again = self._beside(1.0, patch, args, kwargs)
            for a, b in zip(*map(nested.tensors, ((output, written), again)), strict=False):
                self._tainted.append((a != b).any() if a.shape == b.shape else torch.tensor(True))
        for argument, values in written:  # the model may go on using it
            argument.copy_(values)
        return output

    def _beside(
        self, filler: float, patch: Patch, args: Any, kwargs: Any
    ) -> tuple[Any, list[tuple[Tensor, Tensor]]]:
        """This half's result, and each argument that the patch wrote into, with its new values."""
        untouched: list[Tensor] = []
        padded: dict[int, tuple[Tensor, Tensor]] = {}

        def whole(value: Any) -> Any:
            if isinstance(value, Tensor) and value.shape[:1] == (self._count,):
                if id(value) not in padded:
                    padded[id(value)] = (value, self._padded(value, filler))
                return padded[id(value)][1]
            if isinstance(value, Tensor):
                untouched.append(value)
            elif callable(value):  # the block that the patch stands in for
                return lambda given: _walk(whole, value(_walk(own, given)))
            elif _is_options(value):
                shown.enter_context(self._showing(value))
            return value

        def own(value: Any) -> Any:
            if not isinstance(value, Tensor) or any(value is known for known in untouched):
                return value
            if value.shape[:1] == (self._size,):
                value = value[self._own]
            elif value.ndim and len(value) != 1:
                raise PatchRejected(PatchRejected.MIXES_SAMPLES)
            self._tainted.append(value.isnan().any())
            return value

        with ExitStack() as shown:
            args, kwargs = _walk(whole, (args, kwargs))
            versions = [(half, full, full._version) for half, full in padded.values()]
            output = _walk(own, patch(*args, **kwargs))
        return output, [(half, own(full)) for half, full, then in versions if full._version != then]

    def _padded(self, tensor: Tensor, filler: float) -> Tensor:
        filler = filler if tensor.is_floating_point() else 0
        with torch.inference_mode(False):  # so that it counts its versions
            padded = tensor.new_full((self._size, *tensor.shape[1:]), filler)
        padded[self._own] = tensor
        return padded

    def _showing(self, options: Options) -> Any:
        def whole_shape(shape: Sequence[int]) -> list[int]:
            return [self._size, *shape[1:]]

        shapes = dict.fromkeys(("original_shape", "activations_shape"), whole_shape)
        return showing(options, cond_or_uncond=lambda _: list(self._chunks), **shapes)


def _is_options(value: Any) -> bool:
    return isinstance(value, dict) and "cond_or_uncond" in value


def _walk(function: Callable[[Any], Any], value: Any) -> Any:
    """As `nested.map_leaves`, but the options are a leaf: they are whole, and are not copied."""
    if isinstance(value, dict) and not _is_options(value):
        return {name: _walk(function, item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_walk(function, item) for item in value)
    return function(value)
