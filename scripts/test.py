"""Runs ruff, mypy and the tests. Arguments that are not listed here go to pytest."""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import environment
import wine
from environment import CACHE, ROOT


def run(*command: str | Path, cwd: Path = ROOT) -> bool:
    print("$", *command, flush=True)
    return subprocess.call([sys.executable, "-m", *command], cwd=cwd) == 0


def test_beside(markers: str, work: Callable[[], bool]) -> bool:
    """Run the tests with these markers while `work` runs, and print their report after its own."""
    command = [sys.executable, "-m", "pytest", "-m", markers]
    with tempfile.TemporaryFile() as report:
        with subprocess.Popen(command, cwd=ROOT, stdout=report, stderr=report) as tests:
            has_worked = work()
            print("$ pytest -m", markers, flush=True)
        report.seek(0)
        shutil.copyfileobj(report, sys.stdout.buffer)
    return has_worked and tests.returncode == 0


def test_on_older(*arguments: str) -> bool:
    older = environment.unpack(environment.OLDER)
    print(f"$ COMFYUI_DIR={older} pytest", *arguments, flush=True)
    command = [sys.executable, "-m", "pytest", *arguments]
    code = subprocess.call(command, cwd=ROOT, env=os.environ | {"COMFYUI_DIR": str(older)})
    return code in (0, 5)  # 5 is for arguments that select none of these tests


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


def check_all(markers: str, older_markers: str, *arguments: str) -> bool:
    """Run ruff, mypy and the tests on each ComfyUI. Empty `markers` select every test."""
    passed = [
        run("ruff", "check"),
        run("ruff", "format", "--check"),
        check_types(),
        check_imports(),
        run("pytest", "-m", markers, *arguments),
    ]
    if not os.environ.get("COMFYUI_DIR"):
        passed.append(test_on_older("-m", older_markers, *arguments))
    return all(passed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--full", action="store_true", help="the whole matrix, not the CI subset")
    parser.add_argument("--gpu", action="store_true", help="only the tests that need a GPU")
    parser.add_argument("--older", action="store_true", help="only on ComfyUI 0.3.75")
    parser.add_argument(
        "--windows",
        action="store_true",
        help="only the tests that Windows matters to; on Linux, under Wine",
    )
    arguments, for_pytest = parser.parse_known_args()
    if arguments.gpu and (arguments.full or arguments.older):
        parser.error("--gpu runs all tests that need a GPU. Leave out --full and --older.")
    if arguments.windows and (arguments.gpu or arguments.full or arguments.older):
        parser.error("--windows runs its own set of tests. Leave out --gpu, --full and --older.")
    environment.enter()

    if arguments.windows:
        command = ["pytest", "-m", "windows", *for_pytest]
        works = run(*command) if sys.platform == "win32" else wine.run("-m", *command) == 0
        raise SystemExit(0 if works else 1)
    if arguments.gpu:
        import torch

        if not torch.cuda.is_available():
            raise SystemExit("--gpu needs a CUDA device, and torch sees none.")
        raise SystemExit(0 if run("pytest", "-m", "gpu", *for_pytest) else 1)
    if arguments.older:
        subset = [] if arguments.full else ["-m", "not full"]
        raise SystemExit(0 if test_on_older(*subset, *for_pytest) else 1)
    if arguments.full:
        works = check_all("", "older", *for_pytest)
    elif for_pytest:
        works = check_all("not full", "older and not full", *for_pytest)
    else:
        # One pytest leaves most of a second core idle, while a server or a worker starts.
        others = partial(check_all, "not server and not full", "older and not full")
        works = test_beside("server and not full", others)
    raise SystemExit(0 if works else 1)


if __name__ == "__main__":
    main()
