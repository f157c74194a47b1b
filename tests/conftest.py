"""The options and fixtures of all tests. The shared server is in `server/conftest.py`."""

import itertools
import os
import random

# Ranks share the cores, so their threads must not spin. OpenMP reads this as torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import settings

import random_models
from support.ranks import Ranks

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--reverse", action="store_true", help="run the tests from last to first")
    parser.addoption("--shuffle", type=int, metavar="SEED", help="run them in a seeded order")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Mark the tests by folder, and reorder them. This runs first, so that `-m` sees the marks."""
    for item in items:
        if item.path.parent.name == "server":
            item.add_marker("server")
        if item.path.parent.name == "unit" or _is_a_quick_case(item):
            item.add_marker("quick")
    if config.getoption("shuffle") is not None:
        items[:] = _shuffled(items, random.Random(config.getoption("shuffle")))
    if config.getoption("reverse"):
        items.reverse()


def _is_a_quick_case(item):
    marker = item.get_closest_marker("quick_cases")
    return marker is not None and any(text in item.name for text in marker.args)


def _shuffled(items, generator):
    """Keep the tests of a file together, so that a server of its own starts only once."""
    files = [list(tests) for _, tests in itertools.groupby(items, lambda item: item.path)]
    generator.shuffle(files)
    return [item for tests in files for item in generator.sample(tests, len(tests))]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    """Give each test the same random numbers, whatever ran before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def rank_pool():
    pool = Ranks()
    yield pool
    pool.close()


@pytest.fixture
def ranks(rank_pool):
    """`ranks(n, function, *args)` runs the function on n real ranks, and returns their results.

    The ranks are joined by shared memory, unless `backend="gloo"` is given.
    """
    return rank_pool.run


@pytest.fixture(scope="session")
def small_sd15(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "sd15.safetensors"
    return random_models.write_model(path, "sd15-small")
