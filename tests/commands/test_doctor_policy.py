"""`distri doctor --policy`, which prints an inferred policy as source."""

from types import ModuleType

import pytest

import random_models
from environment import comfyui_dir
from parallel_core.cli.main import main


def doctor(file):
    return main(["doctor", "--comfyui", str(comfyui_dir()), "--policy", str(file)])


def test_the_source_is_a_policy_file_that_fits_the_model(tmp_path, capsys):
    assert doctor(random_models.write_model(tmp_path / "new.safetensors", "sd35-small")) == 0
    module = ModuleType("parallel_core.policies.printed")
    module.__package__ = "parallel_core.policies"
    exec(capsys.readouterr().out, vars(module))
    (policy,) = module.POLICIES
    model = random_models.build("sd35-small")
    assert policy.classes == (f"{type(model).__module__}.{type(model).__name__}",)
    assert [block.module for block in policy.stacks[0].blocks_of(model)] == [*model.joint_blocks]
    assert policy.shards and not policy.is_inferred


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("absent.safetensors", None, "There is no file"),
        ("damaged.json", "{", "holds no inferred policy"),
        ("other.json", "[]", "holds no inferred policy"),
        ("damaged.safetensors", "no model", "damaged.safetensors"),
    ],
)
def test_a_file_that_holds_no_model(tmp_path, capsys, name, content, words):
    if content:
        (tmp_path / name).write_text(content)
    assert doctor(tmp_path / name) == 1
    assert words in capsys.readouterr().err
