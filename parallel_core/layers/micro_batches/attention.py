"""Self-attention of micro-batches: each sends its keys as soon as it has them, and then gives way.

So a micro-batch's keys travel while the later ones compute a whole block. In a `TokenLayout` here,
each micro-batch of each rank is an owner of tokens, rank by rank.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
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

    def send(
        self, messages: Sequence[Sequence[Tensor]], to: Sequence[int], due: Mapping[int, Size]
    ) -> "_Arrival":
        """Send each rank in `to` its message, or all the same one. All have equally many tensors.

        Each tensor is `[B, tokens, heads, size]`, and `due` has the shape of those from each rank.
        """
        like, tensors = messages[0][0], len(messages[0])
        sizes = [tensors * message[0].numel() for message in messages]
        sent = like.new_empty(sum(sizes))
        for flat, message in zip(sent.split(sizes), messages, strict=True):
            for slot, tensor in zip(flat.view(tensors, *message[0].shape), message, strict=True):
                slot.copy_(tensor)
        outgoing = dict(zip(to, cycle(sizes)))
        incoming = {rank: tensors * shape.numel() for rank, shape in due.items()}
        transfer = self.codec.all_to_all(self.group, like.shape[-1], sent, outgoing, incoming)
        return _Arrival(transfer, {rank: Size([tensors, *shape]) for rank, shape in due.items()})

    def shapes(self, like: Tensor, ranks: Sequence[int], index: int) -> dict[int, Size]:
        """Return the shape that `like` has in one micro-batch of each of those ranks."""
        counts = {rank: self.layout.counts[rank * self.count + index] for rank in ranks}
        return {rank: Size([len(like), count, *like.shape[2:]]) for rank, count in counts.items()}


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

    All of the rank's queries first attend to the keys that are in, which hides the last transfer.
    """

    def __init__(self, owners: _Owners) -> None:
        self._owners = owners
        self._attentions: list[Attention] = []
        self._arrivals: list[_Arrival] = []
        self._last_pairs: dict[int, Tensor] = {}
        self._totals: list[Part] = []  # Each micro-batch has attended to all but the last keys.

    def send(self, index: int, attention: Attention) -> None:
        owners = self._owners
        due = owners.shapes(attention.key, owners.peers, index)
        self._arrivals.append(owners.send([_keys_and_values(attention)], owners.peers, due))
        self._attentions.append(attention)

    def attend(self, index: int, attention: Attention) -> Tensor:
        owners = self._owners
        if index == 0:
            self._attend_to_early_keys()
            self._last_pairs = self._arrivals.pop().wait()
        total, queries = self._totals[index], owners.own[index : index + 1]
        for peer, pair in self._last_pairs.items():
            part = self._part(attention, queries, self._owner(peer, owners.count - 1), *pair)
            total = merge(total, part, attention.query.dtype if peer == owners.peers[-1] else None)
        return total.output

    def _attend_to_early_keys(self) -> None:
        own, joined = self._owners.own, _joined(self._attentions)
        self._attentions.clear()
        total = self._part(joined, own, own, *_keys_and_values(joined))
        for index in range(len(own) - 1):
            for peer, pair in self._arrivals.pop(0).wait().items():
                total = merge(total, self._part(joined, own, self._owner(peer, index), *pair))
        counts = [self._owners.layout.counts[owner] for owner in own]
        self._totals = list(map(Part, *(tensor.split(counts, 1) for tensor in total)))

    def _owner(self, rank: int, index: int) -> range:
        owner = rank * self._owners.count + index
        return range(owner, owner + 1)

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
        self._own_pairs: list[Sequence[Tensor]] = []
        self._pairs: list[_Arrival] = []
        self._queries: dict[int, _Arrival] = {}
        self._all_pairs: Sequence[Tensor] = ()

    def send(self, index: int, attention: Attention) -> None:
        pair = _keys_and_values(attention)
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
        messages = [[_of_heads(tensor, self._heads[rank]) for tensor in tensors] for rank in ranks]
        due = self._owners.shapes(_of_heads(tensors[0], self._own_heads), ranks, index)
        return self._owners.send(messages, ranks, due)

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
        owners, theirs = self._owners, [one for (one,) in self._queries.pop(index).wait().values()]
        query = theirs[0] if len(theirs) == 1 else torch.cat(theirs, 1)
        output = self._attend(attention, query, [peer * owners.count + index for peer in self._row])
        messages = [[one] for one in output.split([one.shape[1] for one in theirs], 1)]
        due = {peer: _of_heads(attention.query, self._heads[peer]).shape for peer in self._row}
        return owners.send(messages, self._row, due)

    def _attend(self, attention: Attention, query: Tensor, queries: Sequence[int]) -> Tensor:
        (key, value), layout = self._all_pairs, self._owners.layout
        output = attend_to_all_keys(attention, layout, query, key, value, self._own_heads, queries)
        return output.to(query.dtype)


def _keys_and_values(attention: Attention) -> tuple[Tensor, Tensor]:
    return attention.key.to(attention.query.dtype), attention.value.to(attention.query.dtype)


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
