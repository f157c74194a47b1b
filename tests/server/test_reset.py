"""What one test leaves in the shared server is gone before the next."""

import pytest

from comfy_server import PromptFailed
from support.workflows import devices, sequence, workflow_of

WAN = workflow_of("wan-small")


@pytest.mark.older
@pytest.mark.quick
def test_a_reset_leaves_idle_workers_and_nothing_else(server, limit):
    graph = server.graph(WAN, [sequence(2)])
    expected, pids = server.latent(graph), server.state(graph)["pids"]
    with pytest.raises(PromptFailed, match="nonsense"):
        server.sample(WAN, sequence(2), devices("cpu, nonsense"))
    assert all(server.state(graph)["workers_hold"]) and server.status()["last_error"]
    limit(1)
    server.reset()

    status, state = server.status(), server.state()
    assert (status["run"], status["last_error"], state["reports"]) == (None, None, [])
    assert (status["runs"], status["last_prompt"]) == ([], None)
    assert state["pids"] == pids and not any(state["workers_hold"]) and state["loaded"] == []
    assert "opened" not in server.log()
    # The very same prompt runs again, which neither ComfyUI's cache nor the limit would allow.
    assert server.latent(graph).equal(expected)
    assert "Distri: opened" in server.log()
