"""Self-attention of micro-batches: each sends its keys as soon as it has them, and then gives way.

So a micro-batch's keys travel while the later ones compute a whole block. In a `TokenLayout` here,
each micro-batch of each rank is an owner of tokens, rank by rank.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import torch
from torch import Size, Tensor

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
    """The micro-batches that own the tokens of one attention, and what joins their ranks."""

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

    def of(self, ranks: Sequence[int], index: int) -> list[int]:
        """Return one micro-batch of each of those ranks."""
        return [rank * self.count + index for rank in ranks]

    def tokens(self, ranks: Sequence[int], index: int) -> dict[int, int]:
        """Return the number of tokens in one micro-batch of each of those ranks."""
        return {rank: self.layout.counts[rank * self.count + index] for rank in ranks}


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


class _Ring:
    """Keys and values go to every rank, and the queries stay.

    Every micro-batch first attends to the early keys: all but those of the other ranks' last
    micro-batches, whose transfer that hides. Keys and values lie as `[tokens, 2, B, heads, size]`,
    so that a micro-batch's are packed once, both to be sent and to be attended to.
    """

    def __init__(self, owners: _Owners) -> None:
        self._owners, last = owners, owners.count - 1
        others = (owner for index in range(last) for owner in owners.of(owners.peers, index))
        self._early_owners = [*owners.own, *others]
        self._late_owners = owners.of(owners.peers, last)
        self._transfers: list[Incoming] = []
        self._filled = 0  # So many tokens of the early keys are in place.

    def send(self, index: int, attention: Attention) -> None:
        owners, (batch, tokens, heads, size) = self._owners, attention.key.shape
        if index == 0:
            early = sum(owners.layout.counts[owner] for owner in self._early_owners)
            self._pairs = attention.query.new_empty(early, 2, batch, heads, size)
        own = self._next_slot(tokens)
        for slot, tensor in zip(own.movedim(0, 2), (attention.key, attention.value), strict=True):
            slot.copy_(tensor)
        to, per_token = dict.fromkeys(owners.peers, own.numel()), own[0].numel()
        due = {peer: per_token * n for peer, n in owners.tokens(owners.peers, index).items()}
        self._transfers.append(owners.codec.all_to_all(owners.group, size, own.view(-1), to, due))

    def attend(self, index: int, attention: Attention) -> Tensor:
        while index == 0 and len(self._transfers) > 1:
            pairs = self._next_arrival()
            self._next_slot(len(pairs)).copy_(pairs)
            del pairs
        early = self._attend(index, attention, self._early_owners)
        coroutines.give_way()
        if index == 0:
            self._pairs = self._next_arrival()
        late = self._attend(index, attention, self._late_owners)
        return merge(early, late, attention.query.dtype).output

    def _next_slot(self, tokens: int) -> Tensor:
        self._filled += tokens
        return self._pairs[self._filled - tokens : self._filled]

    def _next_arrival(self) -> Tensor:
        return self._transfers.pop(0).wait().view(-1, *self._pairs.shape[1:])

    def _attend(self, index: int, attention: Attention, keys: Sequence[int]) -> Part:
        layout, queries = self._owners.layout, [self._owners.own[index]]
        kernel = partial(attend_to_part, scale=attention.scale)
        key, value = self._pairs.movedim(0, 2)
        attend = layout.with_range_masks(kernel, queries, keys)
        return attend(attention.query, key, value, layout.mask(queries, keys))


@dataclass(frozen=True)
class _Arrival:
    """Messages that are on their way from other ranks."""

    incoming: Incoming
    shapes: dict[int, Size]

    def wait(self) -> dict[int, Tensor]:
        """Wait, once, and return each rank's `[tensors, B, tokens, heads, size]`."""
        flats = self.incoming.wait().split([shape.numel() for shape in self.shapes.values()])
        return {
            rank: flat.view(shape)
            for (rank, shape), flat in zip(self.shapes.items(), flats, strict=True)
        }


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
        self._own_pairs: list[Sequence[Tensor]] = []
        self._pairs: list[_Arrival] = []
        self._queries: dict[int, _Arrival] = {}
        self._all_pairs: Sequence[Tensor] = ()

    def send(self, index: int, attention: Attention) -> None:
        pair = [tensor.to(attention.query.dtype) for tensor in (attention.key, attention.value)]
        self._own_pairs.append([_of_heads(tensor, self._own_heads) for tensor in pair])
        if self._row:
            # The keys go first, since no micro-batch can attend until all of those are in.
            self._pairs.append(self._scatter(pair, self._owners.peers, index))
            self._queries[index] = self._scatter([attention.query], self._row, index)

    def attend(self, index: int, attention: Attention) -> Tensor:
        query, own = attention.query, [self._owners.own[index]]
        if index == 0:
            self._join_pairs()
        if not self._row:
            return self._attend(attention, query, own)
        # The other ranks' queries come first, so that their output travels during our own.
        returning = self._attend_for_others(index, attention)
        result = query.new_empty(query.shape)
        output = self._attend(attention, _of_heads(query, self._own_heads), own)
        _of_heads(result, self._own_heads).copy_(output)
        del output
        if index == self._owners.count - 1:
            self._all_pairs = ()  # They would last until the first micro-batch has sent its next.
        coroutines.give_way()
        for peer, (output,) in returning.wait().items():
            _of_heads(result, self._heads[peer]).copy_(output)
        return result

    def _scatter(self, tensors: Sequence[Tensor], ranks: Sequence[int], index: int) -> _Arrival:
        """Send each of the `ranks` its heads of `tensors`, for our heads of its own."""
        batch, _, _, size = tensors[0].shape
        messages = {rank: [_of_heads(t, self._heads[rank]) for t in tensors] for rank in ranks}
        shapes = {
            rank: Size([len(tensors), batch, tokens, len(self._own_heads), size])
            for rank, tokens in self._owners.tokens(ranks, index).items()
        }
        return self._send(messages, shapes)

    def _send(self, messages: Mapping[int, Sequence[Tensor]], shapes: dict[int, Size]) -> _Arrival:
        tensors = [tensor for message in messages.values() for tensor in message]
        sizes = [tensor.numel() for tensor in tensors]
        sent = tensors[0].new_empty(sum(sizes))
        for flat, tensor in zip(sent.split(sizes), tensors, strict=True):
            flat.view(tensor.shape).copy_(tensor)
        to = {rank: sum(tensor.numel() for tensor in own) for rank, own in messages.items()}
        due = {rank: shape.numel() for rank, shape in shapes.items()}
        group, head_size = self._owners.group, tensors[0].shape[-1]
        return _Arrival(self._owners.codec.all_to_all(group, head_size, sent, to, due), shapes)

    def _join_pairs(self) -> None:
        """Join all keys, and all values, in the order of their owners."""
        group, received = self._owners.group, [arrival.wait() for arrival in self._pairs]
        pairs = [
            own if rank == group.rank else received[index][rank].unbind()
            for rank in range(group.size)
            for index, own in enumerate(self._own_pairs)
        ]
        self._all_pairs = [torch.cat(column, 1) for column in zip(*pairs, strict=True)]
        self._own_pairs, self._pairs = [], []

    def _attend_for_others(self, index: int, attention: Attention) -> _Arrival:
        """Return the transfer that brings this micro-batch's output for the other ranks' heads."""
        theirs = [query for (query,) in self._queries.pop(index).wait().values()]
        query = theirs[0] if len(theirs) == 1 else torch.cat(theirs, 1)
        output = self._attend(attention, query, self._owners.of(self._row, index))
        outputs = output.split([each.shape[1] for each in theirs], 1)
        own = attention.query[None]
        shapes = {peer: _of_heads(own, self._heads[peer]).shape for peer in self._row}
        return self._send({p: [each] for p, each in zip(self._row, outputs, strict=True)}, shapes)

    def _attend(self, attention: Attention, query: Tensor, queries: Sequence[int]) -> Tensor:
        (key, value), layout = self._all_pairs, self._owners.layout
        output = attend_to_all_keys(attention, layout, query, key, value, self._own_heads, queries)
        return output.to(query.dtype)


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
