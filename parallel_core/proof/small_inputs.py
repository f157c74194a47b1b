"""Makes a call's inputs at another size: the latent, and all that is laid out like it.

What belongs to the latent is told from shapes, and from a few names where shapes could mislead.
That is a guess, so a model may reject the result, and the caller must be ready for that.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import nested
from ..nested import Inputs

# A token covers a square of one of these sides in the latent.
_PATCH_SIZES = (1, 2, 4, 8, 16, 32)
# Only these arguments may have an axis of tokens. Elsewhere a width of 4096 could be taken for
# the tokens of a latent of 64 by 64. Each name has that axis.
_TOKEN_AXES = {"timestep": 1, "timesteps": 1, "t": 1, "control": 1, "keyframe_idxs": 2}


def small_inputs(inputs: Inputs, sides: Sequence[int]) -> Inputs:
    """Return `inputs` with these `sides` as the last axes of the latent.

    `sides` are (height, width), (frames, height, width), or (length,) for a latent `[B, C, L]`.
    Leaving the frames as they are is safer, since audio and face videos follow them by rules of
    their own. A side may also be larger than it was, and values then repeat.

    Masks, hints, references, ControlNet residuals and timesteps for each token or frame follow
    the latent. The text stays as it is, and so does any further latent of a list, such as audio.
    Tensors that need no change are shared with `inputs`.
    """
    latent = nested.tensors(inputs)[0]
    first = next(name for name, value in inputs.items() if nested.tensors(value))
    if len(sides) == 1:
        return _with_length(inputs, first, latent, sides[0])
    resizing = _Resizing(latent, sides)
    small = {
        name: resizing.argument(name, value)
        for name, value in inputs.items()
        if name != "transformer_options"
    }
    small[first] = nested.map_tensors(
        lambda tensor: resizing.image(tensor) if tensor is latent else tensor, inputs[first]
    )
    if isinstance(mask := inputs.get("attention_mask"), Tensor):
        small["attention_mask"] = _joint_mask(mask, inputs, small)
    return inputs | small


def _fitted(tensor: Tensor, dim: int, length: int) -> Tensor:
    """Return the first `length` entries along `dim`, which repeat if there are too few."""
    if length == tensor.shape[dim]:
        return tensor
    return tensor.index_select(dim, torch.arange(length, device=tensor.device) % tensor.shape[dim])


def _with_length(inputs: Inputs, first: str, latent: Tensor, length: int) -> Inputs:
    def fit(tensor: Tensor) -> Tensor:
        is_alike = tensor.ndim == latent.ndim and tensor.shape[-1] == latent.shape[-1]
        return _fitted(tensor, -1, length) if is_alike else tensor

    words = ("mask", "local", "refer_audio")  # ACE-Step's reference is as long as its latent.
    names = [name for name in inputs if name == first or any(word in name for word in words)]
    return inputs | {name: nested.map_tensors(fit, inputs[name]) for name in names}


def _grid(sides: Sequence[int], patch_size: int) -> list[int]:
    return [math.ceil(side / patch_size) for side in sides]


class _Resizing:
    """The change of one latent's size, as it applies to each other argument of the call."""

    def __init__(self, latent: Tensor, sides: Sequence[int]) -> None:
        self._old, self._new = tuple(latent.shape[-2:]), tuple(sides[-2:])
        self._old_frames = latent.shape[2] if latent.ndim == 5 else 1
        self._new_frames = sides[0] if len(sides) == 3 else self._old_frames

    def argument(self, name: str, value: Any) -> object:
        if isinstance(value, dict):
            return self._with_sizes(value, {k: self.argument(name, v) for k, v in value.items()})
        if type(value) in (list, tuple):
            return type(value)(self.argument(name, item) for item in value)
        if not isinstance(value, Tensor):
            return value
        if value.ndim >= 4 and name != "keyframe_idxs":
            return self.image(value, is_reference=name.startswith("ref"))
        return self._by_token(value, _TOKEN_AXES[name]) if name in _TOKEN_AXES else value

    def image(self, tensor: Tensor, is_reference: bool = False) -> Tensor:
        """Resize `[..., H, W]`, if it is the latent's size or that times a power of two."""
        own = list(tensor.shape[-2:])
        scales = [2.0**-power for power in (0, 1, 2, 3, 4, 5, 6, -1, -2, -3, -4, -5)]
        fitting = (s for s in scales if [math.ceil(side * s) for side in self._old] == own)
        if scale := next(fitting, None):
            sides = [math.ceil(side * scale) for side in self._new]
            if tensor.ndim >= 5 and tensor.shape[-3] == self._old_frames:
                tensor = _fitted(tensor, -3, self._new_frames)
        elif is_reference:  # It has a size of its own, and only its cost matters.
            sides = list(map(min, own, self._new))
        else:
            return tensor
        return _fitted(_fitted(tensor, -2, sides[0]), -1, sides[1])

    def _by_token(self, tensor: Tensor, dim: int) -> Tensor:
        """Resize an axis that has an entry for each frame, or for each token of some frames."""
        if tensor.ndim <= dim:
            return tensor
        length = tensor.shape[dim]
        if length == self._old_frames:
            return _fitted(tensor, dim, self._new_frames)
        grids = {size: _grid(self._old, size) for size in _PATCH_SIZES}
        of_all_frames = [p for p in grids if self._old_frames * math.prod(grids[p]) == length]
        of_some_frames = [1] if dim == 2 and length % math.prod(self._old) == 0 else []
        for patch_size in of_all_frames + of_some_frames:
            tensor = tensor.unflatten(dim, (-1, *grids[patch_size]))
            frames = self._new_frames if of_all_frames else tensor.shape[dim]
            for axis, side in enumerate([frames, *_grid(self._new, patch_size)]):
                tensor = _fitted(tensor, dim + axis, side)
            return tensor.flatten(dim, dim + 2)
        return tensor

    def _with_sizes(self, old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        """Correct the numbers by which a guide or a reference states its own size."""
        if "pre_filter_count" in new:
            frames = new["pre_filter_count"] // math.prod(self._old)
            new["pre_filter_count"] = frames * math.prod(self._new)
        if {"latent", "latent_h", "latent_w"} <= new.keys() and new["latent"] is not old["latent"]:
            new["latent_h"], new["latent_w"] = new["latent"].shape[-2:]
        return new


def _joint_mask(mask: Tensor, inputs: Inputs, small: Inputs) -> Tensor:
    """Resize a mask `[..., L, L]` over the text, the latent and the references together."""
    context = inputs.get("context")
    if mask.ndim < 3 or mask.shape[-1] != mask.shape[-2] or not isinstance(context, Tensor):
        return mask

    def length(arguments: Inputs, patch_size: int) -> int:
        images = nested.tensors(arguments)[:1] + nested.tensors(arguments.get("ref_latents"))
        grids = ([*image.shape[2:-2], *_grid(image.shape[-2:], patch_size)] for image in images)
        return context.shape[1] + sum(map(math.prod, grids))

    for patch_size in _PATCH_SIZES:
        if length(inputs, patch_size) == mask.shape[-1]:
            tokens = length(small, patch_size)
            return _fitted(_fitted(mask, -2, tokens), -1, tokens)
    return mask
