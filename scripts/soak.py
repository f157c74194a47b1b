"""Runs a seeded mix of prompts and faults on one ComfyUI, and times its reactions. Linux only."""

import argparse
import os
import subprocess
import sys

import environment
from environment import ROOT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.prompts < 2:
        parser.error("--prompts must be 2 or more")
    environment.enter()

    # The soak's models and workflows are those of the tests, so its code lives with them.
    folders = os.pathsep.join(str(ROOT / name) for name in ("scripts", "tests"))
    command = [sys.executable, "-m", "support.soak", str(arguments.prompts), str(arguments.seed)]
    variables = {"OMP_WAIT_POLICY": "passive", **os.environ, "PYTHONPATH": folders}
    raise SystemExit(subprocess.call(command, cwd=ROOT, env=variables))


if __name__ == "__main__":
    main()
