"""Finds operators that look beyond one token, by comparing a block's operators at two sizes.

This only saves a proof that would fail. Whatever it overlooks is left for the proof to find.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from torch import Size

from .. import nested
from .obstacle import Obstacle
from .recording import Operator

Lengths = tuple[int, int]  # This is one axis's length at the first size and at the second.

# An operator with one of these words in its name mixes along whichever axis grows.
_MIXING = ("conv", "pool", "upsample", "group_norm", "instance_norm", "scaled_dot_product", "fft")
# These mix along the axes that an argument names.
_MIXING_ALONG = {"softmax", "log_softmax", "cumsum", "cumprod", "roll", "flip", "sort"}
# These number the tokens, if their result has an axis that grows and their inputs have none.
_NUMBERING = {"arange", "linspace", "slice", "narrow"}


def growing_axes(first: Size, second: Size) -> list[int]:
    return [axis for axis, (a, b) in enumerate(zip(first, second, strict=False)) if a != b]


def check_no_mixing(first: Sequence[Operator], second: Sequence[Operator], token_axes: int) -> None:
    """Raise an `Obstacle` if the block whose operators these are mixes tokens outside attention."""
    if [operator.name for operator in first] != [operator.name for operator in second]:
        raise Obstacle("run other operators on a latent of another size")
    for one, other in zip(first, second, strict=True):
        given = [growing_axes(*pair) for pair in zip(one.given, other.given, strict=False)]
        made = [growing_axes(*pair) for pair in zip(one.made, other.made, strict=False)]
        before, after = (max(map(len, axes), default=0) for axes in (given, made))
        where = f"by {one.name} in {one.layer or 'their forward'}"
        if after > token_axes:
            raise Obstacle(f"regroup their tokens or pair them up, {where}")
        if after and not before and one.name in _NUMBERING:
            raise Obstacle(f"number their tokens, {where}")
        if not before or one.is_view or one.name.startswith("new_"):
            continue
        if (made and after < before) or any(word in one.name for word in _MIXING):
            raise Obstacle(f"mix their tokens outside attention, {where}")
        if one.name in _MIXING_ALONG:
            numbers = [value for value in one.arguments if isinstance(value, int | list)]
            axes = nested.leaves(numbers[-1:] if one.name == "roll" else numbers[:1])
            if {axis % len(one.given[0]) for axis in axes} & set(given[0]):
                raise Obstacle(f"mix their tokens outside attention, {where}")


def positions_read(
    first: Sequence[Operator], second: Sequence[Operator], lengths: Mapping[str, Lengths]
) -> dict[int, str]:
    """Return the positions at which a block divides a stream, each with that stream's kind.

    The positions that follow from the streams' own lengths are left out: they are right on a rank.
    """
    kinds = {own: kind for kind, own in lengths.items() if own[0] != own[1]}
    found = {}
    for one, other in zip(first, second, strict=True):
        if not (one.given and one.name.startswith(("slice", "narrow", "split", "tensor_split"))):
            continue
        for axis in growing_axes(one.given[0], other.given[0]):
            whole = (one.given[0][axis], other.given[0][axis])
            for edges in zip(_edges(one, axis), _edges(other, axis), strict=False):
                if whole in kinds and edges not in (whole, (0, 0), *lengths.values()):
                    found[edges[0]] = kinds[whole]
    return found


def _edges(operator: Operator, axis: int) -> Iterator[int]:
    """Yield the positions along `axis` at which the operator's results begin or end."""
    ndim, length = len(operator.given[0]), operator.given[0][axis]
    if operator.name in ("slice", "narrow"):
        _, dim, start, *_ = operator.arguments
        if dim % ndim == axis:
            start = slice(start, None).indices(length)[0]
            yield from (start, start + operator.made[0][axis])
    elif operator.made[0][axis] != length:
        yield from accumulate(shape[axis] for shape in operator.made)
