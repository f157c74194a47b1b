"""GGUF models through a real ComfyUI. Each must equal stock on its dequantised weights."""

import pytest

from support.gguf_models import gguf_pair
from support.tolerance import TOLERANCE, relative_error
from support.workflows import sequence, workflow_of

full = pytest.mark.full
pytestmark = pytest.mark.keeps_models
FLUX = workflow_of("flux-small")
WITH_LORA = 2e-3


def error(server, workflow, kind, *split):
    quantised, dequantised = gguf_pair(server, workflow, kind)
    return relative_error(server.sample(quantised, *split), server.stock(dequantised))


def held(server):
    return [report["memory"]["held"] for report in server.last_reports()]


def file_bytes(server, workflow, kind):
    return (server.models / gguf_pair(server, workflow, kind)[0].file).stat().st_size


@pytest.mark.parametrize(
    ("kind", "split"),
    [
        ("Q8_0", []),
        ("Q4_K", [sequence(2)]),
        pytest.param("Q4_K", [], marks=full),
        pytest.param("Q8_0", [sequence(2)], marks=full),
    ],
)
def test_flux_equals_stock_and_stays_quantised(server, kind, split):
    size = file_bytes(server, FLUX, kind)
    lora_bytes = (server.models / "loras" / server.lora(FLUX.family)).stat().st_size
    assert error(server, FLUX, kind, *split) < TOLERANCE
    plain = held(server)
    assert plain == pytest.approx([size] * (len(split) + 1), rel=0.01)
    for strength in (0.8, -0.5):
        assert error(server, FLUX.but(lora=strength), kind, *split) < WITH_LORA
        assert held(server) == pytest.approx([own + lora_bytes for own in plain], rel=0.002)
    assert error(server, FLUX, kind, *split) < TOLERANCE
    assert held(server) == plain
    dequantised = gguf_pair(server, FLUX, kind)[1]
    assert relative_error(server.stock(dequantised.but(lora=0.8)), server.stock(dequantised)) > 0.05
