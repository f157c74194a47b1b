"""Brings a band the keys and values of all bands, as they are or through a codec."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...comm.codecs import ResidualCodec
from ...comm.group import Route, join_slots
from .stale import Exchange


def gather_keys(
    exchange: Exchange, key: Tensor, value: Tensor, tokens: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Turn this band's `[B, own, heads, size]` into all, where band r has `tokens[r]` tokens."""
    if not exchange.codec.is_lossless:
        return _through_codec(exchange, key, value, tokens)
    batch, own, *heads = key.shape
    with exchange.message(Route.ALL, (2, batch, max(tokens), *heads), key.dtype, True) as pair:
        pair.sent[0, 0, :, :own].copy_(key)
        pair.sent[0, 1, :, :own].copy_(value)
    keys, values = (join_slots(slots, 1, tokens) for slots in pair.received.unbind(1))
    return keys, values


def _through_codec(
    exchange: Exchange, key: Tensor, value: Tensor, tokens: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """This band's own keys and values do not travel, so they lose nothing.

    Tokens are the outermost axis, so that each band is encoded from its place and decoded into it.
    """
    codec, rank, (batch, _, heads, size) = exchange.codec, exchange.rank, key.shape
    pairs = key.new_empty(sum(tokens), 2, batch, heads, size)
    bands = pairs.split(list(tokens))
    bands[rank][:, 0], bands[rank][:, 1] = key.transpose(0, 1), value.transpose(0, 1)
    parts = [codec.part(band.numel(), size, band) for band in bands]

    # A change must be added to its base exactly once. So a fresh call, which adds it at once,
    # leaves zeros in the history for the stale call that follows.
    is_used_up = isinstance(codec, ResidualCodec) and not exchange.stale
    longest = max(part.nbytes for part in parts)
    with exchange.message(Route.ALL, (longest,), torch.uint8, may_lag=not is_used_up) as slots:
        own = slots.sent[0, : parts[rank].nbytes]
        parts[rank].encode(bands[rank].view(-1), own)
    if is_used_up:
        most = max(band.numel() for band in bands)
        exchange.record_zeros(Route.ALL, codec.wire_bytes(most, key.itemsize, size))

    parts[rank].follow(own)
    for peer, (part, band) in enumerate(zip(parts, bands, strict=True)):
        if peer != rank:
            part.decode(slots.received[peer, : part.nbytes], band.view(-1))
    keys, values = pairs.movedim(0, 2)
    return keys, values
