"""The inputs on which a split is proved, and the kind of call for which the verdict then holds."""

import math
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from .. import nested
from ..engine.model_plan import ModelPlan
from ..nested import Inputs
from ..plan import Plan, token_degree
from .small_inputs import small_inputs

_OPTIONS = "transformer_options"
# These options change from call to call, or are code, and neither tells how the model is split.
_IGNORED_OPTIONS = {
    *("sigmas", "sample_sigmas", "cond_or_uncond", "uuids", "context_window"),
    *("patches", "patches_replace", "wrappers", "callbacks"),
}
# Each entry has a least number of frames, and the rows and columns of tokens in each of them. That
# makes a few hundred tokens. The numbers are odd, so that the ranks' shares come out uneven.
_GRIDS = ((8, (5, 5)), (3, (9, 7)), (1, (15, 13)))
_ROUND_GRID = (24, 16)  # This is for a model that takes only round sizes, or no small ones.


def kind_of_call(inputs: Inputs) -> str:
    """Describe all that may decide which code a call runs, and none of its sizes or values."""
    latent = nested.tensors(inputs)[0]
    options = {k: v for k, v in (inputs.get(_OPTIONS) or {}).items() if k not in _IGNORED_OPTIONS}
    has_frames = latent.ndim == 5 and latent.shape[2] > 1
    return f"{len(latent) > 1} {has_frames} {_outline(inputs | {_OPTIONS: options})}"


def kind_of_cut(inputs: Inputs, chunks: int, plan: Plan) -> str:
    """Describe what else may decide whether `plan` can cut this batch of `chunks` prompts.

    A forward that mixes samples may do no harm while each prompt has only one. And an argument is
    cut if it is as long as the batch, which a table of the model's may be by chance.
    """
    batch = len(nested.tensors(inputs)[0])
    is_cut = {
        name: sorted({tensor.shape[:1] == (batch,) for tensor in tensors})
        for name, value in inputs.items()
        if name != _OPTIONS and (tensors := nested.tensors(value))
    }
    return f"{chunks} {min(batch // chunks, kept_pictures(plan))} {is_cut}"


def kept_pictures(plan: Plan) -> int:
    """A proof keeps enough pictures for every part of the real cut, and for uneven parts."""
    return plan.batch + 1


def _outline(value: object) -> str:
    if isinstance(value, dict):
        items = (f"{key}: {_outline(item)}" for key, item in value.items() if item is not None)
        return "{" + ", ".join(sorted(items)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(sorted(set(map(_outline, value)))) + "]"
    if isinstance(value, Tensor):
        return f"{value.dtype} {value.ndim}"
    # A strength of exactly 0 or 1 often takes a shorter path, as LTX's guides do.
    is_switch = isinstance(value, bool | str) or (isinstance(value, float) and value in (0, 1))
    return repr(value) if is_switch else type(value).__name__


def proof_inputs(model_plan: ModelPlan, inputs: Inputs, chunks: int) -> Iterator[Inputs]:
    """Yield inputs like these, in the order in which to try them until the model takes one.

    The last has the real size. The batch holds `chunks` prompts, and keeps all of them.
    """
    latent = nested.tensors(inputs)[0]
    fewer = _with_fewer_samples(inputs, chunks, kept_pictures(model_plan.plan))
    tried = {latent.shape}
    for sides in _small_sides(model_plan, latent.shape):
        small = small_inputs(fewer, sides)
        shape = nested.tensors(small)[0].shape
        if shape not in tried and _can_be_cut(model_plan, shape):
            tried.add(shape)
            yield _varied(small, chunks)
    yield _varied(inputs, chunks)


def _can_be_cut(model_plan: ModelPlan, shape: torch.Size) -> bool:
    with suppress(ValueError):
        model_plan.check_latent(shape)
        return True
    return False


def _small_sides(model_plan: ModelPlan, shape: torch.Size) -> list[tuple[int, ...]]:
    policy, least_rows = model_plan.policy, 2 * token_degree(model_plan.plan) + 1
    if len(shape) < 4:
        return [(min(shape[-1], math.prod(grid)),) for grid in (_GRIDS[-1][1], _ROUND_GRID)]
    if policy and policy.banding:  # The remainder keeps a height odd at the levels where it is.
        unit = 2 ** policy.banding.halvings(model_plan.model)
        wanted = [(least_rows * unit + shape[-2] % unit, 2 * unit + shape[-1] % unit)]
    else:
        frames = shape[2] if len(shape) == 5 else 1
        rows, columns = next(grid for least, grid in _GRIDS if frames >= least)
        unit = _patch_size(model_plan.model)
        grids = ((max(rows, least_rows), columns), _ROUND_GRID)
        wanted = [(unit * height, unit * width) for height, width in grids]
    return [tuple(map(min, sides, shape[-2:])) for sides in wanted]


def _patch_size(model: torch.nn.Module) -> int:
    """Return the side of a token in the latent. A wrong guess only changes the input's size."""
    stated = nested.leaves(getattr(model, "patch_size", 2))[-1]
    return stated if isinstance(stated, int) else 2


def _with_fewer_samples(inputs: Inputs, chunks: int, pictures: int) -> Inputs:
    batch = len(nested.tensors(inputs)[0])
    if batch % chunks or batch // chunks <= pictures:
        return inputs

    def fewer(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] != (batch,):
            return tensor
        return tensor.unflatten(0, (chunks, -1))[:, :pictures].flatten(0, 1)

    names = inputs.keys() - {_OPTIONS}
    return inputs | {name: nested.map_tensors(fewer, inputs[name]) for name in names}


def _varied(inputs: Inputs, chunks: int) -> Inputs:
    """Make the regions of the latent and the samples' texts differ, whatever the run's own do.

    Noise has the same mean everywhere, so it would hide a block that pools over tokens, and equal
    prompts would hide a forward that mixes them. All prompts still share one latent, as in a run.
    """
    generator, latent = torch.Generator().manual_seed(0), nested.tensors(inputs)[0]

    def plus(tensor: Tensor, change: Tensor) -> Tensor:
        return tensor + change.to(tensor.device, tensor.dtype)

    copies = 1 if len(latent) % chunks else chunks
    shape = (len(latent) // copies, *latent.shape[1:])
    change = torch.randn(shape, generator=generator) / 2
    for axis in range(2, latent.ndim):  # Each channel gets a slope of its own along each axis.
        slopes = torch.randn(*shape[:2], *[1] * (latent.ndim - 2), generator=generator)
        change += (slopes * torch.linspace(-1, 1, shape[axis])).movedim(-1, axis)
    varied = plus(latent, torch.cat([change] * copies))
    first = next(name for name, value in inputs.items() if nested.tensors(value))
    inputs = inputs | {
        first: nested.map_tensors(lambda t: varied if t is latent else t, inputs[first])
    }
    context = inputs.get("context")
    if isinstance(context, Tensor) and context.is_floating_point() and context.numel():
        scale = float(context.float().abs().median()) or 1.0
        inputs["context"] = plus(context, scale * torch.randn(context.shape, generator=generator))
    return inputs
