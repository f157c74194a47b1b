"""Torch's flags as data, and what depends on them."""

from unittest import mock

import pytest
import torch

from parallel_core import torch_flags
from parallel_core.engine.cuda_graphs import GraphRunner
from parallel_core.engine.mode import ExecutionMode
from parallel_core.engine.sdpa_autotune import FastestAttention
from parallel_core.runtime.network import wire
from support.recorded_graphs import RecordedGraphs

CHANGES = [
    "backends.cuda.matmul.allow_fp16_accumulation = True",
    "backends.cuda.matmul.allow_tf32 = True",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'tf32'",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)",
    "backends.cudnn.allow_tf32 = False",
    "backends.cudnn.conv.fp32_precision = 'ieee'",
    "backends.cudnn.benchmark = True",
    "backends.cudnn.enabled = False",
    "backends.mkldnn.enabled = False",
    "backends.cuda.enable_flash_sdp(False)",
    "backends.cuda.enable_cudnn_sdp(False)",
    "set_float32_matmul_precision('medium')",
    "use_deterministic_algorithms(True)",
    "use_deterministic_algorithms(True, warn_only=True)",
    "set_autocast_enabled('cpu', True)",
]


@pytest.fixture(autouse=True)
def usual():
    flags = torch_flags.current()
    yield flags
    torch.backends.fp32_precision = "none"
    torch_flags.use(flags)


def test_every_listed_flag_exists(usual):
    assert usual.keys() == torch_flags._FLAGS.keys()


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_reaches_another_machine_and_is_undone(usual, change):
    exec(f"torch.{change}")
    changed = torch_flags.current()
    assert changed != usual
    torch.backends.fp32_precision = "none"  # No worker has this, so it travels as its effects.
    torch_flags.use(usual)
    assert torch_flags.current() == usual
    torch_flags.use(wire.decode(wire.encode(changed)))
    assert torch_flags.current() == changed


@pytest.mark.parametrize("flags", [{"hub.load": "x"}, {"cudnn.enabled": [False]}])
def test_only_listed_flags_with_plain_values_are_taken(usual, flags):
    with pytest.raises(ValueError, match="none of the flags that a worker takes"):
        torch_flags.use({"mkldnn.enabled": False} | flags)
    assert torch_flags.current() == usual


def test_a_graph_serves_only_the_flags_that_it_was_captured_with():
    graphs = GraphRunner(RecordedGraphs(), bool)

    def run_pass(inputs):
        return inputs["x"] * (2 if torch.backends.cuda.matmul.allow_fp16_accumulation else 1)

    found = []
    for is_on in (False, False, True, True, False, True):
        torch.backends.cuda.matmul.allow_fp16_accumulation = is_on
        output, replayed = graphs.run(run_pass, {"x": torch.ones(1)}, ExecutionMode(), 0)
        found.append((output.item(), replayed))
    assert found == [(1, False), (1, True), (2, False), (2, True), (1, True), (2, True)]


@pytest.mark.parametrize(
    "change", ["backends.cuda.enable_cudnn_sdp(False)", "use_deterministic_algorithms(True)"]
)
def test_attention_is_not_tuned_against_a_nodes_choice(change):
    timer, qkv = mock.Mock(return_value=1.0), torch.randn(3, 1, 2, 8, 4)
    FastestAttention(timer=timer)(torch.nn.functional.scaled_dot_product_attention, *qkv)
    assert timer.called
    timer.reset_mock()
    exec(f"torch.{change}")
    FastestAttention(timer=timer)(torch.nn.functional.scaled_dot_product_attention, *qkv)
    assert not timer.called
