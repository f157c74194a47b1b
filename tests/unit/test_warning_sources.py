"""Warnings that last beyond the run that has met their cause, and the list that shows them."""

import pytest

import random_models
from parallel_core import lasting_warnings
from parallel_core.comm.transport import GLOO, SHARED_MEMORY
from parallel_core.runtime.host.warning_list import MAX_LENGTH, WarningList
from parallel_core.runtime.host.worker_group import WorkerGroup
from workload import pack_module


class Owner:
    def __init__(self):
        self.cycle = self


def test_a_lasting_warning_is_repeated_while_its_owner_lives(caplog):
    kept, dropped, of_another_model = Owner(), Owner(), Owner()
    for _ in range(2):
        lasting_warnings.warn_while(kept, "kept")
    lasting_warnings.warn_while(dropped, "dropped")
    lasting_warnings.warn_while(of_another_model, "other")
    del dropped
    lasting_warnings.repeat(but_for=[of_another_model])
    assert [caplog.messages.count(text) for text in ("kept", "dropped", "other")] == [2, 1, 1]


def test_a_failed_transport_is_warned_of_again_with_its_cause(caplog):
    workers = WorkerGroup(None, None)
    workers.give_up(SHARED_MEMORY, ("cpu", "cpu"), "it has no room")
    workers.give_up(GLOO, ("cpu", "attic/cpu"), "that is another link")
    workers.warn_of_failed_transports(("cpu", "cpu"))
    (warning,) = caplog.messages
    assert "slower" in warning and f"{SHARED_MEMORY.name} has failed: it has no room" in warning


def test_a_warning_about_an_earlier_plan_says_so_unless_it_comes_again():
    warnings = WarningList()
    warnings.add("of the workflow")
    for text in ("of the ring", "of both plans", "of the workflow"):
        warnings.add(text, is_of_plan=True)
    warnings.give_up_plan("ring 2")
    assert not warnings.add("of both plans", is_of_plan=True)
    assert warnings.listed("CFG parallel") == [
        "Of the workflow.",
        "Of both plans.",
        "Before this run gave up ring 2: Of the ring.",
    ]
    assert "Of the ring." in warnings.listed("ring 2")  # New workers have taken the same plan.


def test_the_list_is_bounded():
    warnings = WarningList()
    for number in range(100):
        warnings.add(f"{number} {'long ' * 1000}")
    assert len(warnings.listed()) == 21 and max(map(len, warnings.listed())) == MAX_LENGTH


@pytest.mark.parametrize(
    ("chain", "expected"),
    [
        ([("TP", 2, 4), ("Sequence", 2, 0)], []),
        ([("TP", 2, 4), ("Sequence", 2, 4)], []),
        ([("TP", 2, 4), ("Sequence", 2, 2)], ['of "Sequence" (#1) counts, which is 2, and not']),
        ([("TP", 2, 4), ("TP", 3, 0)], ['overrides "TP" (#0), but for the micro_batches of']),
        ([("TP", 2, 0), ("TP", 2, 0), ("TP", 2, 0)], ['overrides "TP" (#0) and "TP" (#1). ']),
        ([("TP", 1, 4)], ["micro_batches has no effect"]),
        ([("TP", 1, 4), ("TP", 2, 4)], ['"TP" (#1) counts']),
    ],
)
def test_which_set_node_counts(chain, expected):
    random_models.import_comfy()
    module = pack_module("nodes.remote_model.set_node_warnings")
    nodes = [module.SetNode(str(i), kind, kind, *rest) for i, (kind, *rest) in enumerate(chain)]
    for warning, text in zip(module.warnings_of(nodes), expected, strict=True):
        assert text in warning
