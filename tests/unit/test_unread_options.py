"""What the model never reads stays in the host, so each step's call is the same plain data."""

import threading
from unittest import mock

import pytest
import torch

import random_models
from parallel_core import nested
from parallel_core.engine.cuda_graphs import GraphRunner
from parallel_core.engine.mode import ExecutionMode
from parallel_core.runtime.network import wire
from support.recorded_graphs import RecordedGraphs
from workload import pack_module


def test_a_samplers_changing_notes_cost_no_graph_and_can_cross_a_network():
    random_models.import_comfy()
    network, plan = random_models.build("wan-small"), pack_module("parallel_core.plan").Plan()
    model_plan = pack_module("parallel_core.engine.model_plan").ModelPlan(network, plan)
    builder = pack_module("nodes.remote_model.call_builder").CallBuilder(model_plan)
    graphs, replays = GraphRunner(RecordedGraphs(), bool), []
    for step in range(4):
        notes = {"guard": threading.Lock(), "stage": step, "history": torch.zeros(step + 1)}
        options = notes | {"cache_device": torch.device("cpu"), "rope_options": {"scale_x": 2.0}}
        inputs = {"x": torch.ones(1, 16, 1, 4, 4), "handle": object()}
        call = builder.build(
            mock.Mock(plan=plan, replacements=None), inputs | {"transformer_options": options}
        )
        assert call.serialized_patches is None
        arrived = wire.decode(list(map(bytearray, wire.encode(call.inputs))))
        assert nested.tree_spec(arrived) == {
            "x": ...,
            "transformer_options": {"rope_options": {"scale_x": 2.0}},
        }
        replays.append(graphs.run(lambda own: own["x"] + 1, arrived, ExecutionMode(), 0)[1])
    assert replays == [False, True, True, True]


@pytest.mark.parametrize(
    ("family", "option"),
    [
        ("sd15-small", "transformer_index"),
        ("sd3-small", "optimized_attention_override"),  # Only an imported file names it.
        ("ltxv-small", "patches_replace"),
    ],
)
def test_an_option_is_found_wherever_the_model_reads_it(family, option):
    random_models.import_comfy()
    with torch.device("meta"):
        network = random_models.build(family)
    assert option in pack_module("nodes.remote_model.read_names").names_read_by(network).options
