"""Parallel VAE Decode against the stock node, through the real server."""

import re

import pytest
import torch

from comfy_server import PromptFailed
from support.decoding import SHAPES, decoded
from support.tolerance import TOLERANCE, relative_error
from support.workflows import CFG, Workflow, patch

full = pytest.mark.full
UNSPLIT = "ComfyUI decodes this on one device"


@pytest.mark.older
@pytest.mark.parametrize(
    ("kind", "degrees"),
    [
        ("wan", [3]),
        ("sd", [3]),
        *(pytest.param(kind, [1, 2, 3], marks=full) for kind in SHAPES),
    ],
)
def test_equals_stock(server, kind, degrees):
    stock = decoded(server, kind, SHAPES[kind], "VAEDecode")
    assert ((stock > 0) & (stock < 1)).float().mean() > 0.3  # or clamping would hide faults
    for degree in degrees:
        ours = decoded(server, kind, SHAPES[kind], "DistriVAEDecode", degree=degree)
        assert ours.shape == stock.shape
        assert relative_error(ours, stock) < TOLERANCE
        assert (ours - stock).abs().max() < TOLERANCE  # a seam is few pixels
    assert UNSPLIT not in server.log()


def test_the_video_of_a_nested_latent_equals_stock_with_the_decoders_noise(server):
    arguments = (server, "ltx-0.9.5", SHAPES["ltx-0.9.5"])
    ours = decoded(*arguments, "DistriVAEDecode", audio="1 8 5 16", degree=3)
    torch.testing.assert_close(ours, decoded(*arguments, "VAEDecode"), atol=1e-4, rtol=0)
    assert UNSPLIT not in server.log()


@pytest.mark.parametrize(
    ("kind", "shape", "change", "reason"),
    [
        ("pixel_space", (1, 3, 8, 8), None, ".* no policy for .*PixelspaceConversionVAE"),
        ("wan", (1, 16, 1, 3, 2), "WithAVAEHook", "a node has changed this VAE"),
        ("ltx-0.9.5", (1, 128, 1, 3, 2), "WithOtherVAENoise", "ComfyUI builds another decoder"),
    ],
)
def test_what_cannot_be_split_is_decoded_by_stock_and_says_so(server, kind, shape, change, reason):
    ours = decoded(server, kind, shape, "DistriVAEDecode", change, degree=2)
    assert torch.equal(ours, decoded(server, kind, shape, "VAEDecode", change))
    assert re.search(f"{UNSPLIT}, since {reason}", server.log())


@full
@pytest.mark.parametrize(("kind", "shape"), [("wan", (1, 16, 1, 4, 3)), ("sd", (1, 4, 2, 4, 3))])
def test_one_frame(server, kind, shape):
    ours = decoded(server, kind, shape, "DistriVAEDecode", degree=2)
    torch.testing.assert_close(ours, decoded(server, kind, shape, "VAEDecode"), atol=1e-4, rtol=0)


@full
@pytest.mark.parametrize("split", [CFG, patch(2)])
def test_a_decode_between_runs_keeps_the_workers_and_their_groups(server, split):
    server.sample(Workflow(), split)
    before = [worker["pid"] for worker in server.status()["workers"]]
    decoded(server, "wan", (1, 16, 2, 6, len(split[1])), "DistriVAEDecode", degree=2)
    assert server.error(Workflow(), split) < TOLERANCE
    assert [worker["pid"] for worker in server.status()["workers"]] == before


@pytest.mark.parametrize(
    ("kind", "shape", "more", "message"),
    [
        ("wan", (1, 16, 1, 2, 3), {"degree": 3}, "2 rows, too few for 3 bands"),
        ("wan", (1, 4, 8, 8), {}, r"takes 16 channels.*\(1, 4, 8, 8\).*VAE of the model"),
        ("wan", SHAPES["wan"], {"devices": "cuda:99"}, "no device cuda:99"),
    ],
)
def test_bad_input(server, kind, shape, more, message):
    with pytest.raises(PromptFailed, match=message):
        decoded(server, kind, shape, "DistriVAEDecode", **{"degree": 2} | more)
