"""Transformers through a real ComfyUI: sequence, patch and CFG parallel against stock."""

import pytest
import torch

from comfy_server import PromptFailed
from support.conditioning import CONDITIONED, IMAGE, WORKFLOWS
from support.features import SD3, with_node
from support.tolerance import TOLERANCE, relative_error
from support.workflows import (
    CFG,
    LARGE,
    patch,
    patch_sampler,
    sequence,
    tp,
    workflow_of,
)

full = pytest.mark.full


# Those of one size are neighbours, so that workers keep the model open.
SPLITS = {
    "ulysses 2": (2, sequence(2)),
    "ring 2": (2, sequence(ring=2)),
    "ulysses 3": (3, sequence(3)),
    "ring 3": (3, sequence(ring=3)),
    "patch 3": (3, patch_sampler(3)),
    "hybrid": (4, sequence(2, 2)),
}


def check_split(server, workflow, workers, *split):
    assert server.error(workflow, *split) < TOLERANCE
    reports = server.state()["reports"]
    has_received = [report["traffic"]["exact"]["blocking_bytes"] > 0 for report in reports]
    assert has_received == [True] * workers


def matrix():
    """The subset takes each workflow once. Tiny models test the large families' policies."""
    for index, (name, workflow) in enumerate(WORKFLOWS.items()):
        for split in SPLITS:
            in_subset = workflow.family not in LARGE and split == list(SPLITS)[2 + index % 3]
            yield pytest.param(
                name, split, marks=[] if in_subset and name not in CONDITIONED else [full]
            )


@pytest.mark.parametrize(("name", "split"), list(matrix()))
def test_family_equals_stock(server, rank_pool, name, split):
    if WORKFLOWS[name].family in LARGE:
        rank_pool.close()  # four workers of these need the RAM that idle ranks hold
    check_split(server, WORKFLOWS[name], *SPLITS[split])


@full
@pytest.mark.parametrize("name", [name for name in WORKFLOWS if "," in name or "1.5" in name])
def test_what_a_workflow_adds_changes_the_picture(server, name):
    workflow = WORKFLOWS[name]
    plain = workflow_of(
        workflow.family, shape=workflow.shape, sampler=workflow.sampler, lora=workflow.lora
    )
    plain = plain.but(negative_tokens=workflow.negative_tokens)
    assert relative_error(server.stock(workflow), server.stock(plain)) > 10 * TOLERANCE


@pytest.mark.parametrize("second", [tp(2), CFG], ids=["tp", "cfg"])
@pytest.mark.parametrize(
    "first",
    [sequence(2), *(pytest.param(s, marks=full) for s in (sequence(ring=2), patch(2)))],
    ids=["ulysses", "ring", "patch"],
)
@pytest.mark.parametrize(
    "name", ["flux, reference", pytest.param("wan 2.2, time by frame", marks=full)]
)
def test_pairs_of_strategies(server, name, first, second):
    check_split(server, WORKFLOWS[name], 4, first, second)
    assert server.calls() == [(2, 0)] * 4


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "hunyuan, mask" else [full])
        for name in WORKFLOWS
        if name not in ("flux, mask", "pixart alpha", "sd3")
    ],
)
def test_cfg_parallel_with_prompts_of_two_lengths(server, name):
    workflow = WORKFLOWS[name].but(negative_tokens=12, sampler=(("steps", 1),))
    assert server.error(workflow, CFG) < TOLERANCE
    assert server.calls() == [(1, 0)] * 2
    assert server.state()["rounds"] == 1  # both halves worked at once


@full
def test_a_cache_in_the_host_skips_the_same_steps_under_cfg_parallel(server):
    def cached(graph, model):
        window = {"start_percent": 0.0, "end_percent": 1.0, "verbose": False}
        return graph.add("EasyCache", model=model, reuse_threshold=0.9, **window)

    workflow = WORKFLOWS["wan"].but(negative_tokens=12, sampler=(("steps", 8),), model=cached)
    assert server.error(workflow, CFG) < TOLERANCE
    first, second = server.calls()
    assert first == second < (8, 0)


@pytest.mark.parametrize("name", ["pixart sigma", pytest.param("flux, reference", marks=full)])
def test_stale_keys_warm_up_and_start_afresh(server, name):
    workflow = WORKFLOWS[name].but(sampler=(("steps", 4), ("denoise", 0.4)), negative_tokens=13)
    first = server.sample(workflow, patch_sampler(2, "displaced", warmup=1))
    calls = server.calls()
    assert calls[0][0] == calls[0][1] > 0
    assert relative_error(first, server.stock(workflow)) > TOLERANCE
    assert torch.equal(server.sample(workflow, patch(2, "distrifusion", warmup=1)), first)
    assert relative_error(server.sample(workflow, CFG, patch(2, "displaced", 1)), first) < TOLERANCE
    assert server.calls() == [(2, 2)] * 4


@full
def test_a_controlnets_residuals_are_cut_by_token_from_the_second_step_on(server):
    """They stop short of the reference image, and the last block's is added to all tokens."""
    plain = WORKFLOWS["flux, reference"].but(lora=None)
    workflow = plain.but(model=with_node("WithResiduals", tokens=35, width=512))
    check_split(server, workflow, 3, sequence(3))
    assert relative_error(server.stock(workflow), server.stock(plain)) > 0.01


def test_more_ranks_than_heads(server):
    check_split(server, WORKFLOWS["hunyuan, mask"], 4, sequence(4))
    assert "there are 3, so this runs as Ulysses 2 with ring 2" in server.log()


def test_another_packs_attention_override(server):
    def nearby(locked):
        return lambda graph, model: graph.add("NearbyAttention", model=model, locked=locked)

    plain = workflow_of("flux-small", **IMAGE)
    workflow = plain.but(model=nearby(False))
    check_split(server, workflow, 3, sequence(3))
    assert relative_error(server.stock(workflow), server.stock(plain)) > 0.01
    with pytest.raises(PromptFailed, match=r"override of NearbyAttention would see only.*Ulysses"):
        server.sample(workflow, sequence(ring=3))
    with pytest.raises(PromptFailed, match="override of NearbyAttention, which cannot be pickled"):
        server.sample(plain.but(model=nearby(True)), sequence(3))


@full
def test_eight_bit_is_opt_in_and_labelled(server):
    name, inputs = sequence(2)
    latent = server.sample(SD3, (name, inputs | {"eight_bit": True}))
    assert server.status()["run"]["exact"] is False
    assert TOLERANCE < relative_error(latent, server.stock(SD3)) < 0.05
