"""The nodes' `compression`: each codec is applied, labelled, and close to stock."""

import pytest

from comfy_server import PromptFailed
from support import features
from support.compression import compressed
from support.feature_caches import FLUX, METHODS, small_steps, steps
from support.tolerance import TOLERANCE, relative_error
from support.workflows import (
    CFG,
    Workflow,
    auto,
    patch,
    patch_sampler,
    sequence,
    workflow_of,
)

full = pytest.mark.full
SHORT = FLUX.but(**steps(3))
RESIDUAL_RING = compressed(sequence(ring=2), "residual")


def in_small_steps(workflow):
    """A random model's features otherwise change entirely at each step, unlike a trained one's."""
    return workflow.but(model=lambda g, m: small_steps(g, workflow.model(g, m)), **steps(4))


def last_bytes(server):
    traffic = server.last_reports()[0]["traffic"]
    last = traffic.get("stale") or traffic["exact"]
    return last["blocking_bytes"] + last["background_bytes"]


@pytest.mark.parametrize(
    ("workflow", "node"),
    [
        pytest.param(SHORT, sequence(ring=2), id="ring"),
        pytest.param(SHORT, sequence(3), id="ulysses", marks=full),
        pytest.param(SHORT, patch(2, "displaced", 0), id="displaced", marks=full),
        pytest.param(in_small_steps(Workflow()), patch_sampler(2), id="sampler", marks=full),
    ],
)
def test_each_codec_is_applied_and_labelled(server, workflow, node):
    plain = server.sample(workflow, node)
    sizes = [last_bytes(server)]
    for name, most in (("8bit", 0.005), ("4bit", 0.05), ("residual", 0.05)):
        latent = server.sample(workflow, compressed(node, name))
        assert 0 < relative_error(latent, plain) < most
        sizes.append(last_bytes(server))
        run = server.status()["run"]
        assert run["exact"] is False and f"{name} compression (approximate)" in run["plan"]
        assert run["verified"]  # The proof runs without the codec, or it would fail.
    assert sizes == sorted(set(sizes), reverse=True) and "compressed and" in server.log()
    assert relative_error(latent, server.stock(workflow)) < 0.05
    assert relative_error(server.sample(workflow, compressed(node, "residual")), latent) == 0


@full
def test_eight_bit_is_8bit_and_excludes_the_others(server):
    name, inputs = sequence(2)
    node = (name, inputs | {"eight_bit": True})
    latent = server.sample(SHORT, compressed(sequence(2), "8bit"))
    for same in (node, compressed(node, "8bit")):
        assert relative_error(server.sample(SHORT, same), latent) == 0
    # A later node replaces an earlier one's choice, by whichever input that was made.
    server.sample(SHORT, node, compressed(sequence(2), "4bit"))
    assert "4bit" in server.status()["run"]["plan"]
    with pytest.raises(PromptFailed, match=r"eight_bit is on.*'4bit'. Turn eight_bit off"):
        server.sample(SHORT, compressed(node, "4bit"))
    with pytest.raises(PromptFailed, match=r"'4-bit' not in .*'4bit'"):
        server.sample(SHORT, compressed(sequence(2), "4-bit"))


def test_under_cfg_parallel_alone_it_says_that_it_has_no_effect(server):
    for runs in (1, 2):  # For the second run, ComfyUI has the Set nodes' results in its cache.
        assert server.error(SHORT, CFG, compressed(sequence(), "4bit")) < TOLERANCE
        run, said = server.status()["run"], "compression 4bit has no effect"
        assert run["exact"] and run["warning"].count(said) == 1 and server.log().count(said) == runs


@full
def test_a_codec_lasts_as_long_as_its_split(server):
    server.sample(SHORT, RESIDUAL_RING, patch(1))
    assert "residual" in server.status()["run"]["plan"]
    assert server.error(SHORT, RESIDUAL_RING, sequence(), sequence(2)) < TOLERANCE
    assert server.error(SHORT, RESIDUAL_RING, sequence(), auto()) < TOLERANCE


def test_bases_that_do_not_fit_are_refused_before_the_first_step(server, limit):
    limit(5e8)
    with pytest.raises(PromptFailed, match=r"residual keeps a base .* Use compression 4bit"):
        server.sample(workflow_of("flux-small", shape=(1, 16, 500, 500)), RESIDUAL_RING)


@full
@pytest.mark.parametrize(
    ("workflow", "split"),
    [
        *(pytest.param(FLUX, [node], id=name) for name, node in METHODS.items()),
        *(pytest.param(FLUX.but(**steps(4, name)), [], id=name) for name in ("heun", "dpm_2")),
        pytest.param(FLUX.but(negative_tokens=5), [CFG], id="cfg"),
        *(
            pytest.param(in_small_steps(features.TRANSFORMER[name]), [], id=name)
            for name in ("flux controlnet", "skipped layers, flux", "context windows")
        ),
        *(
            pytest.param(in_small_steps(features.UNET[name]), [patch(2, "displaced", 1)], id=name)
            for name in ("controlnets in turn", "deep shrink", "pag", "area")
        ),
    ],
)
def test_residual_stays_close_beside_other_features(server, workflow, split):
    features.provide_files(server)
    server.needs_nodes_of(workflow)
    *others, node = split if workflow.family == "sd15-small" else [*split, sequence(ring=2)]
    plain = server.sample(workflow, *others, node)
    latent = server.sample(workflow, *others, compressed(node, "residual"))
    assert 0 < relative_error(latent, plain) < 0.05
