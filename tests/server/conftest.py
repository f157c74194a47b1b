"""The ComfyUI that these tests share. It is reset before each of them."""

import json
import shutil

import pytest

from environment import comfyui_dir
from support.browser import LOOKS, Frontend, chromium
from support.server import TELLS_FILES, Server
from support.workflows import sequence, workflow_of

SLOW = {"matmul": 1e8, "convolution": 1e8, "attention": 1e8, "memory": 1e9, "upload": 1e6}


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


@pytest.fixture
def measured(server):
    return server.base / "user" / "distri" / "measured.json"


@pytest.fixture
def hardware(server, measured):
    """`hardware(*speeds)` describes so many CPU workers, until the test ends."""
    earlier = []

    def describe(*speeds, link=1e10, **rates):
        def find():
            kept = json.loads(measured.read_text()) if measured.exists() else {}
            # Some tests choose another transport, or compute in 16 bits.
            usual = [key for key in kept if "gloo" not in key and "torch.float32" in key]
            return kept, [key for key in usual if len(kept[key]["speeds"]) == len(speeds)]

        if not find()[1]:
            server.sample(workflow_of("wan-small"), sequence(len(speeds)))
        kept, (key,) = find()
        earlier.append(measured.read_text())
        fixed = {"kernel": 1e-9, "launch": 1e-9}
        cards = [{k: v * s for k, v in (SLOW | rates).items()} | fixed for s in speeds]
        kept[key] = {"speeds": cards, "link": {"rate": link, "latency": 1e-6}, "alone": None}
        measured.write_text(json.dumps(kept))

    yield describe
    if earlier:
        measured.write_text(earlier[0])


@pytest.fixture(scope="module")
def frontend(shared_server):
    shutil.copy(comfyui_dir() / "input/example.png", shared_server.base / "input")
    with chromium() as browser:
        yield Frontend(browser, shared_server)


@pytest.fixture
def front(frontend, server):
    """The page, in the dark theme and with its panel closed."""
    frontend.reset()
    return frontend


@pytest.fixture(params=LOOKS)
def page(front, request):
    """The page with its panel open, once in each theme and once with Nodes 2.0."""
    front.take_look(request.param)
    front.show_panel()
    yield front
    assert front.errors == []


@pytest.fixture
def hold(tmp_path):
    """A path for the nodes that hold a prompt up while it exists."""
    yield tmp_path / "hold"
    (tmp_path / "hold").unlink(missing_ok=True)
