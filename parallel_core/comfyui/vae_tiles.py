"""Divides among the ranks the tiles into which a VAE cuts every decode by itself. Exact.

MiniMax H3's decoder is a transformer, which cannot run on a band. But its VAE gives it one tile of
space and time after another, each by itself, and blends the results. So the ranks take the tiles in
turn, and the VAE's own `decode` blends them on the first rank.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..comm.group import Group
from ..overrides import Overrides


def tiles_of(model: Any, latent: Tensor) -> list[Tensor]:
    """Return the tiles `[B, C, frames, rows, columns]` of a latent, in the order of the decode.

    This needs no weights and computes no pixel, since the blending runs on the meta device.
    """
    tiles: list[Tensor] = []

    def note(tile: Tensor) -> Tensor:
        tiles.append(tile)
        batch, _, frames, *sides = tile.shape
        pixels = (frames * model.vae_ratio_t, *(side * model.vae_ratio for side in sides))
        return torch.empty(batch, model.decoder.out_channels, *pixels, device="meta")

    with Overrides() as overrides:
        overrides.set(model, "_decode_pixels", note)
        model.decode(latent)
    return tiles


def decode_in_tiles(model: Any, latent: Tensor, group: Group) -> Tensor | None:
    """Return the whole picture on the first rank. The others hold no more than a few tiles."""
    decoded = _decode_in_turn(model._decode_pixels, tiles_of(model, latent), group)
    if group.rank > 0:
        for _ in decoded:
            pass
        return None
    with Overrides() as overrides:
        # The model's `decode` asks for the same tiles again, in the same order.
        overrides.set(model, "_decode_pixels", lambda _: next(decoded))
        return model.decode(latent)


def _decode_in_turn(
    decode_tile: Callable[[Tensor], Tensor], tiles: Sequence[Tensor], group: Group
) -> Iterator[Tensor]:
    """Yield the pixels of each tile. The ranks decode one tile each, and all-gather the pixels."""
    for start in range(0, len(tiles), group.size):
        turn = tiles[start : start + group.size]
        # A rank for which no tile is left repeats the last, so that it has pixels of that shape.
        pixels = decode_tile(turn[min(group.rank, len(turn) - 1)])
        yield from group.gather(pixels[None], 0, [1] * group.size)[: len(turn)]
