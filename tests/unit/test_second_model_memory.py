"""A second model is whole on every rank, and so counts in full under any plan."""

import pytest

import random_models
from parallel_core import Plan
from parallel_core.engine.model_plan import ModelPlan
from parallel_core.planning.controlnets import ControlNetSize, with_controlnets
from parallel_core.planning.memory import Footprint, RankMemory


@pytest.mark.parametrize("plan", [Plan(tp=2), Plan(ulysses=2)], ids=["tp", "ulysses"])
def test_its_weights_and_all_tokens_count_on_each_rank(plan):
    network = random_models.build("wan-small")
    second = ControlNetSize(3000, 0, 0, is_second_model=True)
    plain = Footprint(activations=100)
    footprint = with_controlnets(plain, ModelPlan(network, plan), (1, 16, 3, 6, 4), [second])
    assert RankMemory(footprint, plan).need(1, 0).min_bytes == 3000 + 100
