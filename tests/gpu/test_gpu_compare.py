"""The comparison on a GPU, where ComfyUI really moves the weights and torch counts the memory."""

import pytest
import torch

from support.comparing import compare
from support.gpu import on_gpus, replays
from support.tolerance import TOLERANCE
from support.workflows import STOCK, sequence, workflow_of

pytestmark = pytest.mark.gpu

WAN = workflow_of("wan-small", lora=0.8, sampler=(("steps", 6),))


@pytest.mark.parametrize("loader", [[], [STOCK]], ids=["ours", "stock"])
def test_both_sides_run_on_their_cards(fast, loader):
    split = [*loader, on_gpus(2), sequence(2)]
    latent = fast.sample(WAN, *split)
    result = compare(fast)
    assert result["stock_is"] == "resident" and result["difference"] < TOLERANCE
    weights = (fast.models / fast.file(WAN.family)).stat().st_size
    assert all(card["plan"] > weights for card in result["peak_memory"])
    assert result["peak_memory"][0]["stock"] > weights
    assert torch.equal(fast.sample(WAN, *split), latent)
    assert replays(fast) == {6}  # The comparison has left its graphs to the next run.
