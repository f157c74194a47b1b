"""TorchCompileModel compiles the workers' blocks."""

import shutil

import pytest

from support.features import SD3, with_node
from support.tolerance import TOLERANCE, relative_error
from support.workflows import LAST, STOCK, sequence

full = pytest.mark.full


@full
@pytest.mark.older
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_torch_compile_model_compiles_the_workers_blocks(server):
    compiled = SD3.but(model=with_node("TorchCompileModel", backend="inductor"))
    for order in ([], [STOCK, LAST]):
        latent = server.sample(compiled, *order, sequence(2))
        assert all(report["compiled"] > 0 for report in server.last_reports())
        assert relative_error(latent, server.stock(SD3)) < TOLERANCE
    server.sample(SD3, sequence(2))
    assert not any(report["compiled"] for report in server.last_reports())
