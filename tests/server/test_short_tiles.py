"""A latent that is too small for the degree runs on fewer ranks."""

import pytest

from support.tolerance import TOLERANCE
from support.workflows import CFG, Workflow, devices, patch, patch_sampler, sequence, workflow_of

pytestmark = pytest.mark.keeps_models
full = pytest.mark.full
SD15, FLUX = Workflow(sampler=(("steps", 1),)), workflow_of("flux-small")


def tile(rows):
    return SD15.but(shape=(1, 4, rows, 3))


@pytest.mark.parametrize(
    ("workflow", "split", "plan", "ranks"),
    [
        pytest.param(tile(23), [patch_sampler(3)], "patch parallel 2", 2, marks=pytest.mark.quick),
        pytest.param(tile(7), [patch(2, "displaced")], "no split", 1, marks=full),
        pytest.param(tile(15), [CFG, patch(2)], "CFG parallel", 2, marks=full),
        pytest.param(
            tile(17), [devices("cpu, cpu, cpu", shares="2, 1, 1"), patch(3)], "patch", 2, marks=full
        ),
        (FLUX.but(shape=(1, 16, 3, 2)), [sequence(3)], "Ulysses 2", 2),
    ],
    ids=["bands", "one band", "beside cfg", "shares", "tokens"],
)
def test_a_short_tile_equals_stock_on_fewer_ranks(server, workflow, split, plan, ranks):
    assert server.error(workflow, *split) < TOLERANCE
    run, reports = server.status()["run"], server.last_reports()
    assert run["plan"].startswith(plan) and f"so this run takes {plan}" in run["warning"]
    assert [bool(report["exact"]) and not report["unsplit"] for report in reports] == [True] * ranks


@full
def test_the_next_tile_has_all_ranks_again(server):
    for rows, ranks in [(25, 3), (23, 2), (25, 3)]:
        assert server.error(tile(rows), patch(3)) < TOLERANCE
        assert len(server.last_reports()) == ranks
    assert "too short" not in (server.status()["run"]["warning"] or "")
