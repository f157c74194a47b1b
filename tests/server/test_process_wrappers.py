"""What Distri wraps or reads for the whole process gets along with other packs' doings there."""

import pytest
import torch
from safetensors.torch import save_file

from comfy_server import PromptFailed
from support.features import with_node
from support.workflows import LAST, STOCK, sequence, workflow_of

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


@pytest.mark.full
def test_a_stock_loras_error_is_not_taken_for_ours(server):
    (server.models / "loras").mkdir(exist_ok=True)
    weights = {"diffusion_model.blocks.0.self_attn.q.alpha": torch.ones(2)}
    save_file(weights, server.models / "loras" / "two alphas.safetensors")
    lora = with_node("LoraLoaderModelOnly", lora_name="two alphas.safetensors", strength_model=1.0)
    with pytest.raises(PromptFailed, match="LoraLoaderModelOnly"):
        server.sample(workflow_of("wan-small", model=lora), STOCK, LAST, sequence(2))
    status = server.status()
    assert (status["last_prompt"]["distri"], status["runs"]) == ("not_reached", [])
