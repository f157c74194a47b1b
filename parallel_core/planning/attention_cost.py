"""What a split of the tokens makes one rank compute, receive and copy in self-attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..comm.codecs import codec_for
from ..layers.sequence.ulysses_ring import count_stages, split_heads
from ..layout import RankPosition
from ..plan import Plan, micro_batches_of, split, tp_ratios
from .work import Load, SelfAttention, Work

_MERGING_ITEMSIZE = 4  # Partial results are merged in fp32.


class Received(NamedTuple):
    """The bytes that arrive in one layer, as the codec has encoded them."""

    inputs: float = 0  # Ulysses brings the other ranks' queries, keys and values for our heads.
    outputs: float = 0  # Afterwards it brings the other heads' output for our tokens.
    keys: float = 0  # The ring or patch parallel brings the keys and values of all other tokens.


@dataclass(frozen=True)
class AttentionCost:
    """One rank's part of one self-attention layer, for all of its samples.

    Attributes:
        flop: The attention itself.
        received: What arrives from other ranks.
        collectives: The number of transfers that bring it.
        overhead: The packing, encoding, decoding and merging, for all micro-batches together.
        width: The number of ranks that Ulysses trades among.
        hops: The size of the ring, less one.
        stages: The ranges of heads that travel one after another.
    """

    flop: float
    received: Received = Received()  # noqa: RUF009  A tuple cannot change.
    collectives: int = 0
    overhead: Load = Load()  # noqa: RUF009  Load is frozen.
    width: int = 1
    hops: int = 0
    stages: int = 1


class _Part(NamedTuple):
    """What a rank has of one layer, after Ulysses has traded tokens for heads."""

    tokens: float  # This fraction of the tokens are the rank's own.
    queries: float  # It attends for this fraction,
    heads: float  # and with this fraction of the heads that tensor parallel has left it.
    width: int
    hops: int


class _Exchange(NamedTuple):
    """How one split gets a layer's attention done. Sizes are multiples of all tokens' keys."""

    received: Received = Received()
    collectives: int = 0
    encoded: float = 0  # This much goes through the codec here. Several ranks may get the same.
    copied: float = 0  # This much is copied into messages and out of them.
    chunks: int = 1  # Each query attends to the keys in so many chunks.


def attention_cost(
    layer: SelfAttention,
    work: Work,
    plan: Plan,
    position: RankPosition,
    token_ratios: Sequence[float],
    prompts: float,
    on_cpu: bool,
) -> AttentionCost:
    """`prompts` is the rank's batch, in units of the traced one."""
    shard = split(layer.heads, tp_ratios(plan))[position.tp]
    heads = max(len(shard), 1) if layer.is_sharded else layer.heads
    heads_by_column = split_heads(heads, plan.ulysses, token_ratios)
    width, total = len(heads_by_column), sum(token_ratios)
    row, column = divmod(position.tokens, width)
    part = _Part(
        tokens=token_ratios[position.tokens] / total,
        queries=sum(token_ratios[row * width : (row + 1) * width]) / total,
        heads=len(heads_by_column[column]) / heads,
        width=width,
        hops=len(token_ratios) // width - 1,
    )
    # The keys of this rank's shard have so many values, and so have its queries and its values.
    values, stages = prompts * layer.nbytes / work.itemsize * heads / layer.heads, 1
    if plan.patch > 1:
        received = Received(keys=2 * gathered_fraction(token_ratios))
        exchange = _Exchange(received, 1, encoded=2 * part.tokens, copied=2)
    elif work.splits_attention_alone and width > 1:  # Only the other heads' output travels.
        exchange = _Exchange(Received(outputs=1 - part.heads), 1, encoded=part.heads)
    elif micro_batches_of(plan) > 1 and layer.is_in_block:
        exchange = _in_micro_batches(part, plan.micro_batches)
    else:
        first_row = values / heads / layer.head_size * sum(token_ratios[:width]) / total
        stages = count_stages(round(first_row), min(map(len, heads_by_column)), on_cpu)
        exchange = _in_stages(part, stages)

    codec, size, own = codec_for(plan), layer.head_size, part.queries * part.heads
    encoding, decoding = codec.moved_bytes(work.itemsize)
    moved = 2 * work.itemsize * exchange.copied
    moved += encoding * exchange.encoded + decoding * sum(exchange.received)
    overhead = Load(memory=values * moved, operators=exchange.collectives * int(sum(codec.kernels)))
    overhead += _merging(values * own, work.itemsize, exchange.chunks, stages)
    scale_group = codec.width(size)
    wire_bytes = values * codec.wire_bytes(scale_group, work.itemsize, size) / scale_group
    return AttentionCost(
        prompts * layer.flop * heads / layer.heads * own,
        Received(*(wire_bytes * multiple for multiple in exchange.received)),
        exchange.collectives,
        overhead,
        width,
        part.hops,
        stages,
    )


def _received(part: _Part) -> Received:
    """Sequence parallel moves the same bytes with micro-batches and without."""
    return Received(
        inputs=3 * (part.queries - part.tokens) * part.heads,
        outputs=part.tokens * (1 - part.heads),
        keys=2 * (1 - part.queries) * part.heads,
    )


def _in_stages(part: _Part, stages: int) -> _Exchange:
    """Count `layers/sequence/ulysses_ring.py`."""
    received, own = _received(part), part.queries * part.heads
    collectives, encoded, copied = part.hops, 0.0, 0.0
    if part.width > 1:
        collectives += 2
        encoded += 3 * received.outputs + received.inputs / 3
        copied += 4 * part.tokens + own  # The inputs are packed, and the output is unpacked too.
    if part.hops:
        encoded += 2 * own
        copied += 2 * own
    return _Exchange(received, collectives * stages, encoded, copied, part.hops + 1)


def _in_micro_batches(part: _Part, count: int) -> _Exchange:
    """Count `layers/micro_batches/attention.py`."""
    received, own = _received(part), 2 * part.tokens
    if part.width == 1 and part.hops:
        # Its own keys and values are packed, and all but the last that arrive are put beside them.
        return _Exchange(received, count, own, own + received.keys * (count - 1) / count, 2)
    # All is packed that is sent. The keys and values are joined, and so are the outputs.
    sent = sum(received)
    copied = sent + 2 * part.heads + part.tokens * (part.width > 1)
    copied += received.inputs / 3 * (part.width > 2)  # So are the queries of several peers.
    return _Exchange(received, 3 * count * (part.width > 1), sent, copied)


def gathered_fraction(ratios: Sequence[float]) -> float:
    """Return what an all-gather receives of a whole. Each slot has the largest part's size."""
    return (len(ratios) - 1) * max(ratios) / sum(ratios)


def _merging(values: float, itemsize: int, chunks: int, stages: int) -> Load:
    """Count `partial_attention.merge` for outputs of so many `values`.

    Each chunk after the first scales the total and adds to it, which takes seven operators beside
    the attention itself. The total is wide, except where it is first read and last written.
    """
    if chunks == 1:
        return Load()
    wide = max(_MERGING_ITEMSIZE, itemsize)
    moved = (chunks - 1) * (4 * wide + itemsize) - 2 * (wide - itemsize)
    return Load(memory=values * moved, operators=stages * 8 * (chunks - 1))
