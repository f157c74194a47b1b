"""Our plans against one thread and diffusers' own Ulysses: one Flux on two CPU ranks, in turns.

Each plan runs on a free link and on a slow one. The slow link is one on which the uncompressed
transfers take a stated part of a rank's compute, which is half the time of one thread. Tensor
parallel has its own rate, and all other plans have the ring's.
"""

import argparse
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import environment
from two_ranks import launch

_PLANS = [
    *("ulysses=2", "ring=2", "ring=2,micro_batches=2", "ring=2,micro_batches=2,compression=4bit"),
    *("tp=2", "tp=2,micro_batches=2"),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--plan", nargs="+", default=_PLANS, help="each for two ranks")
    add("--link", nargs="+", type=float, default=[0, 0.9], metavar="PART",
        help="of a rank's compute that the transfers take; 0 is the free link")  # fmt: skip
    add("--batch", type=int, default=1, help="pictures in a call")
    add("--transport", choices=["shm", "gloo"], default="shm", help="a slow gloo needs root")
    add("--repeats", type=int, default=15)
    arguments = parser.parse_args()
    if min(arguments.repeats, arguments.batch) < 1 or min(arguments.link) < 0:
        parser.error("use one repeat or more, one picture or more, and no negative link")
    environment.enter()
    if "RANK" in os.environ:
        sys.path.append(str(environment.ROOT))
        from small_flux import run_rank

        run_rank(arguments)
    else:
        raise SystemExit(launch(sys.argv, arguments.transport, is_slowed=any(arguments.link)))
