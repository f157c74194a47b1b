"""Runs ruff, mypy, import-linter and the tests. Arguments not listed here go to pytest."""

import argparse
import compileall
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import environment
import parts
import wine
from environment import CACHE, ROOT

_NOTHING_SELECTED = 5  # This is pytest's exit status when its arguments leave no test.


@dataclass(frozen=True)
class Pytest:
    """One run of pytest. Empty `markers` select every test."""

    markers: str
    arguments: Sequence[str] = ()
    on_older: bool = False
    may_be_empty: bool = False

    def passes(self, report: IO[bytes] | None = None) -> bool:
        """Run the tests. Their output goes to `report`, or else to the console."""
        variables = {}
        if self.on_older:
            variables["COMFYUI_DIR"] = str(environment.unpack(environment.OLDER))
        command = ["pytest", "-m", self.markers, *self.arguments]
        settings = [f"{name}={text}" for name, text in variables.items()]
        title = f"$ {shlex.join([*settings, *command])}"
        if report:
            report.write(f"{title}\n".encode())
        else:
            print(title, flush=True)
        status = subprocess.call(
            [sys.executable, "-m", *command],
            cwd=ROOT,
            env=os.environ | variables,
            stdout=report,
            stderr=report,
        )
        return status == 0 or (status == _NOTHING_SELECTED and self.may_be_empty)


def on_older(markers: str, arguments: Sequence[str] = ()) -> list[Pytest]:
    """Return the run on the older ComfyUI, or none if the user has chosen a ComfyUI."""
    if os.environ.get("COMFYUI_DIR"):
        return []
    return [Pytest(markers, arguments, on_older=True, may_be_empty=bool(arguments))]


def run(*command: str | Path, cwd: Path = ROOT) -> bool:
    print("$", *command, flush=True)
    return subprocess.call([sys.executable, "-m", *command], cwd=cwd) == 0


def check_types() -> bool:
    # The repository is itself a package, whose folder may have any name. mypy needs a legal one,
    # so it checks a copy: the pack as ComfyUI imports it, and the tools as they import each other.
    stage = CACHE / "typecheck"
    pack, tools = stage / "pack", stage / "tools"
    for target in (pack, tools):
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(ROOT / "parallel_core", target / "parallel_core")
    shutil.copytree(ROOT / "nodes", pack / "nodes")
    shutil.copy2(ROOT / "__init__.py", pack)
    for folder in ("scripts", "benchmarks"):
        shutil.copytree(ROOT / folder, tools, dirs_exist_ok=True)
    return run("mypy", "--config-file", ROOT / "pyproject.toml", "pack", "tools", cwd=stage)


def check_imports() -> bool:
    """Hold the order of imports that pyproject.toml lists. import-linter has no `-m` form."""
    command = Path(sysconfig.get_path("scripts"), "lint-imports")
    print("$ lint-imports", flush=True)
    return subprocess.call([command, "--no-cache"], cwd=ROOT) == 0


def lint() -> bool:
    checks = [run("ruff", "check"), run("ruff", "format", "--check")]
    return all([*checks, check_types(), check_imports()])


def check_in_turn(*runs: Pytest) -> bool:
    """Lint, and then do each run, whatever fails."""
    return all([lint(), *(tests.passes() for tests in runs)])


def check_in_two_lanes(*runs: Pytest) -> bool:
    """Lint and do the runs, two at a time. List the longest first, so that the lanes end together.

    One pytest leaves most of a second core idle, while a server or a worker starts. One lane lints
    and prints as it goes. The other starts with the first run, and its output comes last.
    """
    waiting = iter(runs)  # Each lane takes the next run when it is free.

    def work(report: IO[bytes] | None = None) -> bool:
        results = [tests.passes(report) for tests in waiting]
        return all(results)

    with tempfile.TemporaryFile(buffering=0) as report, ThreadPoolExecutor(1) as thread:
        in_background = thread.submit(work, report)
        try:
            results = [lint(), work(), in_background.result()]
        finally:
            list(waiting)  # After Ctrl+C, the other lane must find nothing more to run.
        report.seek(0)
        shutil.copyfileobj(report, sys.stdout.buffer)
    return all(results)


def check_quickly(arguments: Sequence[str]) -> bool:
    markers = "quick and not full"
    if arguments:
        return check_in_turn(Pytest(markers, arguments))
    return check_in_two_lanes(
        Pytest(markers, ["tests/server"]),
        Pytest(markers, ["tests/ranks"]),
        Pytest(markers, ["tests/unit", "tests/commands"]),
    )


def check_as_ci(arguments: Sequence[str]) -> bool:
    markers, older_markers = "not full", "older and not full"
    if arguments:
        return check_in_turn(Pytest(markers, arguments), *on_older(older_markers, arguments))
    # These files start servers of their own, so a separate run of them costs little more.
    separate = ["tests/server/test_bare_machine.py", "tests/server/test_machines.py"]
    return check_in_two_lanes(
        Pytest(markers, ["tests/server", *(f"--ignore={file}" for file in separate)]),
        Pytest(markers, ["--ignore=tests/server"]),
        *on_older(older_markers),
        Pytest(markers, separate),
    )


def check_part(part: str, arguments: Sequence[str] = ()) -> bool:
    if part == "lint":
        return lint()
    if part == "older":
        return all(tests.passes() for tests in on_older("older", arguments))
    path = parts.pytest_paths(ROOT)[part].as_posix()
    return Pytest("", [path, *arguments], may_be_empty=bool(arguments)).passes()


def check_fully(chosen: Sequence[str], restart: bool, arguments: Sequence[str]) -> bool:
    """Run the chosen parts, or all of them if none is chosen.

    pytest's arguments can leave tests out, so with any of those no part is skipped or recorded.
    """
    if arguments and not chosen:
        return check_in_turn(Pytest("", arguments), *on_older("older", arguments))
    if arguments:
        results = [check_part(part, arguments) for part in chosen]
        return all(results)
    chosen, record = chosen or parts.names(ROOT), parts.Record(ROOT)
    if restart:
        for part in chosen:
            record.forget(part)
    return parts.run_remaining(chosen, check_part, record)


def check_on_windows(arguments: Sequence[str]) -> bool:
    if sys.platform == "win32":
        return Pytest("windows", arguments).passes()
    return wine.run("-m", "pytest", "-m", "windows", *arguments) == 0


def check_on_gpus(arguments: Sequence[str]) -> bool:
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("--gpu needs a CUDA device, and torch sees none.")
    return Pytest("gpu", arguments).passes()


def list_parts() -> None:
    record = parts.Record(ROOT)
    for part in parts.names(ROOT):
        print(f"{part:<32}passed" if record.has_passed(part) else part)


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    flag = partial(parser.add_argument, action="store_true")
    flag("--quick", help="lint and a few minutes of tests, not the CI subset")
    flag("--full", help="the whole matrix, in parts; it goes on where it was stopped")
    parser.add_argument(
        "--part",
        action="append",
        default=[],
        metavar="NAME",
        help="only this part of --full, or all parts of this folder; it can be repeated",
    )
    flag("--list-parts", help="name the parts of --full, and show which have passed")
    flag("--restart", help="with --full or --part: run the parts that have passed too")
    flag("--gpu", help="only the tests that need a GPU")
    flag("--older", help="only on ComfyUI 0.3.75")
    flag("--windows", help="only the tests that Windows matters to; on Linux, under Wine")
    user, for_pytest = parser.parse_known_args()
    user.full = user.full or bool(user.part)
    if user.gpu and (user.full or user.older):
        parser.error("--gpu runs all tests that need a GPU. Leave out --full and --older.")
    if user.windows and (user.gpu or user.full or user.older):
        parser.error("--windows runs its own set of tests. Leave out --gpu, --full and --older.")
    if user.quick and (user.windows or user.gpu or user.full or user.older):
        parser.error("--quick runs its own set of tests. Leave out the flags that choose others.")
    if user.older and (user.part or user.restart):
        parser.error("--older runs in one piece. For the part of --full, write --part older.")
    if user.restart and not user.full:
        parser.error("--restart starts --full afresh. Add --full, or --part NAME.")
    try:
        user.part = parts.select(user.part, parts.names(ROOT))
    except ValueError as error:
        parser.error(str(error))
    return user, for_pytest


def main() -> None:
    user, for_pytest = parse_arguments()
    environment.enter()
    if user.list_parts:
        list_parts()
        return
    # Where Python is told to write no bytecode, each of many workers would compile these again.
    for folder in ("nodes", "parallel_core"):
        compileall.compile_dir(ROOT / folder, quiet=2)
    if user.windows:
        works = check_on_windows(for_pytest)
    elif user.gpu:
        works = check_on_gpus(for_pytest)
    elif user.older:
        markers = "" if user.full else "not full"
        works = Pytest(markers, for_pytest, on_older=True, may_be_empty=True).passes()
    elif user.full:
        works = check_fully(user.part, user.restart, for_pytest)
    elif user.quick:
        works = check_quickly(for_pytest)
    else:
        works = check_as_ci(for_pytest)
    raise SystemExit(0 if works else 1)


if __name__ == "__main__":
    main()
