"""The library, the commands and the environment variables of each release are still there."""

import pytest

from environment import ROOT
from support.releases import RELEASES, breaches, python_interface, recorded


@pytest.fixture(scope="module")
def current():
    return python_interface(ROOT)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("part", ["library", "commands", "variables"])
def test_the_released_interface_is_kept(current, release, part):
    released = recorded(release, "interface")[part]
    assert released and list(breaches(released, current[part], (part,))) == []


DEGREE = {"type": "INT", "required": True, "default": 2, "min": 1, "max": 8}
MODE = {"type": "COMBO", "required": True, "default": "a", "choices": ["a", "b"]}
EXTRA = {"type": "BOOLEAN", "required": False, "default": False}


@pytest.mark.parametrize(
    ("inputs", "breach"),
    [
        ({"degree": DEGREE, "mode": MODE, "extra": EXTRA}, None),
        ({"degree": DEGREE | {"max": 9}, "mode": MODE | {"choices": ["a", "c", "b"]}}, None),
        ({"degree": DEGREE}, "mode is gone"),
        ({"mode": MODE, "degree": DEGREE}, "the order was"),
        ({"degree": DEGREE, "extra": EXTRA, "mode": MODE}, "the order was"),
        ({"degree": DEGREE, "mode": MODE, "extra": EXTRA | {"required": True}}, "not optional"),
        ({"degree": DEGREE | {"default": 1}, "mode": MODE}, "default: it was 2"),
        ({"degree": DEGREE | {"min": 2}, "mode": MODE}, "min: it was 1"),
        ({"degree": DEGREE | {"max": 4}, "mode": MODE}, "max: it was 8"),
        ({"degree": DEGREE, "mode": MODE | {"choices": ["a"]}}, "choices: it was"),
    ],
)
def test_the_comparison_allows_additions_and_nothing_else(inputs, breach):
    found = list(breaches({"inputs": {"degree": DEGREE, "mode": MODE}}, {"inputs": inputs}))
    assert [breach in sentence for sentence in found] == ([True] if breach else [])
