"""Sequence parallel attention. Exact.

Ulysses is from DeepSpeed-Ulysses (Jacobs et al., 2023), ring from Ring Attention (Liu et al.,
2023), and their hybrid from USP (Fang and Zhao, 2024). Ranks form rows: within a row they trade
tokens for heads, and keys and values circle between the rows. All sizes follow from the split
rule, so none is sent, and the CPU never waits for the GPU.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ...comm.codecs import IDENTITY, Codec, Incoming
from ...comm.group import Group
from ...plan import split
from ..attention import Attention
from .partial_attention import attend_to_part, merge
from .tokens import TokenLayout

# Heads go in stages, so that one travels while another computes, and buffers stay small. More
# stages expose less of the traffic, but each leaves part of a card idle as its kernel ends. So the
# best number grows as the root of the work. This unit, in queries over all heads, is an estimate.
QUERIES_OF_ONE_STAGE = 12 * 1024
_CPU_FACTOR = 16  # far less keeps a CPU busy

Heads = Callable[[Tensor, Tensor, Tensor, range], Tensor]  # query, key, value, which heads
Trade = Callable[[Tensor, Mapping[int, int], Mapping[int, int]], Incoming]

log = logging.getLogger("distri")


def head_shares(heads: int, ulysses: int, weights: Sequence[float]) -> list[range]:
    """The heads of each rank in a row. They are the same in every row, as keys circle."""
    width = max(n for n in range(1, min(ulysses, heads) + 1) if ulysses % n == 0)
    return split(heads, [sum(weights[column::width]) for column in range(width)])


class SequenceAttention:
    def __init__(
        self, group: Group, ulysses: int, weights: Sequence[float] = (), codec: Codec = IDENTITY
    ) -> None:
        self._codec = codec
        self._group, self._ulysses, self._weights = group, ulysses, weights or [1] * group.size
        self._said: set[str] = set()

    def __call__(self, attention: Attention, layout: TokenLayout) -> Tensor:
        group, (batch, _, heads, size) = self._group, attention.query.shape
        if group.size == 1:
            return attention.kernel(attention.query, attention.key, attention.value, attention.mask)
        shares = head_shares(heads, self._ulysses, self._weights)
        width, fewest = len(shares), min(map(len, shares))
        rows = split(group.size, group.size // width)
        all_to_all = partial(self._codec.all_to_all, group, size)
        if len(rows) == 1:
            attend: Heads = partial(_all_at_once, attention, layout)
        else:
            self._check_ring(attention, width)
            ring = partial(_ring, group.rank, all_to_all, rows, attention.scale, layout)
            attend = partial(_whole_way, ring)
        # From the first row's count, as every rank must take part in as many transfers.
        queries = batch * fewest * layout.count(rows[0])
        queries *= _CPU_FACTOR if attention.query.is_cpu else 1
        stages = max(min(math.isqrt(queries // QUERIES_OF_ONE_STAGE), fewest), 1)
        if attention.overridden:
            stages = 1  # it may count its calls to know the layer
        if width > 1:
            row = dict(zip(rows[group.rank // width], shares, strict=True))
            return _Ulysses(group.rank, all_to_all, row, layout, attention, stages).run(attend)
        return _in_stages(ring, attention, split(heads, stages))

    def _check_ring(self, attention: Attention, width: int) -> None:
        heads, ring = attention.query.shape[2], self._group.size // width
        if attention.overridden:
            raise ValueError(
                "Ring attention cannot use another pack's attention override, which returns no "
                f"softmax sums. Use Ulysses alone, on at most {heads} ranks, or bypass that node."
            )
        if width < self._ulysses:
            self._say(
                f"Ulysses {self._ulysses} needs a head for each rank and there are {heads}, "
                f"so this runs as Ulysses {width} with ring {ring}"
            )
        if any(name in attention.backend for name in ("sage", "flash", "xformers", "kitchen")):
            self._say(
                f"ring attention needs softmax sums, so it uses torch's kernels and not "
                f"{attention.backend}. Ulysses would use that"
            )

    def _say(self, text: str) -> None:
        if self._group.rank == 0 and text not in self._said:
            self._said.add(text)
            log.warning(text)


def _all_at_once(
    attention: Attention,
    layout: TokenLayout,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: range,
) -> Tensor:
    ranks = range(len(layout.counts))
    mask = layout.mask(ranks, ranks, heads)
    ordered = layout.with_keys_in_order(attention.kernel)
    if not attention.overridden:
        return (ordered if attention.prefix_mask else attention.kernel)(query, key, value, mask)
    if mask is not None and mask.shape[2] > 1:
        mask = layout.in_order(mask, 2)
    return layout.by_rank(ordered(layout.in_order(query, 1), key, value, mask), 1, ranks)


def _ring(
    rank: int,
    all_to_all: Trade,
    rows: list[range],
    scale: float | None,
    layout: TokenLayout,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: range,
) -> Iterator[Any]:
    """Queries stay. Each chunk of keys and values is sent on while it is attended to.

    It pauses once its last transfer is under way, and then gives its result.
    """
    row, column = divmod(rank, len(rows[0]))
    after, before = (rows[(row + way) % len(rows)][column] for way in (1, -1))
    chunk = torch.stack([key, value]).to(query.dtype)
    per_token, total = chunk.numel() // key.shape[1], None
    for step in range(len(rows)):
        handle = None
        if step < len(rows) - 1:
            coming = per_token * layout.count(rows[row - step - 1])
            handle = all_to_all(chunk.view(-1), {after: chunk.numel()}, {before: coming})
        if step == len(rows) - 2:
            yield None
        mask = layout.mask(rows[row], rows[row - step], heads)
        total = merge(total, attend_to_part(query, chunk[0], chunk[1], mask, scale))
        if handle:
            chunk = handle.wait().view(2, len(key), -1, *key.shape[2:])
    assert total
    yield total.output


def _whole_way(ring: Callable[..., Iterator[Any]], *heads: Any) -> Tensor:
    _, output = ring(*heads)
    return output


def _in_stages(
    ring: Callable[..., Iterator[Any]], attention: Attention, parts: list[range]
) -> Tensor:
    """Each stage's keys set out before the stage ahead of it ends, so the link never idles."""
    qkv = (attention.query, attention.key, attention.value)
    result = attention.query.new_empty(attention.query.shape)

    def begun(part: range) -> Iterator[Any]:
        next(stage := ring(*(tensor[:, :, part.start : part.stop] for tensor in qkv), part))
        return stage

    stages = map(begun, parts)
    coming = next(stages, None)
    for part in parts:
        assert coming
        stage, coming = coming, next(stages, None)
        (result[:, :, part.start : part.stop],) = stage
    return result


class _Ulysses:
    """Turns this rank's tokens of all heads into the row's tokens of some heads, and back.

    Tokens are the outermost axis in transit, so what arrives needs no unpacking.
    """

    def __init__(
        self,
        rank: int,
        all_to_all: Trade,
        row: dict[int, range],
        layout: TokenLayout,
        attention: Attention,
        stages: int,
    ) -> None:
        """`row` has the heads of each rank in this one's row."""
        self._rank, self._trade, self._attention, self._stages = rank, all_to_all, attention, stages
        self._batch, self._own, _, self._size = attention.query.shape
        self._tokens = {peer: layout.counts[peer] for peer in row}
        self._shares = row

    def run(self, attend: Heads) -> Tensor:
        returning, coming = [], self._scatter(0)
        for stage in range(self._stages):
            handle = coming
            if stage + 1 < self._stages:
                coming = self._scatter(stage + 1)
            returning.append(self._attend(attend, handle.wait(), stage))

        result = self._attention.query.new_empty(self._attention.query.shape)
        for stage, handle in enumerate(returning):
            for slots, (part,) in self._pairs(handle.wait(), [result], stage):
                part.copy_(slots[:, :, 0])
        return result

    def _scatter(self, stage: int) -> Incoming:
        qkv = [self._attention.query, self._attention.key, self._attention.value]
        by_heads, by_tokens = self._sizes(stage, 3)
        sent = qkv[0].new_empty(sum(by_heads.values()))
        for slots, parts in self._pairs(sent, qkv, stage):
            for index, part in enumerate(parts):
                slots[:, :, index].copy_(part)
        return self._trade(sent, by_heads, by_tokens)

    def _attend(self, attend: Heads, received: Tensor, stage: int) -> Incoming:
        heads = self._heads(self._rank, stage)
        query, key, value = received.view(-1, 3, self._batch, len(heads), self._size).movedim(0, 2)
        output = attend(query, key, value, heads).to(received.dtype).transpose(0, 1).contiguous()
        by_heads, by_tokens = self._sizes(stage, 1)
        return self._trade(output.view(-1), by_tokens, by_heads)

    def _heads(self, peer: int, stage: int) -> range:
        share = self._shares[peer]
        part = split(len(share), self._stages)[stage]
        return share[part.start : part.stop]

    def _sizes(self, stage: int, tensors: int) -> tuple[dict[int, int], dict[int, int]]:
        """By peer: the values in our tokens of its heads, and in its tokens of our heads."""
        unit = tensors * self._batch * self._size
        heads = {peer: len(self._heads(peer, stage)) for peer in self._shares}
        return (
            {peer: unit * self._own * count for peer, count in heads.items()},
            {peer: unit * count * heads[self._rank] for peer, count in self._tokens.items()},
        )

    def _pairs(
        self, flat: Tensor, tensors: list[Tensor], stage: int
    ) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Views of a message, `[peers, tokens, tensors, B, heads, size]`, and of what fills it.

        Peers with equal shares go together, so that the number of copies does not grow with them.
        """
        for each, run in groupby(self._shares.values(), len):
            shares, part = list(run), split(each, self._stages)[stage]
            views = [
                tensor[:, :, shares[0].start : shares[-1].stop]
                .unflatten(2, (len(shares), each))[:, :, :, part.start : part.stop]
                .permute(2, 1, 0, 3, 4)
                for tensor in tensors
            ]
            size = len(tensors) * views[0].numel()
            yield flat[:size].view(len(shares), self._own, len(tensors), *views[0].shape[2:]), views
            flat = flat[size:]
