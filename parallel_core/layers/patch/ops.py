"""The three kinds of layer that look beyond their band.

The method is DistriFusion (Li et al., CVPR 2024). With fresh data each layer is exact.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...comm.group import Route, as_bytes
from ..attention import Attention
from ..sequence.tokens import TokenLayout
from .bands import Bands
from .keys import gather_keys
from .stale import Exchange


@dataclass(frozen=True)
class BandCall:
    """What the layers need to know about the call in progress.

    Attributes:
        everything_lags: Whether halos and norm statistics may be stale too, and not only keys and
            values.
    """

    bands: Bands
    exchange: Exchange
    everything_lags: bool


def halo_rows(exchange: Exchange, x: Tensor, depth: int, may_lag: bool = False) -> Tensor:
    """Return the `depth` rows above and below a band `[..., rows, W]`: zeros, past the image."""
    shape = (*x.shape[:-2], depth, x.shape[-1])
    with exchange.message(Route.NEIGHBOURS, shape, x.dtype, may_lag) as halo:
        halo.sent[0].copy_(x[..., :depth, :])
        halo.sent[1].copy_(x[..., -depth:, :])
    return halo.received


def halo_conv(
    call: BandCall, conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None, appended: int
) -> Tensor:
    """Convolve a band `[B, C, rows, W]` together with the rows that its neighbours own.

    `appended` counts rows of zeros that the model has put below the band, as if it were the image.
    """
    bands = call.bands
    above, sides = map(int, conv.padding)
    reach = conv.dilation[0] * (conv.kernel_size[0] - 1) + 1
    overlap = max(reach - conv.stride[0] - above, 0)
    below = above + appended if bands.is_last else overlap
    x = x[:, :, : x.shape[2] - appended]

    if x.shape[2] == bands.height:
        # The first convolution gets the whole latent, so its halo is exact and free.
        x = F.pad(x, (0, 0, above, below))
        x = x[:, :, bands.rows.start : above + bands.rows.stop + below]
    elif depth := max(above, overlap):
        top, bottom = halo_rows(call.exchange, x, depth, call.everything_lags)
        x = torch.cat([top[:, :, depth - above :], x, bottom[:, :, :below]], dim=2)
    return F.conv2d(x, weight, bias, conv.stride, (0, sides), conv.dilation, conv.groups)


def band_group_norm(
    exchange: Exchange,
    positions_of: Callable[[int], list[int]],
    norm: nn.GroupNorm,
    x: Tensor,
    may_lag: bool = False,
) -> Tensor:
    """Normalise a band `[B, C, ...]` by the statistics of the whole image.

    `positions_of` gives every band's number of positions, from this one's.
    """
    own_positions = math.prod(x.shape[2:])
    positions = sum(positions_of(own_positions))
    part, stale = _part_of_moments(x, norm.num_groups, positions), exchange.stale and may_lag
    with exchange.message(Route.ALL, part.shape, part.dtype, may_lag) as parts:
        if stale:
            previous, previous_part = parts.received.sum(0), parts.sent[0].clone()
        parts.sent[0].copy_(part)
    if stale:
        fraction = own_positions / positions
        mean, variance = _drifted(previous, previous_part / fraction, part / fraction, fraction)
    else:
        mean, variance = _mean_and_variance(parts.received)
    shift, scale = _shift_and_scale(norm, x, mean, variance)
    # This makes one pass over the band, computed in fp32 or wider and rounded once.
    return torch.addcmul(shift, x, scale, out=torch.empty_like(x))


def norm_with_halo(call: BandCall, norm: nn.GroupNorm, x: Tensor) -> Tensor:
    """Normalise a band, and return it with a halo row on each side for the next 3x3 convolution.

    The raw edge rows travel with the statistics. That saves the convolution a collective, and a
    copy of the band. Past the image the rows are zeros, which the activation must leave so.
    """
    exchange, (batch, channels, rows, width) = call.exchange, x.shape
    part = _part_of_moments(x, norm.num_groups, sum(call.bands.positions(rows * width)))
    edges = {exchange.rank - 1: [x[:, :, 0]], exchange.rank + 1: [x[:, :, -1]]}
    pieces = [[part, *edges.get(peer, ())] for peer in range(exchange.size)]
    sent = torch.cat([as_bytes(tensor) for piece in pieces for tensor in piece])
    slots = exchange.all_to_all(sent, [sum(tensor.nbytes for tensor in piece) for piece in pieces])
    parts = torch.stack([slot[: part.nbytes] for slot in slots]).view(part.dtype)
    shift, scale = _shift_and_scale(norm, x, *_mean_and_variance(parts.view(-1, *part.shape)))

    memory_format = torch.contiguous_format if x.is_contiguous() else torch.channels_last
    size = (batch, channels, rows + 2, width)
    output = torch.empty(size, dtype=x.dtype, device=x.device, memory_format=memory_format)
    torch.addcmul(shift, x, scale, out=output[:, :, 1:-1])
    for peer, row in zip(edges, (output[:, :, :1], output[:, :, -1:]), strict=True):
        if 0 <= peer < exchange.size:
            torch.addcmul(
                shift, slots[peer][part.nbytes :].view(x.dtype).view(row.shape), scale, out=row
            )
        else:
            row.zero_()
    return output


def _part_of_moments(x: Tensor, groups: int, positions: int) -> Tensor:
    """Return `[2, B, groups]`: this band's part of (mean x, mean x²) over all `positions`."""
    (batch, channels), space = x.shape[:2], tuple(range(2, x.ndim))
    # In 16 bits the squares overflow, or the variance cancels to nothing.
    wide = torch.promote_types(x.dtype, torch.float32)
    # Each row is summed first, since one running sum over a whole picture would lose digits.
    squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=wide).square_().sum(space)
    sums = torch.stack([x.sum(space, dtype=wide), squares]).view(2, batch, groups, -1).sum(-1)
    return sums.div_(positions * channels // groups)


def _mean_and_variance(parts: Tensor) -> tuple[Tensor, Tensor]:
    mean, mean_square = parts.sum(0)
    return mean, torch.addcmul(mean_square, mean, mean, value=-1).clamp_(min=0)


def _shift_and_scale(
    norm: nn.GroupNorm, x: Tensor, mean: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    (batch, channels), groups = x.shape[:2], norm.num_groups
    scale = (variance + norm.eps).rsqrt_()[..., None].expand(batch, groups, channels // groups)
    if norm.weight is not None:
        scale = scale * _per_group(norm.weight, groups, x.dtype)
    shift = scale * -mean[..., None]
    if norm.bias is not None:
        shift += _per_group(norm.bias, groups, x.dtype)
    per_channel = (batch, channels, *[1] * (x.ndim - 2))
    return shift.reshape(per_channel), scale.reshape(per_channel)


def _per_group(parameter: Tensor, groups: int, dtype: torch.dtype) -> Tensor:
    return parameter.to(dtype).view(groups, -1)  # The parameter may be stored in fp8.


def _drifted(
    previous: Tensor, own_previous: Tensor, own: Tensor, fraction: float
) -> tuple[Tensor, Tensor]:
    """Estimate mean and variance, supposing that the image's moments moved as this band's did."""
    mean, mean_square = previous + own - own_previous
    variance = mean_square - mean.square()
    spread = (own[1] - own[0].square()).clamp_(min=0) + (own[0] - mean).square()
    # No true variance is below this band's part of it. Such a guess would blow the band up,
    # which is how thin bands turn black; the band's own spread keeps it bounded.
    return mean, torch.where(variance < fraction * spread, spread, variance)


def with_all_keys(
    exchange: Exchange, attention: Attention, tokens: Sequence[int], mask: Tensor | None
) -> Tensor:
    """Attend to the keys and values of every band, where band r has `tokens[r]` of them."""
    keys, values = gather_keys(exchange, attention.key, attention.value, tokens)
    return attention.kernel(attention.query, keys, values, mask)


def band_attention(
    exchange: Exchange, rank: int, attention: Attention, layout: TokenLayout
) -> Tensor:
    """Attend as `with_all_keys` does, in a transformer, whose band is a range of tokens."""
    own, ranks = range(rank, rank + 1), range(len(layout.counts))
    kernel = layout.with_range_masks(attention.kernel, own, ranks)
    if attention.prefix_mask:
        kernel = layout.with_keys_in_order(kernel)
    return with_all_keys(
        exchange, replace(attention, kernel=kernel), layout.counts, layout.mask(own, ranks)
    )
