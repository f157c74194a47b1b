"""The ComfyUI that these tests share. It is reset before each of them."""

import pytest

from support.server import TELLS_FILES, Server


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    """Start one ComfyUI on the CPU, with the pack under an awkward name. Tests take `server`."""
    base = tmp_path_factory.mktemp("comfy") / "base dir"
    # An older ComfyUI would drop a model as soon as a prompt that only looks at the workers runs.
    lasting = [] if TELLS_FILES else ["--cache-lru", "12"]
    with Server(base, ["--cpu", *lasting], pack_name="my-distri.v2") as server:
        yield server


@pytest.fixture
def server(shared_server, request):
    shared_server.reset(keep_models=bool(request.node.get_closest_marker("keeps_models")))
    return shared_server


@pytest.fixture
def limit(server):
    """`limit(nbytes)` caps what each of the server's workers may hold, for this test."""
    return lambda nbytes: server.set_variable("DISTRI_MEMORY_GB", str(nbytes / 1e9))
