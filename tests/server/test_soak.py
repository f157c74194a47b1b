"""A short run of the mix of prompts and faults that `scripts/soak.py` runs at length."""

import sys

import pytest

from support.soak import Soak


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_short_soak(server):
    soak = Soak(server, seed=1)
    soak.run(12)
    soak.check_flat()
    assert soak.counts["cancel"] and soak.counts["kill"] and soak.counts["compared with stock"] > 5
