"""The vocabulary for a block's arguments that follow its tokens, such as RoPE's tables."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import nested
from .tokens import IMAGE, TEXT, Kind, Tokens

# A `Follow` turns a whole argument of a block into the part for this rank's tokens.
Follow = Callable[[Tokens, Any], object]
# `Boundaries` are one position, or a list of `(start, end, ...)` in which `end` may be None.
Boundaries = int | Sequence[Sequence[int | None]]


def along(kind: Kind, dim: int) -> Follow:
    """Cut tensors that have an entry for each token along `dim`, such as RoPE's tables."""
    return lambda tokens, value: nested.map_tensors(lambda t: tokens.cut(t, kind, dim), value)


def along_unless_shared(kind: Kind, dim: int) -> Follow:
    """As `along`, for a tensor that may instead have one entry along `dim`, for all tokens."""
    return lambda tokens, value: value if value.shape[dim] == 1 else tokens.cut(value, kind, dim)


def along_last(dim: int) -> Follow:
    """Cut a tensor that covers only the image's last tokens, and that a block pads in front."""

    def cut(tokens: Tokens, value: Tensor) -> Tensor:
        lacking = tokens.lengths[IMAGE] - value.shape[dim]
        start, stop = (max(edge - lacking, 0) for edge in (tokens.image.start, tokens.image.stop))
        return value.narrow(dim, start, stop - start)

    return cut


def boundaries(kind: Kind) -> Follow:
    """Move `Boundaries` in the whole stream to where they fall among this rank's tokens."""
    return lambda tokens, value: _moved(value, partial(tokens.position, kind))


def boundaries_past_text(tokens: Tokens, value: Boundaries) -> Boundaries:
    """Move positions in the image to which the model has added the length of this rank's text."""
    (text,) = map(len, tokens.held(TEXT))
    return _moved(value, lambda edge: text + tokens.position(IMAGE, edge - tokens.text_of_rank))


def _moved(value: Boundaries, position: Callable[[int], int]) -> Boundaries:
    if isinstance(value, int):
        return position(value)
    return [(*(edge and position(edge) for edge in span[:2]), *span[2:]) for span in value]


def per_frame(tokens: Tokens, value: Tensor) -> Tensor:
    """Cut `[B, frames, ...]`, which a block stretches evenly over however many tokens it has."""
    if value.ndim < 4 or value.shape[1] == 1:
        return value
    return frame_rows(tokens.image, value, math.ceil(sum(tokens.image_counts) / value.shape[1]))


def frame_rows(own: range, value: Tensor, frame_tokens: int) -> Tensor:
    """From a row for each frame, make rows for equal groups of the tokens in `own`."""
    # The block repeats each row of `value` over equally many tokens. Take the largest group size
    # that divides the frame length and both ends of this rank's range, so that no group spans two
    # frames. A row for each token would also be right, but takes six times the hidden state's
    # memory.
    group_size = math.gcd(frame_tokens, own.start, own.stop)
    return value[
        :, torch.arange(own.start, own.stop, group_size, device=value.device) // frame_tokens
    ]
