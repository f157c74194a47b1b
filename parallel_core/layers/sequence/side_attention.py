"""Attention from a side stream, which every rank holds whole, to the split tokens. Exact.

A side stream is short, so it is cheaper to move its results than the keys. Each rank attends to its
own keys, and the partial results `[B, queries, heads, size + 1]` are gathered and merged in the
order of the ranks. All ranks therefore keep the same side stream.
"""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from ...comm.group import Group
from ..attention import Attention
from .partial_attention import Part, attend_to_part, merge


def attend_from_side(group: Group, attention: Attention, counts: Sequence[int]) -> Tensor:
    """`counts` has the number of keys on each rank."""
    query, key, value = attention.query, attention.key, attention.value
    if group.size == 1:
        return attention.run()
    if attention.overridden or attention.mask is not None:
        # Another pack's kernel returns no softmax sums, and a mask covers the keys of all ranks.
        pair = group.gather(torch.stack([key, value]), 2, counts)
        return attention.kernel(query, pair[0], pair[1], attention.mask)
    own = torch.cat(attend_to_part(query, key, value, None, attention.scale), 3)
    parts = (Part(p[..., :-1], p[..., -1:]) for p in group.gather(own[None], 0, [1] * group.size))
    return reduce(merge, parts).output.to(query.dtype)
