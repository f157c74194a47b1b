import os

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # before torch: ranks share the cores

import pytest
import torch
from hypothesis import settings

import random_models
from support.ranks import Ranks
from support.server import TELLS_FILES, Server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that use a server. This runs first, so that `-m` sees the marker."""
    for item in items:
        if item.path.parent.name == "server":
            item.add_marker("server")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def rank_pool():
    pool = Ranks()
    yield pool
    pool.close()


@pytest.fixture
def ranks(rank_pool):
    """`ranks(n, function, *args)` runs the function on n real ranks, over shared memory.

    `backend="gloo"` joins them by that.
    """
    return rank_pool.run


@pytest.fixture(scope="session")
def small_sd15(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "sd15.safetensors"
    return random_models.write_model(path, "sd15-small")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One real ComfyUI on the CPU, with the pack under an awkward name."""
    base = tmp_path_factory.mktemp("comfy") / "base dir"
    # An older ComfyUI would drop a model as soon as a prompt that only looks at the workers runs.
    lasting = [] if TELLS_FILES else ["--cache-lru", "12"]
    with Server(base, ["--cpu", *lasting], pack_name="my-distri.v2") as server:
        yield server


@pytest.fixture
def limit(server):
    """`limit(nbytes)` caps what each of the server's workers may hold, until the test ends."""

    def set_to(text):
        server.probe("SetVariable", name="DISTRI_MEMORY_GB", text=text)

    yield lambda nbytes: set_to(str(nbytes / 1e9))
    set_to("")
