"""What a verdict is kept by, what can never pass a proof, and what messages may advise."""

import ast
import re

import pytest
import torch
from torch import nn

from environment import ROOT
from parallel_core.comfyui.on_demand import loading_on_use
from parallel_core.proof.passes import run_rounding, run_whole
from parallel_core.proof.proof_inputs import kind_of_call
from parallel_core.proof.verdict import Verdict, judge
from parallel_core.runtime.host.verdicts import VerdictFile
from support.proofs import Given
from support.tolerance import relative_error


@pytest.mark.parametrize("file", ["comfy/ldm/model.py", "nodes/remote_model/run.py"])
def test_a_verdict_holds_until_the_code_or_the_kernels_change(tmp_path, file):
    source = tmp_path / file
    source.parent.mkdir(parents=True)
    source.write_text("x = 1")

    def restarted(**flags):
        host = {"root": str(tmp_path), "flags": flags, "fast": []}
        return VerdictFile(tmp_path / "verdicts.json", host, tmp_path / "nodes")

    verdict = Verdict("failed", "by a lot")
    restarted().put(["a model"], "a plan", verdict, is_lasting=True)
    assert restarted().get(["a model"]) == verdict
    assert restarted().get(["another model"]) is None
    assert restarted(use_sage_attention=True).get(["a model"]) is None
    source.write_text("x = 2")
    assert restarted().get(["a model"]) is None


def test_a_kind_of_input_is_its_arguments_and_not_their_sizes():
    def kind(height=8, sigma=1.0, **more):
        options = {"sigmas": torch.tensor([sigma]), "uuids": [object()]}
        return kind_of_call(
            {"x": torch.zeros(1, 4, height, 8), "transformer_options": options, **more}
        )

    assert kind() == kind(height=64, sigma=0.5, control=None)
    references = [torch.zeros(1, 4, 2, 2)]
    others = [kind(), kind(refs=references), kind(refs=references, method="index")]
    assert len(set(others)) == 3
    assert kind(strength=0.5) == kind(strength=0.7) != kind(strength=1.0)


class _Stack(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.gain, self.blocks = gain, nn.ModuleList(_Layer() for _ in range(6))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x * self.gain


class _Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.is_windowed = nn.Linear(8, 8), False

    def forward(self, x):
        return x + self.linear(x)


@pytest.mark.parametrize(("gain", "cause"), [(0.0, "is zero"), (torch.nan, "is not finite")])
def test_an_output_that_any_split_would_equal_proves_nothing(gain, cause):
    assert cause in run_whole(Given(_Stack(gain)), {"x": torch.randn(1, 9, 8)})


@torch.inference_mode()
def test_one_block_of_each_kind_runs_and_the_random_state_stays():
    model, inputs = _Stack(), {"x": torch.randn(1, 9, 8)}
    model.blocks[2].is_windowed = True
    model.blocks[3].linear.forward = lambda x: torch.rand_like(x)
    state = torch.get_rng_state()
    reference = run_whole(Given(model), inputs)
    assert list(reference["shortcuts"]) == ["0.blocks.1", "0.blocks.4"]
    assert torch.equal(torch.get_rng_state(), state)
    not_finite = {"output": [reference["output"][0] * torch.nan], "distances": {}}
    assert judge(reference, [not_finite], 1e-4, lambda: "memory ran out").outcome == "failed"


@torch.inference_mode()
def test_a_block_with_another_window_runs_and_one_with_another_index_does_not():
    model = _Stack()
    for index, block in enumerate(model.blocks):
        block.index, block.window = index, 3 if index == 2 else 0
    reference = run_whole(Given(model), {"x": torch.randn(1, 9, 8)})
    assert list(reference["shortcuts"]) == ["0.blocks.1", "0.blocks.3", "0.blocks.4"]


class _Quantising(nn.Linear):
    """It rounds its input to a grid that depends on the whole input, as an int8 kernel does."""

    def forward(self, x):
        step = x.abs().max() / 20
        return super().forward((x / step).round() * step)


@torch.inference_mode()
def test_the_limit_follows_how_coarsely_the_model_itself_rounds():
    model, inputs = _Stack(), {"x": torch.randn(2, 40, 8) * torch.tensor([1, 0.7])[:, None, None]}
    for block in model.blocks:
        block.linear = _Quantising(8, 8)
    reference = run_whole(Given(model), inputs, [{"x": x[None]} for x in inputs["x"]])
    in_parts, kept = reference["in_parts"], (reference["activations"], reference["shortcuts"])
    assert relative_error(in_parts["output"][0], reference["output"][0]) > 0.01

    def outcome(measured):
        return judge(reference, [measured], 1e-4, lambda: run_rounding(Given(model), inputs, *kept))

    assert outcome(in_parts).outcome == "verified"
    assert outcome(in_parts | {"output": [in_parts["output"][0].flip(0)]}).outcome == "failed"


class _Int8(nn.Linear):
    """It rounds each token by its largest channel. Tensor parallel does so in each of `shards`."""

    quant_format, shards = "int8_tensorwise", 1

    def forward(self, x):
        parts = x.unflatten(-1, (self.shards, -1))
        step = parts.abs().amax(-1, keepdim=True) / 127
        return super().forward(((parts / step).round() * step).flatten(-2))


def linear_input_act(linear, x):
    """Like ComfyUI's function of this name, it goes round the forward of an int8 layer."""
    return linear(x) if linear.weight is None else type(linear).forward(linear, x)


class _Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = _Int8(256, 64, bias=False)

    def forward(self, x):
        return linear_input_act(self.linear, x)


@torch.inference_mode()
def test_a_trained_models_outlier_raises_no_false_alarm_in_int8():
    model, inputs = _Fused(), {"x": torch.randn(1, 40, 256)}
    inputs["x"][..., 3] = 1000
    model.linear.weight[:, 3] /= 4
    reference = run_whole(Given(model), inputs)
    rounded = run_rounding(Given(model), inputs, reference["activations"], reference["shortcuts"])
    model.linear.shards = 2
    split = model(**inputs)
    assert relative_error(split, reference["output"][0]) > 0.03

    def outcome(output):
        return judge(reference, [{"output": [output], "distances": {}}], 1e-4, lambda: rounded)

    assert outcome(split).outcome == "verified"
    assert outcome(split.flip(2)).outcome == "failed"


def test_whole_weights_are_held_for_one_layer_at_a_time():
    layers, loads = [nn.Linear(2, 2), nn.Linear(2, 2)], []
    placed = [layer.weight for layer in layers]

    def loader(index):
        return lambda: loads.append(index) or torch.full((4, 2), float(index))

    with loading_on_use({(layer, "weight"): loader(n) for n, layer in enumerate(layers)}):
        assert [int(layers[index].weight[3, 0]) for index in (0, 0, 1, 0)] == [0, 0, 1, 0]
    assert loads == [0, 1, 0]
    assert all(layer.weight is weight for layer, weight in zip(layers, placed, strict=True))


def test_no_message_advises_cfg_parallel():
    """Most are raised where the run's CFG is not known. Auto finds CFG parallel where it helps."""
    advice = re.compile(r"\b([Uu]se|prefer|only|keep|Set|or)\b[^.]*\bCFG( [Pp]arallel| or |,| and)")
    found = []
    for file in [*ROOT.glob("parallel_core/**/*.py"), *ROOT.glob("nodes/remote_model/*.py")]:
        nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = (n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings)
        found += [text for text in texts if isinstance(text, str) and advice.search(text)]
    assert found == []
