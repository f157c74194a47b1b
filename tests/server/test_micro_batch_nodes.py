"""`micro_batches` in the Set nodes, through a real ComfyUI: against stock, and with the rest."""

import pytest

from comfy_server import PromptFailed
from support.conditioning import WORKFLOWS
from support.features import skipping
from support.tolerance import TOLERANCE
from support.workflows import LARGE, offload, sequence, tp, workflow_of

full = pytest.mark.full
SPLITS = {
    "ring": lambda count: sequence(ring=3, micro_batches=count),
    "ulysses": lambda count: sequence(3, micro_batches=count),
    "tp": lambda count: tp(3, micro_batches=count),
}


def collectives(server):
    return [r["traffic"]["exact"]["blocking_collectives"] for r in server.state()["reports"]]


@pytest.mark.parametrize("split", ["ring", "tp"])
def test_streamed_flux_with_a_lora_equals_stock_in_more_and_smaller_transfers(server, split):
    workflow, counts = workflow_of("flux-small", lora=1.0), []
    for count in (1, 3):
        assert server.error(workflow, SPLITS[split](count), offload(0)) < TOLERANCE
        counts.append(collectives(server))
    assert all(one < three for one, three in zip(*counts, strict=True))
    assert "3 micro-batches" in server.status()["run"]["plan"]


@full
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", [n for n, w in WORKFLOWS.items() if w.family not in LARGE])
def test_family_equals_stock(server, name, split):
    assert server.error(WORKFLOWS[name], SPLITS[split](2)) < TOLERANCE
    assert "2 micro-batches" in server.status()["run"]["plan"]


@pytest.mark.parametrize("split", ["ring", pytest.param("tp", marks=full)])
def test_a_node_that_replaces_a_block_stands_between_queued_ones(server, split):
    workflow = skipping(workflow_of("flux-small"), "0")
    assert server.error(workflow, SPLITS[split](2)) < TOLERANCE
    assert "2 micro-batches" in server.status()["run"]["plan"]


@pytest.mark.parametrize("split", ["ring", pytest.param("tp", marks=full)])
def test_too_many_are_refused_by_name_for_a_video_with_audio_too(server, split):
    """Its latent is packed, so only a call shows its 6 tokens."""
    workflow = workflow_of("ltx23-small", shape=(1, 128, 1, 3, 2))
    with pytest.raises(PromptFailed, match=r"^KSampler: micro_batches is 7, but .* Use at most"):
        server.sample(workflow, SPLITS[split](7))
