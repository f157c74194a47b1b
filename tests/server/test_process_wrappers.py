"""What Distri wraps or reads for the whole process gets along with other packs' doings there."""

import pytest

from support.features import with_node
from support.workflows import sequence, workflow_of

pytestmark = pytest.mark.keeps_models


def test_a_later_packs_wrapper_of_the_queues_flags_is_called(server):
    assert server.request("/testing/wrap_get_flags", {})


def test_foreign_entries_in_the_history_are_passed_over(server):
    started = ["execution_start", {"timestamp": 1e15}]
    server.probe("WorkerState")
    try:
        for entry in [
            {"status": {"messages": ["done"]}, "prompt": [0, "id", {}, {}, []]},
            {"status": {"messages": [started]}},
            {"status": "success"},
        ]:
            server.request("/testing/history_entry", entry)
            assert server.status()["last_prompt"]["distri"] == "unused"
    finally:
        server.request("/history", {"delete": ["another pack's"]})


@pytest.mark.full
def test_a_faulty_message_in_the_log_ends_no_run(server):
    server.sample(workflow_of("wan-small", model=with_node("LogsFaultyMessage")), sequence(2))
    assert "A pack has %(count)d faults" in server.status()["run"]["warning"]
