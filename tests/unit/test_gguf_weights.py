"""GGUF's types are dequantised as the `gguf` package does it, and the weight acts as its values."""

import gguf
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from parallel_core.comfyui.gguf.blocks import TYPES, dequantise
from parallel_core.comfyui.gguf.weight import GGUFWeight, Layout
from parallel_core.layers.tensor.shard_spec import ShardSpec
from support.gguf_models import QUANTISED_TYPES, decoded, encoded
from support.recorded_graphs import RecordedGraphs


def weight_and_values(kind="Q4_K", shape=(6, 512)):
    data = encoded(torch.randn(shape), kind)
    blocks = torch.from_numpy(data).view(-1, TYPES[kind].nbytes)
    return GGUFWeight(blocks, Layout(kind, shape), torch.float32), decoded(data, kind)


@pytest.mark.parametrize("kind", QUANTISED_TYPES)
@pytest.mark.parametrize("count", [1, 999])
def test_any_bytes_are_dequantised_as_the_package_does(kind, count):
    assert TYPES[kind][:2] == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    data = np.random.default_rng(1).integers(0, 256, (count, TYPES[kind].nbytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        expected = decoded(data, kind)
    finite = expected.isfinite()  # Random bytes make a few scales infinite.
    assert finite.float().mean() > 0.9
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        values = dequantise(torch.from_numpy(data), kind, dtype)
        assert torch.equal(values[finite], expected.to(dtype)[finite])


@pytest.mark.parametrize("kind", QUANTISED_TYPES)
def test_dequantising_neither_uploads_nor_reads(kind):
    blocks = torch.empty(8, TYPES[kind].nbytes, dtype=torch.uint8, device="meta")
    values, obstacle = RecordedGraphs().warm_up(lambda: dequantise(blocks, kind, torch.bfloat16))
    assert values.shape == (8, TYPES[kind].values)
    assert obstacle is None


@pytest.mark.parametrize("made_in", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("used_in", [torch.inference_mode, torch.no_grad])
def test_a_weight_computes_as_its_values_and_stays_quantised(made_in, used_in):
    with made_in():
        weight, values = weight_and_values()
    with used_in():
        x, weight = torch.randn(2, 3, 512), torch.nn.Parameter(weight, requires_grad=False)
        assert torch.equal(F.linear(x, weight), F.linear(x, values))
        assert torch.equal(weight[1:3].T, values[1:3].T)
        assert torch.equal(torch.empty_like(weight).copy_(weight), values)
        for copy in (weight.to(torch.bfloat16), weight.to(copy=True)):
            assert type(copy) is torch.Tensor
            assert torch.equal(copy, values.to(copy.dtype))
        for kept in (weight.to("meta"), weight.to("cpu", torch.float32), weight.clone()):
            assert (type(kept), kept.nbytes) == (GGUFWeight, 12 * 144)
        with pytest.raises(ValueError, match="writes into a weight of a GGUF model"):
            weight.data.copy_(values)


def test_a_weight_is_trimmed_after_it_is_dequantised():
    weight, values = weight_and_values()
    rows, columns = ShardSpec(0, (range(1, 4),), 6), ShardSpec(1, (range(7), range(300, 310)), 512)
    shard = GGUFWeight(weight.blocks, Layout("Q4_K", (6, 512), (rows, columns)), torch.float32)
    assert shard.shape == (3, 17)
    assert torch.equal(shard.dequantised(), columns.take(rows.take(values)))
