"""A worker's side of work outside the forward, such as a text refiner that `extra_conds` calls."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .. import nested
from ..nested import Inputs
from ..overrides import Overrides
from . import input_objects

if TYPE_CHECKING:
    from .rank_weights import RankWeight

_NEED_THEIR_DTYPE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@contextmanager
def taking_any_dtype(weights: Iterable["RankWeight"]) -> Iterator[None]:
    """Within this, no layer raises because a node has chosen another dtype than its weight's.

    The weight is cast to the input's, as it is wherever ComfyUI pages weights. But the host's
    weights show the file's dtype, so a node that takes that one means the model's.
    """

    def run(
        weight: "RankWeight", forward: Callable[..., object], x: Tensor, *args: Any, **kwargs: Any
    ) -> object:
        return forward(x.to(weight.dtype) if x.dtype == weight.mapped.dtype else x, *args, **kwargs)

    with Overrides() as overrides:
        for weight in weights:
            layer, name = weight.ref
            casts = getattr(layer, "comfy_cast_weights", True)
            if name == "weight" and isinstance(layer, _NEED_THEIR_DTYPE) and not casts:
                overrides.set(layer, "comfy_cast_weights", True)
                overrides.set(layer, "forward", partial(run, weight, layer.forward))
        yield


def run_method(denoiser: nn.Module, path: str, args: list[Any], kwargs: Inputs) -> object:
    """Call the method at `path`, such as "preprocess_text_embeds" or "head.forward".

    Raises a ValueError if it changes its arguments or its layer, as the host would not see that.
    """
    layer_path, _, name = path.rpartition(".")
    layer, given = denoiser.get_submodule(layer_path), [args, kwargs]
    before, attributes = nested.map_tensors(torch.clone, given), dict(vars(layer))
    output = getattr(layer, name)(*input_objects.restored(args), **input_objects.restored(kwargs))
    has_new_state = any(attributes.get(key) is not value for key, value in vars(layer).items())
    if has_new_state or not _are_equal(before, given):
        raise ValueError(
            f"{type(denoiser).__name__}.{path} runs outside the model's forward and keeps state, "
            "which would stay in one worker. Run this workflow without Distri's nodes."
        )
    return input_objects.as_data(output)


def _are_equal(before: object, after: object) -> bool:
    pairs = zip(nested.tensors(before), nested.tensors(after), strict=True)
    same_spec = nested.tree_spec(before) == nested.tree_spec(after)
    return same_spec and all(a.isclose(b, 0, 0, equal_nan=True).all() for a, b in pairs)
