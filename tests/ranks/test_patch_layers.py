"""The band layers and their exchange, one at a time, on three real ranks."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import random_models
from activations import peak_bytes
from parallel_core import Plan, parallelize
from parallel_core.comm.group import Route, Traffic
from parallel_core.comm.mesh import build_mesh, check_links
from parallel_core.layers.patch.bands import Bands
from parallel_core.layers.patch.ops import BandCall, band_group_norm, halo_conv
from parallel_core.layers.patch.stale import Exchange, History, StaleMode
from parallel_core.layers.patch.vae import in_bands
from support import unets
from support.tolerance import relative_error
from workload import LocalGroup

CPU = torch.device("cpu")


def norm_of_band(call, norm, x):
    return band_group_norm(call.exchange, call.bands.positions, norm, x, call.everything_lags)


def band_call(mesh, x, stale_mode=None, halvings=2):
    bands = Bands(*x.shape[-2:], halvings, mesh.tokens.size, mesh.tokens.rank)
    exchange = Exchange(mesh.tokens, mesh.background, stale_mode or StaleMode(), CPU)
    return BandCall(bands, exchange, everything_lags=True)


@torch.no_grad()
def check_convolutions():
    mesh = build_mesh(Plan(patch=3))
    torch.manual_seed(0)
    for kernel, stride, dilation, height in itertools.product([1, 3, 5], [1, 2], [1, 2], [12, 19]):
        conv = nn.Conv2d(4, 6, kernel, stride, dilation * (kernel // 2), dilation, groups=2)
        x = torch.randn(2, 4, height, 5)
        call = band_call(mesh, x)
        for source in (x, call.bands.cut(x)):
            band = halo_conv(call, conv, source, conv.weight, conv.bias, appended=0)
            torch.testing.assert_close(band, call.bands.cut(conv(x)))


def test_halo_convolution(ranks):
    ranks(3, check_convolutions)


@torch.no_grad()
def check_group_norm(dtype, mean, scale):
    mesh = build_mesh(Plan(patch=3))
    torch.manual_seed(0)
    x = (mean + scale * torch.randn(2, 8, 19, 7)).to(dtype)
    call = band_call(mesh, x)
    band = norm_of_band(call, nn.GroupNorm(2, 8, affine=False), call.bands.cut(x))
    exact = call.bands.cut(F.group_norm(x.double(), 2))
    torch.testing.assert_close(band, exact.to(dtype))


@pytest.mark.parametrize(
    "case", [(torch.float32, 1, 1), (torch.float16, 0, 900), (torch.bfloat16, 30, 1)], ids=str
)
def test_group_norm_neither_overflows_nor_cancels(ranks, case):
    ranks(3, check_group_norm, *case)


@torch.no_grad()
def check_stale_statistics():
    mesh, history, norm = build_mesh(Plan(patch=3)), History(None), nn.GroupNorm(1, 2)
    torch.manual_seed(0)

    def normalised(x, stale):
        call = band_call(mesh, x, StaleMode(history, stale))
        band = norm_of_band(call, norm, call.bands.cut(x))
        call.exchange.finish()
        return band, call.bands.cut

    def moments(x):
        return torch.stack([x.mean(), x.square().mean()])

    before, now = torch.randn(1, 2, 17, 9), 1.2 * torch.randn(1, 2, 17, 9) + 0.3
    normalised(before, stale=False)
    band, cut = normalised(now, stale=True)
    mean, square = moments(before) + moments(cut(now)) - moments(cut(before))
    torch.testing.assert_close(band, (cut(now) - mean) / (square - mean**2 + norm.eps).sqrt())

    # A band that calms down as much as this would get a negative variance from that formula.
    before[:, :, :4] *= 100
    normalised(before, stale=False)
    assert normalised(now, stale=True)[0].square().mean() < 17 / 4


def test_stale_statistics_follow_the_papers_correction_and_stay_bounded(ranks):
    ranks(3, check_stale_statistics)


def check_one_step_late():
    mesh, history = build_mesh(Plan(patch=3)), History(None)
    rank = mesh.tokens.rank
    for call, stale in enumerate([False, True, True, True, False, True]):
        exchange = Exchange(mesh.tokens, mesh.background, StaleMode(history, stale), CPU)
        before = mesh.traffic.snapshot()
        for layer in range(40):
            route, may_lag = list(Route)[layer % 2], layer % 5 > 0
            dtype = (torch.int64, torch.int16, torch.float32)[layer % 3]
            with exchange.message(route, (layer + 1, 33), dtype, may_lag) as comm_buffer:
                comm_buffer.sent.fill_(1000 * call + 10 * layer + rank)
            senders = range(3) if route is Route.ALL else (rank - 1, rank + 1)
            for slot, sender in zip(comm_buffer.received, senders, strict=True):
                age = stale and may_lag and sender != rank
                value = 1000 * (call - age) + 10 * layer + sender if 0 <= sender < 3 else 0
                assert (slot == value).all(), (call, layer, sender)
        exchange.finish()
        traffic = mesh.traffic.since(before)
        assert traffic.blocking_collectives == (8 if stale else 40)
        assert 2 < traffic.background_collectives <= 16 if stale else not traffic.background_bytes


def test_stale_messages_are_exactly_one_call_old_and_travel_in_batches(ranks):
    ranks(3, check_one_step_late)


def check_link_test():
    mesh = build_mesh(Plan(patch=3))
    check_links(mesh, CPU)
    transfer = mesh.background._transfer

    def garble(comm_buffer, background):
        work = transfer(comm_buffer, background)
        work.wait()
        comm_buffer.received[:, -1] ^= 1
        return work

    mesh.background._transfer = garble
    with pytest.raises(RuntimeError, match="wrong values"):
        check_links(mesh, CPU)


def test_link_test_notices_one_wrong_bit(ranks):
    ranks(3, check_link_test)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("sd", (1, 4, 128, 128)),
        pytest.param("hunyuan", (1, 16, 16, 60, 106), marks=pytest.mark.full),
        pytest.param("wan", (1, 16, 5, 60, 104), marks=pytest.mark.full),
    ],
)
@torch.inference_mode()
def test_a_band_of_a_vae_takes_at_most_60_percent_of_the_memory(kind, shape, monkeypatch):
    model = random_models.build_vae(kind, wan_width=96).to("meta")
    from comfy.ldm.modules.diffusionmodules.model import pytorch_attention

    for layer in model.modules():
        if hasattr(layer, "optimized_attention"):
            layer.optimized_attention = pytorch_attention  # stock at its leanest
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda q, *_, **__: q + 0
    )
    latent, half = torch.empty(shape, device="meta"), shape[-2] // 2
    weights = sum(weight.nbytes for weight in model.decoder.parameters())
    whole = weights + peak_bytes(lambda: model.decode(latent))
    with in_bands(model.decoder, LocalGroup(0, 2, Traffic()), [half, half], latent.device):
        band = weights + peak_bytes(lambda: model.decode(latent[..., :half, :]))
    assert 0.45 < band / whole <= 0.6


@torch.no_grad()
def check_collectives_of_a_unet():
    whole, prompt = unets.build("comfy"), unets.prompt(2, 29, 5)
    layers = list(whole.modules())
    norms = sum(isinstance(layer, nn.GroupNorm) for layer in layers)
    attention = sum(type(layer).__name__ == "BasicTransformerBlock" for layer in layers)
    resamplers = sum(type(layer).__name__ in ("Downsample", "Upsample") for layer in layers)
    expected = prompt(whole)
    for layout in (torch.contiguous_format, torch.channels_last):
        part = parallelize(unets.build("comfy").to(memory_format=layout), Plan(patch=3))
        assert relative_error(prompt(part), expected) < 1e-4
        count = part.forward._mesh.traffic.blocking_collectives
        assert count == norms + attention + resamplers + 1  # and the gather


def test_a_halo_travels_with_its_norms_statistics(ranks):
    ranks(3, check_collectives_of_a_unet)
