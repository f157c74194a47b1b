"""How much of the transfers' time overlap hides in a model of ComfyUI's, on two CPU ranks.

The link is throttled until a call's transfers, alone, take half as long as the call on a free link.
Plans with the same degrees and patch mode take turns, at the rate that was found for the first.
For speed-ups over one thread on a slow link, use against_diffusers.py.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import environment
from two_ranks import launch

_PLANS = ["ring=2", "ulysses=2", "patch=2", "patch=2,patch_mode=sync"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--plan", nargs="+", default=_PLANS, help="each for two ranks")
    add("--model", help="default: sd15-small for patch parallel, else flux-small")
    add("--size", help="default: 256 for a UNet, else 768")
    add("--repeats", type=int, default=7)
    add("--trace", type=Path, metavar="FILE", help="a Chrome trace for each plan: FILE, numbered")
    add("--transport", choices=["shm", "gloo"], help="default: shm, but gloo for a trace")
    add("--folder", type=Path, help=argparse.SUPPRESS)  # Only the ranks are given this.
    arguments = parser.parse_args()
    if arguments.trace and arguments.transport == "shm":
        parser.error("a trace shows only gloo's transfers, so leave out --trace or --transport")
    arguments.transport = arguments.transport or ("gloo" if arguments.trace else "shm")
    environment.enter()
    if arguments.folder:
        from overlap import run_rank

        run_rank(arguments)
    else:
        with tempfile.TemporaryDirectory(dir=environment.CACHE) as folder:
            ranks = [*sys.argv, "--folder", folder]
            raise SystemExit(launch(ranks, arguments.transport, is_slowed=True))
