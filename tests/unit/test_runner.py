"""What `scripts/test.py` runs, and how `--full` goes on where it was stopped."""

import runpy
import subprocess
import sys

import pytest

import parts
from environment import ROOT

PARTS = ["lint", "unit", "server/errors", "server/faults"]


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "source.py").write_text("first")
    return tmp_path


def run_parts(checkout, failing=(), stopped_at=None):
    """Return whether every part has passed, and the parts that ran."""
    ran = []

    def run(part):
        if part == stopped_at:
            raise KeyboardInterrupt
        ran.append(part)
        return part not in failing

    return parts.run_remaining(PARTS, run, parts.Record(checkout)), ran


def test_it_goes_on_where_it_was_stopped_and_repeats_what_failed(checkout):
    with pytest.raises(KeyboardInterrupt):
        run_parts(checkout, stopped_at="unit")
    assert run_parts(checkout, failing=["server/errors"]) == (False, PARTS[1:])
    assert run_parts(checkout) == (True, ["server/errors"])
    assert run_parts(checkout) == (True, [])
    parts.Record(checkout).forget("unit")
    assert run_parts(checkout) == (True, ["unit"])


@pytest.mark.parametrize(
    ("file", "counts"),
    [("source.py", True), ("docs/new.md", True), (".cache/x", False), ("a/__pycache__/x", False)],
)
def test_a_change_of_the_source_starts_it_afresh(checkout, file, counts):
    run_parts(checkout)
    (checkout / file).parent.mkdir(parents=True, exist_ok=True)
    (checkout / file).write_text("second")
    assert run_parts(checkout) == (True, PARTS if counts else [])


def test_a_pass_during_an_edit_does_not_count(checkout):
    record = parts.Record(checkout)
    (checkout / "source.py").write_text("second")
    record.note_pass("unit")
    (checkout / "source.py").write_text("first")
    assert not parts.Record(checkout).has_passed("unit")


def test_each_test_file_is_in_exactly_one_part():
    paths = [ROOT / path for path in parts.pytest_paths(ROOT).values()]
    for file in ROOT.glob("tests/**/test_*.py"):
        assert sum(map(file.is_relative_to, paths)) == 1, file


@pytest.fixture
def command(monkeypatch, checkout):
    """`command(*arguments)` runs the script, and returns its exit status and its pytest commands.

    The programs that it would start are only noted. Those whose line holds `failing` fail.
    """
    record = parts.Record
    monkeypatch.setattr(parts, "Record", lambda _: record(checkout))
    monkeypatch.delenv("COMFYUI_DIR", raising=False)
    monkeypatch.setattr("environment.CACHE", checkout / ".cache")
    monkeypatch.setattr("environment.enter", lambda: None)
    monkeypatch.setattr("environment.unpack", lambda copy: copy.target)

    def run(*arguments, failing=None):
        lines = []

        def call(program, **_):
            lines.append(line := " ".join(map(str, program[2:])))
            return int(bool(failing) and failing in line)

        monkeypatch.setattr(subprocess, "call", call)
        monkeypatch.setattr(sys, "argv", ["test.py", *arguments])
        with pytest.raises(SystemExit) as ending:
            runpy.run_path(str(ROOT / "scripts/test.py"), run_name="__main__")
        return ending.value.code, [line for line in lines if line.startswith("pytest")]

    return run


def test_named_parts_run_once_until_a_restart(command):
    arguments = ("--part", "server/faults", "--part", "unit")
    both = ["pytest -m  tests/unit", "pytest -m  tests/server/test_faults.py"]
    assert command(*arguments, "-k", "one") == (0, [f"{line} -k one" for line in both])
    assert command(*arguments) == (0, both)
    assert command(*arguments) == (0, [])
    assert command(*arguments, "--restart") == (0, both)
    _, remaining = command("--part", "server")
    assert len(remaining) == len(list(ROOT.glob("tests/server/test_*.py"))) - 1


@pytest.mark.parametrize("failing", [None, "ruff check", "mypy", "tests/server --", "-m older"])
def test_ci_does_every_run_and_fails_if_either_lane_does(command, failing):
    status, runs = command(failing=failing)
    assert (status, len(runs), len(set(runs))) == (int(bool(failing)), 4, 4)


def test_other_arguments_go_to_pytest(command):
    assert command("--quick", "-x") == (0, ["pytest -m quick and not full -x"])
    assert command("--full", "-x") == (0, ["pytest -m  -x", "pytest -m older -x"])
    assert command("-x") == (0, ["pytest -m not full -x", "pytest -m older and not full -x"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--part", "fault"], "no part 'fault'. Name a folder, such as server, or one of: lint, "),
        (["--restart"], "Add --full, or --part"),
        (["--quick", "--full"], "--quick runs its own set"),
        (["--older", "--part", "unit"], "write --part older"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(command, capsys, arguments, message):
    assert command(*arguments) == (2, [])
    assert message in capsys.readouterr().err
