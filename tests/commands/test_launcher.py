"""The command's ranks are ordinary workers, which run one function as `torchrun` would."""

import psutil
import pytest

from environment import ROOT
from parallel_core.cli.launcher import RankError, run_on_ranks
from support.launched import add_ranks

pytestmark = pytest.mark.windows


@pytest.fixture(autouse=True)
def importable_and_leaving_no_process(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def test_ranks_form_one_world_and_only_the_first_is_heard(capfd):
    assert run_on_ranks(add_ranks, ["cpu"] * 3) == ("cpu", 6.0, False)
    assert [line for line in capfd.readouterr().err.splitlines() if "speaks" in line] == [
        "rank 0 speaks"
    ]


def test_one_ranks_refusal_ends_the_rank_that_waits_for_it():
    with pytest.raises(RankError) as error:
        run_on_ranks(add_ranks, ["cpu"] * 2, refusing_rank=1)
    assert str(error.value) == "Worker 1 on cpu failed: This input will not do. Give another."
