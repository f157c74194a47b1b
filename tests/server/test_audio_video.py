"""MiniMax H3 and LTX through a real ComfyUI: each split against stock, video and audio both."""

import pytest

import random_models
from families import FAMILIES
from parallel_core.plan import split
from support.audio_video import AV_WORKFLOWS, TOKENS
from support.feature_caches import METHODS, small_steps
from support.features import with_node
from support.tolerance import TOLERANCE, relative_error
from support.workflows import CFG, STOCK, offload, patch, sequence, tp, workflow_of

full = pytest.mark.full
MINIMAX, LTX = "minimax, keyframes", "ltx 2.3, image"


def cases(*subset):
    return [pytest.param(name, marks=[] if name in subset else [full]) for name in AV_WORKFLOWS]


def received_bytes(name, ulysses, ring):
    """Return what each rank receives in a call, if it holds its share of the tokens and no more."""
    family, tokens, ranks = FAMILIES[AV_WORKFLOWS[name].family], TOKENS[name], ulysses * ring
    config, shares = family.config, [len(share) for share in split(tokens, ranks)]
    inner = config["num_attention_heads"] * config.get("attention_head_dim", 128)
    gathered = (ranks - 1) * max(shares) * config.get("hidden_size", inner)
    side = 0
    if heads := config.get("audio_num_attention_heads"):
        audio = family.audio[1] + 3 * ("reference audio" in name)
        side = (ranks - 1) * audio * heads * (config["audio_attention_head_dim"] + 1)

    def attention(own):
        others = tokens - own
        return 2 * others * inner if ring > 1 else (3 * others + own) * inner // 2

    return [4 * (config["num_layers"] * (attention(own) + side) + gathered) for own in shares]


def check_tokens(server, name, ulysses=1, ring=1):
    assert server.error(AV_WORKFLOWS[name], STOCK, sequence(ulysses, ring)) < TOLERANCE
    received = [report["traffic"]["exact"]["blocking_bytes"] for report in server.last_reports()]
    assert received == received_bytes(name, ulysses, ring)
    assert server.status()["run"]["verified"] is True


@pytest.mark.parametrize("name", cases(MINIMAX, LTX))
def test_ulysses_equals_stock_on_half_the_tokens(server, name):
    check_tokens(server, name, ulysses=2)


@pytest.mark.parametrize("name", cases("minimax", "ltx 2.3"))
def test_tensor_parallel_equals_stock_on_a_share_of_the_weights(server, name):
    workflow = AV_WORKFLOWS[name]
    assert server.error(workflow, STOCK, tp(2)) < TOLERANCE
    network = random_models.build(workflow.family)
    blocks = getattr(network, "blocks", None) or network.transformer_blocks
    whole, stacked = (4 * sum(w.numel() for w in part.parameters()) for part in (network, blocks))
    held = [report["memory"]["held"] for report in server.last_reports()]
    assert len(held) == 2 and max(held) < whole - 0.47 * stacked
    assert server.status()["run"]["verified"] is True


@pytest.mark.parametrize("name", cases("ltx 2.3, guide"))
def test_ring_equals_stock_on_a_third_of_the_tokens(server, name):
    check_tokens(server, name, ring=3)


@full
@pytest.mark.parametrize("name", [name for name in AV_WORKFLOWS if "," in name])
def test_what_a_workflow_adds_changes_the_result(server, name):
    workflow = AV_WORKFLOWS[name]
    plain = workflow_of(workflow.family, shape=workflow.shape, sampler=workflow.sampler)
    ours, theirs = (server.stock(each) for each in (workflow, plain))
    ours, theirs = (latent[0] if isinstance(latent, tuple) else latent for latent in (ours, theirs))
    # A guide's frame is added after the others.
    assert relative_error(ours[:, :, : theirs.shape[2]], theirs) > 10 * TOLERANCE


@full
@pytest.mark.parametrize("name", ["minimax, references", "ltxv, guide", "ltx 2.3, guide"])
@pytest.mark.parametrize(
    "nodes",
    [[patch(2)], [sequence(2), offload(0)], [CFG], [CFG, sequence(2)], [tp(2), sequence(2)]],
    ids=["patch", "offload", "cfg", "cfg and ulysses", "tp and ulysses"],
)
def test_other_techniques_with_a_lora(server, name, nodes):
    workflow = AV_WORKFLOWS[name].but(lora=0.8, sampler=(("cfg", 3.0 if CFG in nodes else 1.0),))
    assert server.error(workflow, *nodes) < TOLERANCE
    reports = server.last_reports()
    assert len(reports) >= 2 and [report["exact"] for report in reports] == [2] * len(reports)
    assert all(("streamed_bytes" in report) == (offload(0) in nodes) for report in reports)


@full
@pytest.mark.parametrize("name", [MINIMAX, LTX, "ltxv"])
@pytest.mark.parametrize("method", METHODS)
def test_caches_skip_under_a_split_as_on_one_worker(server, name, method):
    sampler = (("cfg", 1.0), ("steps", 9), ("scheduler", "simple"))
    workflow = AV_WORKFLOWS[name].but(model=small_steps, sampler=sampler)
    alone = server.sample(workflow, METHODS[method])
    (expected,) = (report["skipped_steps"] for report in server.last_reports())
    assert expected
    assert relative_error(alone, server.stock(workflow)) > TOLERANCE
    for node in (sequence(2), tp(2)):
        assert relative_error(server.sample(workflow, METHODS[method], node), alone) < TOLERANCE
        assert [report["skipped_steps"] for report in server.last_reports()] == [expected] * 2


@full
@pytest.mark.parametrize("name", [MINIMAX, LTX, "ltxv"])
def test_a_model_patch_in_a_blocks_place(server, name):
    window = {"start_percent": 0.0, "end_percent": 1.0, "rescaling_scale": 0.0}
    layers = {"double_layers": "1", "single_layers": "", "scale": 2.0}
    workflow = AV_WORKFLOWS[name].but(model=with_node("SkipLayerGuidanceDiT", **layers, **window))
    assert server.error(workflow, sequence(2)) < TOLERANCE
    assert [(report["exact"], report["unsplit"]) for report in server.last_reports()] == [
        (4, 0)
    ] * 2


@full
def test_minimaxs_own_shifts_reach_the_workers(server):
    shifted = with_node("MiniMaxH3SigmaShift", shift_video=5.0, shift_audio=1.5)
    assert server.error(AV_WORKFLOWS["minimax"].but(model=shifted), sequence(2)) < TOLERANCE
