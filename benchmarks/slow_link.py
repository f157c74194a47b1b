"""How much of the transfers' time overlap hides: two CPU ranks of one thread, on a slow link.

The link is throttled until a call's transfers, alone, take half as long as the call on a free link.
Plans with the same degrees and patch mode take turns, at the rate that was found for the first.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import environment
from throttle_gloo import run_privately

_PLANS = ["ring=2", "ulysses=2", "patch=2", "patch=2,patch_mode=sync"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--plan", nargs="+", default=_PLANS, help="each for two ranks")
    add("--model", help="default: sd15-small for patch parallel, else flux-small")
    add("--size", help="default: 256 for a UNet, else 768")
    add("--repeats", type=int, default=7)
    add("--trace", type=Path, metavar="FILE", help="a Chrome trace for each plan: FILE, numbered")
    add("--folder", type=Path, help=argparse.SUPPRESS)  # Only the ranks are given this.
    arguments = parser.parse_args()
    environment.enter()
    if arguments.folder:
        from overlap import run_rank

        run_rank(arguments)
    else:
        heap = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 30))
        os.environ.update(heap, OMP_NUM_THREADS="1")  # CPU workers have these settings too.
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        with tempfile.TemporaryDirectory(dir=environment.CACHE) as folder:
            command = [*torchrun, "--master-addr=127.0.0.1", *sys.argv, "--folder", folder]
            raise SystemExit(run_privately(command))
