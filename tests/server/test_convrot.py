"""MiniMax H3 in int8 ConvRot, the format of its templates, whose MLP is one fused kernel."""

import pytest

from support.quantised import check_convrot_minimax
from support.workflows import auto, devices, offload, sequence, tp

full = pytest.mark.full


def held(server):
    return [report["memory"]["held"] for report in server.last_reports()]


@pytest.mark.parametrize("lora", [pytest.param(None, marks=full), 0.8])
def test_tensor_parallel_cuts_on_the_rotation_groups(server, lora):
    """Of three groups of heads, 1.5 to a rank would be even."""
    check_convrot_minimax(server, lora=lora)
    (whole,) = held(server)
    check_convrot_minimax(server, tp(2), lora=lora)
    assert 0.5 * whole < max(held(server)) < 0.8 * whole


@full
@pytest.mark.parametrize("degree", [3, 4])
def test_tensor_parallel_on_as_many_ranks_as_groups_and_on_more(server, degree):
    check_convrot_minimax(server, tp(degree), lora=0.8)


@full
def test_tensor_parallel_in_unequal_shares(server):
    check_convrot_minimax(server, devices("cpu, cpu", shares="3, 7"), tp(2), lora=0.8)
    first, second = held(server)
    assert first < 0.8 * second


@full
@pytest.mark.parametrize(
    "split",
    [[sequence(2)], [sequence(2), offload(0)], [tp(2), offload(0)]],
    ids=["ulysses", "ulysses, streamed", "tp, streamed"],
)
def test_other_plans(server, split):
    check_convrot_minimax(server, *split, lora=0.8)
    assert server.status()["run"]["verified"]


@full
def test_the_planner_sees_through_the_fused_kernel(server):
    check_convrot_minimax(server, auto(), lora=0.8)
    assert "can only be guessed" not in server.log()
