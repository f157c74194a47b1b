"""Sequence parallel attention. Exact.

Ulysses is from DeepSpeed-Ulysses (Jacobs et al., 2023), ring from Ring Attention (Liu et al.,
2023), and their hybrid from USP (Fang and Zhao, 2024). Ranks form rows. Within a row an all-to-all
exchanges tokens for heads (Ulysses), and keys and values circle between the rows (ring). All sizes
follow from the split rule, so none is sent, and the CPU never waits for the GPU.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from ...comm.codecs import IDENTITY, Codec, Incoming
from ...comm.group import Group
from ...lasting_warnings import warn_while
from ...plan import split
from ..attention import Attention
from .partial_attention import attend_to_part, merge
from .tokens import TokenLayout

# Heads go in stages, so that one travels while another computes, and buffers stay small. More
# stages expose less of the traffic, but each leaves part of a GPU idle as its kernel ends. So the
# best number grows as the root of the work. This unit, in queries over all heads, is an estimate.
QUERIES_OF_ONE_STAGE = 12 * 1024
_CPU_FACTOR = 16  # It takes this many times fewer queries to keep a CPU busy.

# `AttendHeads` takes the query, key and value of some heads, and the range of those heads.
AttendHeads = Callable[[Tensor, Tensor, Tensor, range], Tensor]
# A `Ring` takes the same. It yields None once its last transfer is under way, and then its output.
Ring = Callable[[Tensor, Tensor, Tensor, range], Iterator[Tensor | None]]
# `AllToAll` is `Group.all_to_all`, with the values encoded by a codec.
AllToAll = Callable[..., Incoming]


def split_heads(heads: int, ulysses: int, ratios: Sequence[float]) -> list[range]:
    """Return the heads of each rank in a row. All rows have the same, as keys circle."""
    width = max(n for n in range(1, min(ulysses, heads) + 1) if ulysses % n == 0)
    return split(heads, [sum(ratios[column::width]) for column in range(width)])


def count_stages(queries: int, heads: int, on_cpu: bool) -> int:
    """Return the stages in which so many heads go, each with so many queries in all its batch."""
    work = queries * heads * (_CPU_FACTOR if on_cpu else 1)
    return max(min(math.isqrt(work // QUERIES_OF_ONE_STAGE), heads), 1)


class SequenceAttention:
    """Computes the attention of this rank's queries to all ranks' keys, by Ulysses, ring or both.

    Each rank's split model has one. It keeps nothing between calls.
    """

    def __init__(
        self, group: Group, ulysses: int, ratios: Sequence[float] = (), codec: Codec = IDENTITY
    ) -> None:
        self.codec = codec
        self.group, self._ulysses, self._ratios = group, ulysses, ratios or [1] * group.size

    def __call__(self, attention: Attention, layout: TokenLayout) -> Tensor:
        group, (batch, _, heads, size) = self.group, attention.query.shape
        if group.size == 1:
            kernel = layout.with_range_masks(attention.kernel, range(1), range(1))
            return kernel(attention.query, attention.key, attention.value, attention.mask)
        heads_by_column = self.heads_by_column(attention)
        width, fewest = len(heads_by_column), min(map(len, heads_by_column))
        rows = split(group.size, group.size // width)
        all_to_all = partial(self.codec.all_to_all, group, size)
        if len(rows) == 1:
            attend: AttendHeads = partial(attend_to_all_keys, attention, layout)
        else:
            self.check_ring(attention, width)
            ring = partial(_ring, group.rank, all_to_all, rows, attention.scale, layout)
            attend = partial(_ring_to_the_end, ring)
        # All ranks count the first row's queries, since all must make equally many transfers.
        stages = count_stages(batch * layout.count(rows[0]), fewest, attention.query.is_cpu)
        if attention.overridden:
            stages = 1  # Another pack's kernel may count its calls to know the layer.
        if width > 1:
            row = dict(zip(rows[group.rank // width], heads_by_column, strict=True))
            return _Ulysses(group.rank, all_to_all, row, layout, attention, stages).run(attend)
        return _ring_in_stages(ring, attention, split(heads, stages))

    def heads_by_column(self, attention: Attention) -> list[range]:
        return split_heads(attention.query.shape[2], self._ulysses, self._ratios)

    def check_ring(self, attention: Attention, width: int) -> None:
        """Refuse or warn of what a ring between rows of `width` ranks cannot serve."""
        heads, ring = attention.query.shape[2], self.group.size // width
        if attention.overridden:
            raise ValueError(
                "Ring attention cannot use another pack's attention override, which returns no "
                f"softmax sums. Use Ulysses alone, on at most {heads} ranks, or bypass that node."
            )
        if width < self._ulysses:
            self._warn_once(
                f"Ulysses {self._ulysses} needs an attention head for each card and there are "
                f"{heads}, so this runs as Ulysses {width} with ring {ring}"
            )
        if any(name in attention.backend for name in ("sage", "flash", "xformers", "kitchen")):
            self._warn_once(
                f"A ring cannot use the attention that you chose ({attention.backend}), so it uses "
                "torch's own. To keep yours, use ulysses_degree in place of ring_degree"
            )

    def _warn_once(self, text: str) -> None:
        if self.group.rank == 0:
            warn_while(self, text)


def attend_to_all_keys(
    attention: Attention,
    layout: TokenLayout,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: range,
    queries: Sequence[int] = (),
) -> Tensor:
    """Attend where this rank has every key of its heads. `queries` are their owners, if not all."""
    ranks = range(len(layout.counts))
    mask = layout.mask(queries or ranks, ranks, heads)
    kernel = layout.with_range_masks(attention.kernel, queries or ranks, ranks)
    ordered = layout.with_keys_in_order(kernel)
    if not attention.overridden:
        return (ordered if attention.prefix_mask else kernel)(query, key, value, mask)
    if mask is not None and mask.shape[2] > 1:
        mask = layout.in_order(mask, 2)
    return layout.by_rank(ordered(layout.in_order(query, 1), key, value, mask), 1, ranks)


def _ring(
    rank: int,
    all_to_all: AllToAll,
    rows: list[range],
    scale: float | None,
    layout: TokenLayout,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: range,
) -> Iterator[Tensor | None]:
    """Pass the keys and values round the ring, sending each chunk on while attending to it.

    The queries stay. This generator pauses once its last transfer is under way, so that another
    ring can start, and then yields the output.
    """
    row, column = divmod(rank, len(rows[0]))
    after, before = (rows[(row + offset) % len(rows)][column] for offset in (1, -1))
    chunk = torch.stack([key, value]).to(query.dtype)
    per_token, total = chunk.numel() // key.shape[1], None
    handle: Incoming | None = None
    for hop in range(len(rows)):
        arrived, handle = handle, None
        if hop < len(rows) - 1:
            due = per_token * layout.count(rows[row - hop - 1])
            handle = all_to_all(
                chunk.view(-1), {after: chunk.numel()}, {before: due}, relayed=arrived
            )
        if hop == len(rows) - 2:
            yield None
        mask = layout.mask(rows[row], rows[row - hop], heads)
        attend = layout.with_range_masks(
            partial(attend_to_part, scale=scale), rows[row], rows[row - hop]
        )
        total = merge(
            total, attend(query, chunk[0], chunk[1], mask), None if handle else query.dtype
        )
        if handle:
            chunk = handle.wait().view(2, len(key), -1, *key.shape[2:])
    assert total
    yield total.output


def _ring_to_the_end(ring: Ring, query: Tensor, key: Tensor, value: Tensor, heads: range) -> Tensor:
    _, output = ring(query, key, value, heads)
    assert output is not None
    return output


def _ring_in_stages(ring: Ring, attention: Attention, stages: list[range]) -> Tensor:
    """Run a ring for each range of heads. Each starts before the last ends, so no link idles."""
    qkv = (attention.query, attention.key, attention.value)
    result = attention.query.new_empty(attention.query.shape)

    def start(heads: range) -> Iterator[Tensor | None]:
        query, key, value = (tensor[:, :, heads.start : heads.stop] for tensor in qkv)
        next(paused := ring(query, key, value, heads))
        return paused

    rings = map(start, stages)  # This is lazy, so that at most two rings are under way.
    following = next(rings, None)
    for heads in stages:
        assert following
        current, following = following, next(rings, None)
        (output,) = current
        assert output is not None
        result[:, :, heads.start : heads.stop] = output
        del output  # It would otherwise stay allocated while the next ring starts.
    return result


class _Ulysses:
    """Turns this rank's tokens of all heads into the row's tokens of some heads, and back.

    One is made for each attention. Tokens are the outermost axis in transit, so what arrives needs
    no unpacking.
    """

    def __init__(
        self,
        rank: int,
        all_to_all: AllToAll,
        row: dict[int, range],
        layout: TokenLayout,
        attention: Attention,
        stages: int,
    ) -> None:
        """`row` has the heads of each rank in this one's row."""
        self._rank, self._all_to_all = rank, all_to_all
        self._attention, self._stages = attention, stages
        self._batch, self._own_tokens, _, self._head_size = attention.query.shape
        self._tokens = {peer: layout.counts[peer] for peer in row}
        self._heads_by_peer = row

    def run(self, attend: AttendHeads) -> Tensor:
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
        by_heads, by_tokens = self._counts(stage, 3)
        sent = qkv[0].new_empty(sum(by_heads.values()))
        for slots, parts in self._pairs(sent, qkv, stage):
            for index, part in enumerate(parts):
                slots[:, :, index].copy_(part)
        return self._all_to_all(sent, by_heads, by_tokens)

    def _attend(self, attend: AttendHeads, received: Tensor, stage: int) -> Incoming:
        heads = self._heads(self._rank, stage)
        by_token = received.view(-1, 3, self._batch, len(heads), self._head_size)
        query, key, value = by_token.movedim(0, 2)
        output = attend(query, key, value, heads).to(received.dtype).transpose(0, 1).contiguous()
        by_heads, by_tokens = self._counts(stage, 1)
        return self._all_to_all(output.view(-1), by_tokens, by_heads)

    def _heads(self, peer: int, stage: int) -> range:
        heads = self._heads_by_peer[peer]
        part = split(len(heads), self._stages)[stage]
        return heads[part.start : part.stop]

    def _counts(self, stage: int, tensors: int) -> tuple[dict[int, int], dict[int, int]]:
        """Count, by peer, the values in our tokens of its heads, and in its tokens of our heads."""
        unit = tensors * self._batch * self._head_size
        heads = {peer: len(self._heads(peer, stage)) for peer in self._heads_by_peer}
        return (
            {peer: unit * self._own_tokens * count for peer, count in heads.items()},
            {peer: unit * count * heads[self._rank] for peer, count in self._tokens.items()},
        )

    def _pairs(
        self, flat: Tensor, tensors: list[Tensor], stage: int
    ) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Pair views of a message, `[peers, tokens, tensors, B, heads, size]`, and of `tensors`.

        Peers that have equally many heads share a view, so that more peers take no more copies.
        """
        for head_count, alike in groupby(self._heads_by_peer.values(), len):
            peers, part = list(alike), split(head_count, self._stages)[stage]
            views = [
                tensor[:, :, peers[0].start : peers[-1].stop]
                .unflatten(2, (len(peers), head_count))[:, :, :, part.start : part.stop]
                .permute(2, 1, 0, 3, 4)
                for tensor in tensors
            ]
            size = len(tensors) * views[0].numel()
            yield (
                flat[:size].view(len(peers), self._own_tokens, len(tensors), *views[0].shape[2:]),
                views,
            )
            flat = flat[size:]
