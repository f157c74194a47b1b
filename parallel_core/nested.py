"""Helpers for a model's arguments and results: tensors nested in dicts, lists and tuples."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor

from .foreign_code import code_as_written, is_foreign

Inputs = dict[str, Any]  # These are a call's arguments by name, the latent first.
# This entry of `Inputs` lists the arguments of each ControlNet that runs within the call.
CONTROLNETS = "distri_controls"
# Inputs with this entry are one item of that list, and ask for that ControlNet's residuals alone.
CONTROLNET = "distri_controlnet_alone"
# This is ComfyUI's `control`. For each list of blocks, it has a residual for each block.
Residuals = dict[str, list[Tensor | None]]
# A leaf of any other type is an object or code.
PLAIN_TYPES = (Tensor, bool, int, float, str, type(None))

Result = TypeVar("Result")


def map_leaves(function: Callable[[Any], object], value: object) -> Any:
    """A copy of the containers in `value`, with `function` applied to everything else."""
    if isinstance(value, dict):
        items = {key: map_leaves(function, item) for key, item in value.items()}
        # diffusers' result classes are dicts that are built from keywords.
        return type(value)(**items) if hasattr(value, "to_tuple") else items
    if isinstance(value, list | tuple):
        mapped = [map_leaves(function, item) for item in value]
        return type(value)(*mapped) if hasattr(value, "_fields") else type(value)(mapped)
    return function(value)


def map_tensors(function: Callable[[Tensor], object], value: object) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def leaves(value: object) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def distinct(found: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
    """Return each tensor once, and for each of `found` its index among those."""
    unique = {id(tensor): tensor for tensor in found}
    position = {key: index for index, key in enumerate(unique)}
    return list(unique.values()), [position[id(tensor)] for tensor in found]


def map_distinct(function: Callable[[Tensor], Tensor], value: object) -> Any:
    """As `map_tensors`, but a tensor that is there several times is mapped once, and stays one."""
    unique, positions = distinct(tensors(value))
    mapped = list(map(function, unique))
    return unflatten(tree_spec(value), (mapped[position] for position in positions))


def tree_spec(value: object) -> Any:
    """`value` with `...` in place of each tensor. `unflatten` is the inverse."""
    return map_tensors(lambda _: ..., value)


def unflatten(spec: object, contents: Iterable[Tensor]) -> Any:
    remaining = iter(contents)
    return map_leaves(lambda leaf: next(remaining) if leaf is ... else leaf, spec)


def take_samples(value: object, batch: int, samples: range) -> Any:
    """Cut every tensor that has one entry per sample. The others broadcast, and stay whole."""
    return map_tensors(
        lambda tensor: (
            tensor[samples.start : samples.stop] if tensor.shape[:1] == (batch,) else tensor
        ),
        value,
    )


def join_samples(parts: Sequence[object]) -> Any:
    """Concatenate results of one structure along the batch."""
    columns = zip(*map(tensors, parts), strict=True)
    return unflatten(tree_spec(parts[0]), (torch.cat(column) for column in columns))


def signature_of(owner: object, method: str = "forward") -> inspect.Signature:
    """The signature of a method as the class has it, since a wrapper on the instance hides that.

    So does a pack's wrapper on the class that takes `*args`. The class's file then has the names.
    """
    cls: Any = type(owner)
    function = getattr(cls, method)
    signature = inspect.signature(partial(function, None))
    has_no_names = any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())
    if has_no_names and is_foreign(function) and (code := code_as_written(cls, method)):
        cells = tuple(CellType() for _ in code.co_freevars)
        return inspect.signature(partial(FunctionType(code, {}, closure=cells), None))
    return signature


def name_arguments(signature: inspect.Signature, args: Sequence[object], kwargs: Inputs) -> Inputs:
    """A call's arguments by name, in the signature's order. `*args` are named by position."""
    parameters = signature.parameters
    names = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    named = {names[i] if i < len(names) else str(i): value for i, value in enumerate(args)}
    return named | {name: kwargs[name] for name in parameters if name in kwargs} | kwargs


def call_named(function: Callable[..., Result], positional: int, named: Inputs) -> Result:
    """The inverse of `name_arguments`, for a call that had `positional` arguments by position."""
    items = list(named.items())
    return function(*(value for _, value in items[:positional]), **dict(items[positional:]))
