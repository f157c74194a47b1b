"""Auto's fallback on a GPU, where ComfyUI really moves the host's weights."""

import pytest

from support import features
from support.features import with_node
from support.gpu import on_gpus
from support.tolerance import TOLERANCE
from support.workflows import FALLS_BACK, STOCK, auto, workflow_of

pytestmark = pytest.mark.gpu

WAN = workflow_of("wan-small", lora=0.8, sampler=(("steps", 4),))


@pytest.mark.parametrize("loader", [[], [STOCK]], ids=["ours", "stock"])
@pytest.mark.parametrize("plain", [WAN, features.hooked(WAN)], ids=["lora", "hook lora"])
def test_a_run_goes_on_in_comfyui_on_its_card(fast, plain, loader):
    workflow = plain.but(model=with_node("LateNoise", start=2, prompt=-1))
    split = [*loader, on_gpus(2), auto()]
    assert fast.error(workflow, FALLS_BACK, *split) < TOLERANCE
    assert fast.status()["run"]["plan"] == "stock ComfyUI"
    assert fast.error(WAN, *split) < TOLERANCE
