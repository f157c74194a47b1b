"""Takes a ControlNet's residuals from the ranks that computed them to those that add them. Exact.

A ControlNet sees only the latent. If that is all of the denoiser's image too, both divide the same
tokens alike, and nothing travels. Reference images lengthen the denoiser's image at its end, so its
ranges are longer, and a residual's tokens move towards the first ranks.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any

from torch import Tensor

from ... import nested
from ...comm.group import Group
from ...nested import Residuals
from ...plan import Parts, split


def gathered(own: Residuals, group: Group, parts: Parts, tokens: int) -> Residuals:
    """Return the whole of each `[B, this rank's part of tokens, width]`."""
    counts = [len(span) for span in split(tokens, parts)]
    return nested.map_distinct(lambda part: group.gather(part, 1, counts), own)


def for_denoiser(
    own: Residuals, group: Group, parts: Parts, tokens: int, image_tokens: int, last_block: int
) -> Residuals:
    """Return each residual on this rank's part of the denoiser's `image_tokens`.

    `own` has this rank's part of the ControlNet's `tokens`. The residual of the `last_block` is
    added after the denoiser's gather, so that one is returned whole.
    """
    last = {name: row[last_block : last_block + 1] for name, row in own.items()}
    others = {
        name: [None if index == last_block else part for index, part in enumerate(row)]
        for name, row in own.items()
    }
    if image_tokens != tokens:
        others = _moved(others, group, split(tokens, parts), split(image_tokens, parts))
    for name, whole in gathered(last, group, parts, tokens).items():
        others[name][last_block : last_block + 1] = whole
    return others


def summed(earlier: Residuals, later: Residuals) -> Residuals:
    """Add up two ControlNets' residuals. Blocks that share both terms share the sum."""

    @cache  # A tensor's hash is its identity.
    def add(first: Tensor | None, second: Tensor | None) -> Tensor | None:
        if first is None or second is None:
            return second if first is None else first
        return first + second

    return {
        name: [add(*pair) for pair in zip_longest(earlier.get(name, ()), later.get(name, ()))]
        for name in earlier | later
    }


def map_inner(
    function: Callable[..., object], residuals: Residuals, last_block: int
) -> dict[str, list[Any]]:
    """Apply `function` to each residual that is added before the gather."""
    return {
        name: [
            residual if residual is None or index == last_block else function(residual)
            for index, residual in enumerate(row)
        ]
        for name, row in residuals.items()
    }


def _moved(
    own: Residuals, group: Group, held: Sequence[range], wanted: Sequence[range]
) -> Residuals:
    """Trade tokens, so that a rank which has `held[rank]` gets those within `wanted[rank]`."""
    to = [_overlap(held[group.rank], span) for span in wanted]
    due = [_overlap(span, wanted[group.rank]) for span in held]

    def move(part: Tensor) -> Tensor:
        batch, _, width = part.shape
        sizes = ({r: n * batch * width for r, n in enumerate(row)} for row in (to, due))
        # With the tokens first, each rank's values are one stretch, in the order of the ranks.
        received = group.all_to_all(part.transpose(0, 1).flatten(), *sizes).wait()
        return received.view(sum(due), batch, width).transpose(0, 1)

    return nested.map_distinct(move, own)


def _overlap(first: range, second: range) -> int:
    return max(min(first.stop, second.stop) - max(first.start, second.start), 0)
