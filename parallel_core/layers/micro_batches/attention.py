"""Self-attention of micro-batches: each sends its keys as soon as it has them, and then gives way.

So a micro-batch's keys travel while the later ones compute a whole block. In a `TokenLayout` here,
each micro-batch of each rank is an owner of tokens, rank by rank.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from ... import coroutines
from ...comm.codecs import Codec, Incoming
from ...comm.group import Group
from ..attention import Attention
from ..sequence.partial_attention import Part, attend_to_part, merge
from ..sequence.side_attention import attend_from_side
from ..sequence.tokens import TokenLayout
from ..sequence.ulysses_ring import SequenceAttention, attend_to_all_keys


class _Exchange(Protocol):
    """One layer's attention. The micro-batches call each of the two methods in their order."""

    def send(self, index: int, attention: Attention) -> None: ...

    def attend(self, index: int, attention: Attention) -> Tensor:
        """This is first called when all micro-batches have called `send`."""


@dataclass
class _Layer:
    """An exchange, with the number of micro-batches that have sent."""

    exchange: _Exchange
    sent: int = 0


@dataclass(frozen=True)
class _Owners:
    """Who owns the tokens of one attention, and how messages reach them."""

    group: Group
    codec: Codec
    count: int  # Each rank has so many micro-batches.
    layout: TokenLayout

    @property
    def peers(self) -> list[int]:
        return [rank for rank in range(self.group.size) if rank != self.group.rank]

    @property
    def own(self) -> range:
        return range(self.group.rank * self.count, (self.group.rank + 1) * self.count)

    def tokens(self, rank: int, index: int) -> int:
        return self.layout.counts[rank * self.count + index]

    def send(self, messages: dict[int, Tensor], shapes: Mapping[int, Sequence[int]]) -> "_Arrival":
        """Send each rank its `[tokens, ..., size]`, and expect tensors of those `shapes`."""
        first = next(iter(messages.values()))
        sent = first.new_empty(sum(message.numel() for message in messages.values()))
        to = {rank: message.numel() for rank, message in messages.items()}
        for slot, message in zip(sent.split([*to.values()]), messages.values(), strict=True):
            slot.view(message.shape).copy_(message)
        due = {rank: torch.Size(shape).numel() for rank, shape in shapes.items()}
        return _Arrival(self.codec.all_to_all(self.group, first.shape[-1], sent, to, due), shapes)


@dataclass
class _Arrival:
    """Tensors that are on their way from other ranks."""

    incoming: Incoming
    shapes: Mapping[int, Sequence[int]]
    tensors: dict[int, Tensor] = field(default_factory=dict)

    def wait(self) -> dict[int, Tensor]:
        """Return the tensors by rank. This may be called again."""
        if not self.tensors:
            sizes = [torch.Size(shape).numel() for shape in self.shapes.values()]
            flats = zip(self.shapes.items(), self.incoming.wait().split(sizes), strict=True)
            self.tensors = {rank: flat.view(shape) for (rank, shape), flat in flats}
        return self.tensors


class MicroBatchAttention:
    """Brings a rank's micro-batches together at each attention. One is made for each pass."""

    def __init__(self, of_rank: SequenceAttention, count: int) -> None:
        """`of_rank` is what attends for all of the rank's tokens when there is no micro-batch."""
        self._of_rank, self._count = of_rank, count
        self._layers: dict[int, _Layer] = {}
        self._reached = [0] * count  # Each micro-batch has begun so many attentions.

    def attend(self, attention: Attention, layout: TokenLayout) -> Tensor:
        owners = _Owners(self._of_rank.group, self._of_rank.codec, self._count, layout)
        if attention.overridden:
            return self._take_turns(attention, _Joined(owners, self._of_rank))
        heads_by_column = self._of_rank.heads_by_column(attention)
        if len(heads_by_column) == 1 and owners.peers:
            self._of_rank.check_ring(attention, 1)
            return self._take_turns(attention, _Ring(owners))
        return self._take_turns(attention, _Ulysses(owners, heads_by_column))

    def attend_from_side(self, attention: Attention, counts: Sequence[int]) -> Tensor:
        starts = range(0, len(counts), self._count)
        by_rank = [sum(counts[start : start + self._count]) for start in starts]
        return self._take_turns(attention, _Side(self._of_rank.group, by_rank))

    def _take_turns(self, attention: Attention, exchange: _Exchange) -> Tensor:
        """All micro-batches use the `exchange` of the first that reaches this layer."""
        coroutine = coroutines.current()
        assert coroutine
        index = coroutine.index
        number, self._reached[index] = self._reached[index], self._reached[index] + 1
        layer = self._layers.setdefault(number, _Layer(exchange))
        # All ranks must send in one order, even if a micro-batch has got ahead on one of them.
        while layer.sent < index:
            coroutines.give_way()
        layer.exchange.send(index, attention)
        layer.sent += 1
        coroutines.give_way()
        while layer.sent < self._count:
            coroutines.give_way()
        if coroutine.is_last:
            del self._layers[number]
        return layer.exchange.attend(index, attention)


def _by_token(*tensors: Tensor) -> Tensor:
    """Turn `[B, tokens, heads, size]` each into one `[tokens, tensors, B, heads, size]`."""
    return torch.stack([tensor.transpose(0, 1) for tensor in tensors], 1)


class _Ring:
    """Keys and values go to every rank, and the queries stay.

    All of the rank's queries first attend to the keys that are in, which hides the last transfer.
    """

    def __init__(self, owners: _Owners) -> None:
        self._owners = owners
        self._attentions: list[Attention] = []
        self._arrivals: list[_Arrival] = []
        self._totals: list[Part] = []

    def send(self, index: int, attention: Attention) -> None:
        owners = self._owners
        pair = _by_token(attention.key, attention.value).to(attention.query.dtype)
        shapes = {peer: (owners.tokens(peer, index), *pair.shape[1:]) for peer in owners.peers}
        self._arrivals.append(owners.send(dict.fromkeys(owners.peers, pair), shapes))
        self._attentions.append(attention)

    def attend(self, index: int, attention: Attention) -> Tensor:
        owners = self._owners
        if index == 0:
            self._attend_to_early_keys()
        queries, last = owners.own[index : index + 1], owners.count - 1
        total = self._with_arrival(self._totals[index], attention, queries, last)
        return total.output.to(attention.query.dtype)

    def _attend_to_early_keys(self) -> None:
        owners, joined = self._owners, _joined(self._attentions)
        self._attentions.clear()
        key, value = (tensor.to(joined.query.dtype) for tensor in (joined.key, joined.value))
        total = merge(None, self._part(joined, owners.own, owners.own, key, value))
        for index in range(owners.count - 1):
            total = self._with_arrival(total, joined, owners.own, index)
            self._arrivals[index].tensors.clear()
        counts = [owners.layout.counts[owner] for owner in owners.own]
        self._totals = list(map(Part, *(tensor.split(counts, 1) for tensor in total)))

    def _with_arrival(self, total: Part, attention: Attention, queries: range, index: int) -> Part:
        for peer, pair in self._arrivals[index].wait().items():
            owner = peer * self._owners.count + index
            key, value = pair.movedim(0, 2)
            keys = range(owner, owner + 1)
            total = merge(total, self._part(attention, queries, keys, key, value))
        return total

    def _part(
        self, attention: Attention, queries: range, keys: range, key: Tensor, value: Tensor
    ) -> Part:
        layout, kernel = self._owners.layout, partial(attend_to_part, scale=attention.scale)
        attend = layout.with_range_masks(kernel, queries, keys)
        return attend(attention.query, key, value, layout.mask(queries, keys))


class _Ulysses:
    """Each rank attends with some heads, by the user's kernel, to all keys and values of those.

    Queries and outputs travel within a row of ranks. On one rank, as under tensor parallel alone,
    nothing travels.
    """

    def __init__(self, owners: _Owners, heads_by_column: list[range]) -> None:
        self._owners, rank, width = owners, owners.group.rank, len(heads_by_column)
        self._heads = [heads_by_column[peer % width] for peer in range(owners.group.size)]
        self._own_heads = self._heads[rank]
        self._row = [peer for peer in owners.peers if peer // width == rank // width]
        self._own_pairs: list[Tensor] = []
        self._pairs: list[_Arrival] = []
        self._queries: list[_Arrival] = []
        self._keys_and_values: Sequence[Tensor] = ()

    def send(self, index: int, attention: Attention) -> None:
        pair = _by_token(attention.key, attention.value).to(attention.query.dtype)
        self._own_pairs.append(_of_heads(pair, self._own_heads))
        if self._row:
            # The keys go first, since no micro-batch can attend until all of those are in.
            self._pairs.append(self._scatter(pair, self._owners.peers, index))
            self._queries.append(self._scatter(attention.query.transpose(0, 1), self._row, index))

    def attend(self, index: int, attention: Attention) -> Tensor:
        owners, query = self._owners, attention.query
        if index == 0:
            self._keys_and_values = self._all_pairs().movedim(0, 2).unbind()
        if not self._row:
            return self._attend(attention, query, [owners.own[index]])
        # The other ranks' queries come first, so that their output travels during our own.
        theirs = self._queries[index].wait()
        joined = torch.cat(list(theirs.values())).transpose(0, 1)
        output = self._attend(attention, joined, [peer * owners.count + index for peer in theirs])
        outputs = output.transpose(0, 1).split([len(tensor) for tensor in theirs.values()])
        shapes = {
            peer: _of_heads(query.transpose(0, 1), self._heads[peer]).shape for peer in theirs
        }
        returning = owners.send(dict(zip(theirs, outputs, strict=True)), shapes)
        theirs.clear()
        del joined, output, outputs

        result = query.new_empty(query.shape)
        own = self._attend(attention, _of_heads(query, self._own_heads), [owners.own[index]])
        _of_heads(result, self._own_heads).copy_(own)
        coroutines.give_way()
        for peer, tensor in returning.wait().items():
            _of_heads(result, self._heads[peer]).copy_(tensor.transpose(0, 1))
        return result

    def _scatter(self, by_token: Tensor, ranks: Sequence[int], index: int) -> _Arrival:
        rest = _of_heads(by_token, self._own_heads).shape[1:]
        messages = {rank: _of_heads(by_token, self._heads[rank]) for rank in ranks}
        shapes = {rank: (self._owners.tokens(rank, index), *rest) for rank in ranks}
        return self._owners.send(messages, shapes)

    def _all_pairs(self) -> Tensor:
        """Return `[tokens, 2, B, heads, size]`, with the tokens in the order of their owners."""
        group, received = self._owners.group, [arrival.wait() for arrival in self._pairs]
        pairs = [
            own if rank == group.rank else received[index][rank]
            for rank in range(group.size)
            for index, own in enumerate(self._own_pairs)
        ]
        self._own_pairs, self._pairs = [], []
        return torch.cat(pairs)

    def _attend(self, attention: Attention, query: Tensor, queries: Sequence[int]) -> Tensor:
        key, value = self._keys_and_values
        layout, heads = self._owners.layout, self._own_heads
        return attend_to_all_keys(attention, layout, query, key, value, heads, queries).to(
            query.dtype
        )


def _of_heads(tensor: Tensor, heads: range) -> Tensor:
    return tensor[..., heads.start : heads.stop, :]


def _joined(attentions: Sequence[Attention]) -> Attention:
    columns = zip(*((own.query, own.key, own.value) for own in attentions), strict=True)
    query, key, value = (torch.cat(column, 1) for column in columns)
    return replace(attentions[0], query=query, key=key, value=value)


class _Joined:
    """Attends as the rank would without micro-batches, and so hides none of attention's traffic.

    Another pack's kernel may count on the order of the tokens, and on one call for each layer.
    """

    def __init__(self, owners: _Owners, of_rank: SequenceAttention) -> None:
        self._of_rank, self._attentions = of_rank, list[Attention]()
        self._by_rank = owners.layout.merged(owners.count)
        self._within_rank = owners.layout.within(owners.own)

    def send(self, index: int, attention: Attention) -> None:
        self._attentions.append(attention)

    def attend(self, index: int, attention: Attention) -> Tensor:
        if index == 0:
            joined = _joined(self._attentions)
            qkv = (joined.query, joined.key, joined.value)
            query, key, value = (self._within_rank.in_order(tensor, 1) for tensor in qkv)
            whole = replace(joined, query=query, key=key, value=value)
            self._output = self._of_rank(whole, self._by_rank)
        return self._within_rank.by_rank(self._output, 1, [index])


class _Side:
    """Every micro-batch has the same side stream, so that attends once, to all the rank's keys."""

    def __init__(self, group: Group, counts: Sequence[int]) -> None:
        self._group, self._counts, self._attentions = group, counts, list[Attention]()

    def send(self, index: int, attention: Attention) -> None:
        self._attentions.append(attention)

    def attend(self, index: int, attention: Attention) -> Tensor:
        if index == 0:
            joined = replace(_joined(self._attentions), query=attention.query)
            self._output = attend_from_side(self._group, joined, self._counts)
        return self._output.clone()
