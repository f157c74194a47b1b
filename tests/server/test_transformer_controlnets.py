"""A transformer's ControlNets, from the stock loader, run in the workers and are split there."""

import pytest

from comfy_server import PromptFailed
from support import controlnets
from support.controlnet_workflows import ADVANCED, UNION, Use, guided, with_reference
from support.tolerance import TOLERANCE, relative_error
from support.workflows import (
    CFG,
    STOCK,
    auto,
    batch,
    cache,
    offload,
    patch,
    sequence,
    tp,
    workflow_of,
)

full = pytest.mark.full
IN_THE_HOST = "the host ran a ControlNet"
# Each has 35 tokens. Only a ControlNet whose hint is a latent takes odd sides.
FLUX = workflow_of("flux-small", shape=(1, 16, 14, 10))
ODD_FLUX = FLUX.but(shape=(1, 16, 13, 9))
SD3 = workflow_of("sd3-small", shape=(1, 16, 13, 9))


def check(server, plain, uses, *split, in_host=0):
    """The result is stock's, and the host has run only the first `in_host` ControlNets."""
    workflow = guided(server, plain, *uses)
    latent, reports = server.sample(workflow, *split), server.last_reports()
    log = server.log()
    assert relative_error(latent, server.stock(workflow)) < TOLERANCE
    assert relative_error(latent, server.stock(plain)) > 0.01
    assert (IN_THE_HOST in log) == ("run in ComfyUI" in log) == (in_host > 0)
    assert IN_THE_HOST in server.log()  # Stock's run shows that the host would have said so.
    assert all(report["controlnet_bytes"] for report in reports) == (in_host < len(uses))
    assert not any(report.get("unsplit") for report in reports)
    return reports


def received(reports):
    return reports[0]["traffic"]["exact"]["blocking_bytes"]


def test_fluxs_union_is_split_like_flux_with_a_reference(server):
    plain = with_reference(ODD_FLUX.but(sampler=(("cfg", 1.0),)))
    reports = check(server, plain, [UNION], sequence(ring=3))
    assert server.status()["run"]["verified"] is True
    server.sample(plain, sequence(ring=3))
    # It has as many blocks as this Flux, and the reference's tokens are not among its own.
    assert 1.6 < received(reports) / received(server.last_reports()) < 2


@pytest.mark.older
def test_sd3s_is_cut_by_tensor_parallel(server):
    reports = check(server, SD3, [Use("sd3")], tp(3))
    whole = 2 * (server.models / "controlnet/sd3.safetensors").stat().st_size  # It is in fp16.
    assert max(report["controlnet_bytes"] for report in reports) < 0.75 * whole
    assert server.status()["run"]["verified"] is True


_LORA = {"lora": 0.8}
_FOUR_STEPS = {"sampler": (("steps", 4),)}
_BATCH = ODD_FLUX.but(shape=(2, 16, 13, 9))
CASES = {
    "xlabs": (FLUX, [Use("xlabs")], [sequence(3)]),
    "mistoline": (FLUX, [Use("mistoline")], [patch(3)]),
    "union without a type": (ODD_FLUX, [Use("union")], [tp(3)]),
    "flux inpainting": (ODD_FLUX, [Use("flux inpainting")], [sequence(ring=3)]),
    "fp8": (ODD_FLUX, [UNION._replace(dtype="float8_e4m3fn")], [tp(3)]),
    "in turn": (
        FLUX.but(**_FOUR_STEPS),
        [Use("xlabs", 0, 0.6), UNION._replace(start=0.3, end=0.7, strength=1.4)],
        [sequence(3)],
    ),
    "one union twice": (ODD_FLUX, [UNION, Use("union", strength=0.4)], [patch(3)]),
    "one word": (ODD_FLUX.but(negative_tokens=1), [Use("union")], [sequence(3)]),
    "unbatched": (with_reference(ODD_FLUX), [UNION], [CFG]),
    "batch and cfg": (_BATCH, [UNION], [CFG, sequence(2)]),
    "batch parallel": (_BATCH, [UNION], [batch(2)]),
    "micro-batches": (with_reference(ODD_FLUX), [UNION], [sequence(ring=2, micro_batches=2)]),
    "offload": (FLUX.but(**_LORA), [Use("xlabs")], [sequence(2), offload(0)]),
    "one worker": (FLUX, [Use("xlabs")], []),
    "auto": (ODD_FLUX, [UNION], [STOCK, auto()]),
    "sd3": (SD3, [Use("sd3")], [sequence(3)]),
    "sd3 inpainting": (SD3, [Use("sd3 inpainting")], [patch(3)]),
    "sd35": (SD3.but(**_LORA), [Use("sd35")], [sequence(ring=3)]),
    "sd35 large": (SD3.but(**_LORA), [Use("sd35 large")], [sequence(3)]),
    "sd35 large, tp": (SD3, [Use("sd35 large")], [tp(3)]),
}


@full
@pytest.mark.parametrize("name", CASES)
def test_controlnets_in_the_workers_equal_stock(server, name):
    plain, uses, split = CASES[name]
    check(server, plain, uses, *split)


@full
@pytest.mark.parametrize("kind", [kind for kind in controlnets.KINDS if "qwen" in kind])
def test_qwens_equal_stock(server, rank_pool, kind):
    rank_pool.close()  # Its width is forced, so it needs the RAM that idle ranks hold.
    plain = workflow_of("qwen-small", shape=(1, 16, 1, 7, 5), weight_dtype="fp8_e4m3fn")
    plain = plain.but(sampler=(("cfg", 1.0),))
    check(server, plain, [Use(kind, dtype="float8_e4m3fn")], sequence(2))


def test_another_packs_controlnet_stays_in_the_host_and_a_later_one_does_not(server):
    check(server, FLUX, [ADVANCED, UNION], sequence(ring=3), in_host=1)
    said = (
        "1 of 2 ControlNets run in ComfyUI, on one card, because there is no policy for a Advanced"
    )
    assert said in server.log()


@full
def test_one_whose_residuals_the_host_reads_stays_there_too(server):
    check(server, FLUX, [UNION, ADVANCED], sequence(ring=3), in_host=2)
    assert "Apply that one first" in server.log()


@full
def test_a_union_type_that_the_network_lacks_gets_comfyuis_own_error(server):
    lacking = Use("union", through=(("SetUnionControlNetType", (("type", "tile"),)),))
    with pytest.raises(PromptFailed, match="index out of range"):
        server.sample(guided(server, ODD_FLUX, lacking), sequence(2))
    assert "one lacks the type that is set" in server.log()


@full
def test_stale_keys_and_a_cache_serve_a_controlnet(server):
    plain = ODD_FLUX.but(sampler=(("steps", 10), ("cfg", 1.0), ("denoise", 0.3)))
    workflow = guided(server, plain, UNION)
    latent = server.sample(workflow, patch(2, "displaced", warmup=0), cache("taylorseer"))
    (report, _), log = server.last_reports(), server.log()
    assert report["stale"] > 0 and report["skipped"] > 0 and IN_THE_HOST not in log
    effect = relative_error(server.stock(plain), server.stock(workflow))
    assert relative_error(latent, server.stock(workflow)) < effect / 4
