"""A worker's decoder against the whole VAE, for the kinds that are too wide to load in a test."""

import sys
from unittest import mock

import pytest
import torch

from environment import comfyui_dir
from parallel_core.comm.group import Group
from parallel_core.policies.comfy_vae import decodes_in_tiles, unknown_part
from support.tiny_vaes import HAS_LTX_2, SHAPES, tiny_vae
from support.tolerance import TOLERANCE, relative_error

CPU, SEED = torch.device("cpu"), 5


def latent_of(shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def split_decode(model, latent, heights):
    from parallel_core.comfyui.vae import Decoder  # It imports ComfyUI.

    decoder = Decoder(model, torch.float32, advance=lambda *_: None)
    return decoder.decode(latent, heights, SEED, Group.of(None), CPU)


def assert_is_own_band(band, whole, heights):
    scale = whole.shape[-2] // sum(heights)
    own = whole.split([scale * height for height in heights], -2)[Group.of(None).rank]
    assert relative_error(band, own) < TOLERANCE


@torch.inference_mode()
def check_bands(kind):
    model, latent = tiny_vae(kind), latent_of(SHAPES[kind])
    assert unknown_part(model) is None
    torch.manual_seed(SEED)
    whole = model.decode(latent)
    for heights in ([1, 3, 1], [2, 1, 2]):
        assert_is_own_band(split_decode(model, latent, heights), whole, heights)


@pytest.mark.older
@pytest.mark.parametrize("kind", [kind for kind in SHAPES if kind != "minimax"])
def test_bands_equal_the_whole_with_its_padding_and_its_noise(ranks, kind):
    if kind == "ltx-2.3" and not HAS_LTX_2:
        pytest.skip("this ComfyUI has no LTX 2")
    ranks(3, check_bands, kind)


@torch.inference_mode()
def check_chunks():
    model, latent, heights = tiny_vae("ltx-2.3"), latent_of((1, 128, 5, 7, 2)), [1, 4, 2]
    whole, chunks = model.decode(latent), []
    model.decoder.conv_out.register_forward_hook(lambda _, args, out: chunks.append(out.shape[2]))
    card_bytes = 9000 * (1 + Group.of(None).rank)
    with mock.patch.object(sys.modules[type(model).__module__], "get_max_chunk_size") as limit:
        limit.return_value = card_bytes
        assert_is_own_band(split_decode(model, latent, heights), whole, heights)
    return chunks


@pytest.mark.skipif(not HAS_LTX_2, reason="this ComfyUI decodes all frames at once")
def test_unequal_bands_on_unequal_cards_cut_the_frames_alike(ranks):
    first, *others = ranks(3, check_chunks)
    assert len(first) > 2 and others == [first, first]


@torch.inference_mode()
def check_tiles(shape):
    model, latent, decoded = tiny_vae("minimax"), latent_of(shape), []
    assert decodes_in_tiles(model)
    model.decoder.register_forward_hook(lambda *_: decoded.append(1))
    whole = model.decode(latent)
    assert (whole.abs() < 1).float().mean() > 0.5  # Clamping would hide faults.
    tiles = len(decoded)
    picture = split_decode(model, latent, [shape[-2], 0, 0])
    if Group.of(None).rank == 0:
        assert relative_error(picture, whole) < TOLERANCE
    else:
        assert picture is None
    return tiles, len(decoded) - tiles


@pytest.mark.skipif(not (comfyui_dir() / "comfy/ldm/minimax").exists(), reason="no MiniMax H3")
@pytest.mark.parametrize(
    ("shape", "tiles", "each"), [(SHAPES["minimax"], 4, 2), ((1, 24, 1, 17, 29), 6, 2)]
)
def test_ranks_take_the_tiles_of_minimax_in_turn(ranks, shape, tiles, each):
    assert ranks(3, check_tiles, shape) == [(tiles, each)] * 3
