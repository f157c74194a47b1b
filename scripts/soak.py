"""Runs a seeded mix of prompts and faults on one ComfyUI, and times its reactions. Linux only."""

import argparse
import importlib
import os
import sys
import tempfile
import time
from pathlib import Path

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

    import psutil

    from comfy_server import ComfyServer

    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    sys.path.insert(0, str(ROOT / "tests"))  # its models and workflows are the tests'
    studio, soaking = map(importlib.import_module, ("studio", "soak"))
    with tempfile.TemporaryDirectory() as folder:
        with ComfyServer(Path(folder), ["--cpu"], [ROOT / "tests/helper_nodes"]) as server:
            soak = soaking.Soak(studio.Studio(server), arguments.seed)
            soak.run(arguments.prompts)
            children = psutil.Process(server.process.pid).children()
            started = time.monotonic()
        studio.eventually(lambda: all(map(studio.gone, children)))
        soak.seconds["workers' end after ComfyUI's"].append(time.monotonic() - started)

    print(dict(soak.counts), f"largest error {soak.worst:.1e}", *soak.readings, sep="\n")
    for name, seconds in soak.seconds.items():
        print(f"measured  {name}: at most {max(seconds):.2f} s, of {len(seconds)}")
    soak.check_flat()
    print("Memory, processes, descriptors and shared memory are flat.")


if __name__ == "__main__":
    main()
