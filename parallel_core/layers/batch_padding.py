"""ComfyUI's model patches under batch or CFG parallel, where a rank has only some of the samples.

A model patch gets a batch of the whole size, in which the other replicas' samples are NaN. If no
NaN reaches this replica's result, the model patch did not use them, and the result is exact.
A comparison can swallow NaN, so at a run's first step it also runs beside finite samples.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor

from .. import nested
from ..batch_part import BatchPart
from ..nested import Inputs
from .model_patches import ModelPatch, Options, PatchRejected, Site, adapted, changed_options
from .patch_state import rolling_back


class BatchPadding:
    """Pads the arguments of model patches to the whole batch, and checks that none used the rest.

    A worker makes one for a single call. That call has `samples` out of a batch whose prompts are
    ComfyUI's `cond_or_uncond`.
    """

    def __init__(
        self, samples: BatchPart, cond_or_uncond: Sequence[int], is_first_step: bool
    ) -> None:
        self._samples, self._batch_size = samples, samples.batch_size
        self._cond_or_uncond = cond_or_uncond
        self._is_first_step = is_first_step
        # Each of these is a boolean on the device, which is true if the padding reached a result.
        self._tainted: list[Tensor] = []

    def adapt(self, inputs: Inputs, sites: Mapping[str, Site]) -> Inputs:
        """Return the call with each of its model patches wrapped."""

        def wrap(site: str, _: Hashable, model_patch: ModelPatch) -> ModelPatch:
            return partial(self._run, sites.get(site, Site()), model_patch)

        return adapted(inputs, wrap)

    def check(self) -> None:
        """Raise if a model patch has mixed the samples.

        This is left until after the call, so that the CPU does not wait for the GPU within it.
        """
        if any(map(bool, self._tainted)):
            raise PatchRejected(PatchRejected.MIXES_SAMPLES)

    def _run(self, site: Site, model_patch: ModelPatch, *args: Any, **kwargs: object) -> object:
        shared = [args[0][key] for key in site.shared if len(args[0].get(key, ())) == 1]
        trial = None
        if self._is_first_step:
            with rolling_back(model_patch):
                trial = self._run_padded(1.0, model_patch, args, kwargs, shared)
        output, written = self._run_padded(torch.nan, model_patch, args, kwargs, shared)
        for a, b in zip(*map(nested.tensors, ((output, written), trial)), strict=False):
            self._tainted.append((a != b).any() if a.shape == b.shape else torch.tensor(True))
        for argument, values in written:  # The model may go on using the argument.
            argument.copy_(values)
        return output

    def _run_padded(
        self,
        filler: float,
        model_patch: ModelPatch,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        shared: Sequence[Tensor],
    ) -> tuple[object, list[tuple[Tensor, Tensor]]]:
        """Return this part's result, and each argument that was written into, with its values."""
        size = self._samples.size
        unpadded: list[Tensor] = []
        padded: dict[int, tuple[Tensor, Tensor]] = {}

        def pad(value: object) -> object:
            is_shared = any(value is tensor for tensor in shared)
            if isinstance(value, Tensor) and value.shape[:1] == (size,) and not is_shared:
                if id(value) not in padded:
                    padded[id(value)] = (value, self._padded(value, filler))
                return padded[id(value)][1]
            if isinstance(value, Tensor):
                unpadded.append(value)
            elif callable(value):  # This is the block that the model patch replaces.
                return lambda given: _walk(pad, self._run_block(value, given, unpad))
            elif _is_options(value):
                restore.enter_context(self._options_of_whole_batch(value))
            return value

        def unpad(value: object) -> object:
            if not isinstance(value, Tensor) or any(value is known for known in unpadded):
                return value
            return self._own_samples(value)

        with ExitStack() as restore:
            args, kwargs = _walk(pad, (args, kwargs))
            versions = [(own, whole, whole._version) for own, whole in padded.values()]
            output = _walk(unpad, model_patch(*args, **kwargs))
        written = [(own, whole) for own, whole, version in versions if whole._version != version]
        return output, [(own, self._own_samples(whole)) for own, whole in written]

    def _run_block(
        self, block: Callable[[object], object], given: object, unpad: Callable[[object], object]
    ) -> object:
        """Run the block that a model patch replaces, on this part's samples of `given`.

        A block may write into its arguments, and the model patch may then use them again. Samples
        that are no neighbours in the batch are a copy, so such a write must be carried back.
        """
        copies: list[tuple[Tensor, Tensor, int]] = []

        def unpad_and_note(whole: Any) -> object:
            if self._samples.is_contiguous:
                return unpad(whole)
            with torch.inference_mode(False):  # An inference tensor would not count its versions.
                own = unpad(whole)
            if isinstance(own, Tensor) and own is not whole:
                copies.append((own, whole, own._version))
            return own

        output = block(_walk(unpad_and_note, given))
        for own, whole, version in copies:
            if own._version != version:
                self._write(own, whole)
        return output

    def _padded(self, tensor: Tensor, filler: float) -> Tensor:
        filler = filler if tensor.is_floating_point() else 0
        with torch.inference_mode(False):  # An inference tensor would not count its versions.
            padded = tensor.new_full((self._batch_size, *tensor.shape[1:]), filler)
        self._write(tensor, padded)
        return padded

    def _write(self, own: Tensor, whole: Tensor) -> None:
        place = self._samples.view_in(whole)
        place.copy_(own.unflatten(0, place.shape[:2]))

    def _own_samples(self, tensor: Tensor) -> Tensor:
        if tensor.shape[:1] == (self._batch_size,):
            tensor = self._samples.take(tensor)
        elif tensor.ndim and len(tensor) != 1:
            raise PatchRejected(PatchRejected.MIXES_SAMPLES)
        self._tainted.append(tensor.isnan().any())
        return tensor

    def _options_of_whole_batch(self, options: Options) -> AbstractContextManager[None]:
        def whole_shape(shape: Sequence[int]) -> list[int]:
            return [self._batch_size, *shape[1:]]

        return changed_options(
            options,
            cond_or_uncond=lambda _: list(self._cond_or_uncond),
            original_shape=whole_shape,
            activations_shape=whole_shape,
        )


def _is_options(value: object) -> TypeGuard[Options]:
    return isinstance(value, dict) and "cond_or_uncond" in value


def _walk(function: Callable[[object], object], value: Any) -> Any:
    """Map as `nested.map_leaves` does, but take the options for a leaf: they must not be copied."""
    if type(value) in (list, tuple):
        return type(value)(_walk(function, item) for item in value)
    if _is_options(value) or not isinstance(value, dict):
        return function(value)
    return {name: _walk(function, item) for name, item in value.items()}
