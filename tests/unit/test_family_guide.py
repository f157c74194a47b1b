"""docs/policies.md shows a real policy, names files that exist, and covers every field."""

import re
from dataclasses import fields

import pytest

from environment import ROOT
from parallel_core.layers.sequence.by_frame import ByFrame
from parallel_core.layers.sequence.stack import Stack
from parallel_core.policies.banding import Banding
from parallel_core.policies.policy import Policy

GUIDE = (ROOT / "docs/policies.md").read_text(encoding="utf-8")


def test_the_example_is_wans_whole_policy():
    (example,) = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
    source = (ROOT / "parallel_core/policies/comfy_wan.py").read_text(encoding="utf-8")
    assert example == source[source.index("POLICIES = ") :]


@pytest.mark.parametrize("record", [Policy, Stack, ByFrame, Banding])
def test_every_field_is_described(record):
    assert [field.name for field in fields(record) if f"`{field.name}`" not in GUIDE] == []


def test_the_files_that_it_names_exist():
    folders = (ROOT, ROOT / "parallel_core", ROOT / "parallel_core/policies")
    names = re.findall(r"`([\w/]+\.py)`", GUIDE)
    assert names and [n for n in names if not any((f / n).exists() for f in folders)] == []
