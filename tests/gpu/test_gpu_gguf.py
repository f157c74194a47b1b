"""GGUF on a GPU: the package's values, and calls that replay with their LoRAs."""

import pytest
import torch

from parallel_core.comfyui.gguf.blocks import TYPES, dequantise
from support.gguf_models import QUANTISED_TYPES, decoded, encoded, gguf_pair
from support.gpu import on_gpus, replays
from support.tolerance import TOLERANCE, relative_error
from support.workflows import sequence, tp, workflow_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", QUANTISED_TYPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_gpu_dequantises_as_the_package_does(kind, dtype):
    data = encoded(torch.randn(7, 768), kind)
    blocks = torch.from_numpy(data).view(-1, TYPES[kind].nbytes).cuda()
    values = dequantise(blocks, kind, dtype).view(7, 768)
    assert torch.equal(values.cpu(), decoded(data, kind).to(dtype))


@pytest.mark.parametrize(("count", "split"), [(1, []), (2, [sequence(2)]), (2, [tp(2)])])
def test_a_gguf_model_replays_with_each_lora(unpaged, count, split):
    for lora in (None, 0.8, -0.5):
        workflow = workflow_of("flux-small", lora=lora, sampler=(("steps", 6),))
        quantised, dequantised = gguf_pair(unpaged, workflow, "Q4_K")
        latent = unpaged.sample(quantised, on_gpus(count), *split)
        assert min(replays(unpaged)) > 2
        assert relative_error(latent, unpaged.stock(dequantised)) < TOLERANCE
