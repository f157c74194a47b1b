"""A VAE's decoder on one band of rows. Exact.

It is patch parallelism with fresh data, as in DistVAE. Feature maps are `[B, C, rows, W]` or
`[B, C, frames, rows, W]`. Every rank has all frames, so causal caches need nothing.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...comm.group import Group
from ...overrides import Overrides
from ..attention import Attention
from ..weight_guard import WeightGuard
from .ops import band_group_norm, halo_rows, with_all_keys
from .stale import Exchange, StaleMode

_QUERIES_AT_ONCE = 2048  # This bounds the scores, where no fused kernel takes so wide a head.

# Given this band's number of positions, `Positions` returns that of every band.
Positions = Callable[[int], list[int]]


@contextmanager
def in_bands(
    decoder: nn.Module, group: Group, heights: Sequence[int], device: torch.device
) -> Iterator[None]:
    """Within this, `decoder` turns a band of `heights[rank]` latent rows into its pixels.

    If the decoder draws noise, all ranks must have seeded torch alike.
    """
    if group.size == 1:
        yield
        return
    exchange = Exchange(group, group, StaleMode(), device)

    def positions(own: int) -> list[int]:  # Bands keep their proportions as they grow.
        return [own * height // heights[group.rank] for height in heights]

    with Overrides() as overrides:
        layer: Any
        replaced: list[nn.Module] = []
        for layer in decoder.modules():
            if isinstance(layer, nn.Conv2d | nn.Conv3d) and layer.kernel_size[-2] > 1:
                convolve = _with_mended_edges if layer.padding[-2] else _with_true_margins
                whole = layer._conv_forward  # `forward` calls this once the weights are cast.
                overrides.set(layer, "_conv_forward", partial(convolve, exchange, group, whole))
                replaced.append(layer)
            elif isinstance(layer, nn.GroupNorm):
                overrides.set(
                    layer, "forward", partial(band_group_norm, exchange, positions, layer)
                )
                replaced.append(layer)
            elif hasattr(layer, "optimized_attention"):
                overrides.set(layer, "optimized_attention", partial(_attend, exchange, positions))
        _draw_noise_whole(overrides, group, positions)
        _chunk_frames_alike(
            overrides, sys.modules[type(decoder).__module__], group, heights, device
        )
        with WeightGuard(decoder, replaced, overrides).watching():
            yield


def _draw_noise_whole(overrides: Overrides, group: Group, positions: Positions) -> None:
    """LTX's decoders add noise. Each rank draws all bands' noise alike, and keeps its own rows."""
    randn = torch.randn

    def band_randn(shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> Tensor:
        rows = positions(shape[-2])
        size = (*shape[:-2], sum(rows), shape[-1])
        return randn(size, device=device, dtype=dtype).split(rows, -2)[group.rank]

    overrides.set(torch, "randn", band_randn)
    overrides.set(torch, "randn_like", lambda x: band_randn(x.shape, x.device, x.dtype))


def _chunk_frames_alike(
    overrides: Overrides, source: Any, group: Group, heights: Sequence[int], device: torch.device
) -> None:
    """Have every rank cut the frames at the same places, or their halos would not match.

    LTX's decoder, whose Python module is `source`, cuts a feature map into chunks of so many bytes,
    by the size of the card. So the limit becomes the smallest card's, in proportion to the band.
    """
    if not hasattr(source, "MAX_CHUNK_SIZE"):
        return
    for_device = getattr(source, "get_max_chunk_size", lambda _: source.MAX_CHUNK_SIZE)
    limits = group.gather(torch.tensor([for_device(device)], device=device), 0, [1] * group.size)
    band_bytes = int(limits.min()) // sum(heights) * heights[group.rank]
    overrides.set(source, "MAX_CHUNK_SIZE", band_bytes)
    overrides.set(source, "get_max_chunk_size", lambda _: band_bytes)


def _with_mended_edges(
    exchange: Exchange,
    group: Group,
    convolve: Callable[..., Tensor],
    x: Tensor,
    *args: object,
    **kwargs: object,
) -> Tensor:
    """Convolve a band that the layer pads itself, and then redo its two edge rows with the halo.

    To join the halo to the band first would copy the largest feature map. At the picture's own
    edges the layer's padding stands, whatever its mode.
    """
    above, below = halo_rows(exchange, x, 1)
    has_above, has_below = group.rank > 0, group.rank < group.size - 1
    if x.shape[-2] == 1:
        rows = [above] * has_above + [x] + [below] * has_below
        return convolve(torch.cat(rows, -2), *args, **kwargs).narrow(-2, int(has_above), 1)
    output = convolve(x, *args, **kwargs)
    rows = [above, x[..., :2, :]] * has_above + [x[..., -2:, :], below] * has_below
    edges = convolve(torch.cat(rows, -2), *args, **kwargs)
    if has_above:
        output[..., 0, :] = edges[..., 1, :]
    if has_below:
        output[..., -1, :] = edges[..., -2, :]
    return output


def _with_true_margins(
    exchange: Exchange,
    group: Group,
    convolve: Callable[..., Tensor],
    x: Tensor,
    *args: object,
    **kwargs: object,
) -> Tensor:
    """Convolve a band that the model has padded like a picture, with the halo in those rows."""
    above, below = halo_rows(exchange, x[..., 1:-1, :], 1)
    if group.rank > 0:
        x[..., :1, :] = above
    if group.rank < group.size - 1:
        x[..., -1:, :] = below
    return convolve(x, *args, **kwargs)


def _attend(exchange: Exchange, positions: Positions, *qkv: Tensor) -> Tensor:
    """Attend over all bands of `[B, C, ...]`, with one head that is as wide as the channels."""
    query, key, value = (tensor.flatten(2).transpose(1, 2)[:, :, None] for tensor in qkv)
    attention = Attention(query, key, value, None, None, _in_pieces)
    output = with_all_keys(exchange, attention, positions(key.shape[1]), None)
    return output[:, :, 0].transpose(1, 2).reshape(qkv[0].shape)


def _in_pieces(query: Tensor, key: Tensor, value: Tensor, _: Tensor | None) -> Tensor:
    query, key, value = (tensor.transpose(1, 2).contiguous() for tensor in (query, key, value))
    pieces = query.split(_QUERIES_AT_ONCE, 2)
    outputs = [F.scaled_dot_product_attention(piece, key, value) for piece in pieces]
    return torch.cat(outputs, 2).transpose(1, 2)
