"""The codecs on a GPU: the CPU's values, and the same when replayed."""

import pytest
import torch

from support.compression import Link, compressed
from support.feature_caches import FLUX
from support.gpu import on_gpus, replays
from support.tolerance import TOLERANCE, relative_error
from support.workflows import patch, sequence

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["8bit", "4bit", "residual"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("head_size", [7, 128])
def test_a_cpu_decodes_what_a_gpu_has_encoded_to_the_same_bits(name, dtype, head_size):
    on_gpu, on_cpu = Link(name, head_size), Link(name, head_size)
    values = torch.randn(301 * head_size)
    for _ in range(4):
        values += 0.1 * torch.randn_like(values)
        sent = values.to("cuda", dtype)
        encoded = on_gpu.send(sent)
        back = on_gpu.receive(encoded, torch.empty_like(sent)).cpu()
        assert torch.equal(on_cpu.receive(encoded.cpu(), torch.empty_like(back)), back)
        assert (back - values).std() < (0.01 if name == "8bit" else 0.15)


@pytest.mark.parametrize("name", ["4bit", "residual"])
@pytest.mark.parametrize("node", [sequence(2), sequence(ring=2), patch(2, "displaced", 1)], ids=str)
def test_compression_replays(fast, eager, name, node):
    split = (on_gpus(2), compressed(node, name))
    latent = fast.sample(FLUX, *split)
    assert min(replays(fast)) > 2
    assert relative_error(latent, eager.sample(FLUX, *split)) < TOLERANCE
    assert relative_error(latent, fast.stock(FLUX)) < 0.05
