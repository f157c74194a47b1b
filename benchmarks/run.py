"""Times one denoiser call under some plans, against stock ComfyUI in the same run.

Each figure is one of three kinds:
  measured    real workers, each on its own GPU, or on one CPU thread
  rank share  the busiest rank alone, each collective replaced by a local copy: free links
  projected   rank share plus the counted traffic over a stated link: an estimate
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import environment


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", help="a checkpoint file, or sd15, sdxl, sd15-small or sdxl-small with random "
        "weights (default: sdxl on a GPU, else sdxl-small)")  # fmt: skip
    add("--size", help="pixels, as 1024 or 1216x832 (default: 1024 on a GPU, else 512)")
    add("--plan", nargs="+", default=["patch=2", "cfg=2"],
        help="such as patch=2,cfg=2,patch_mode=sync; patch=1 is one worker")  # fmt: skip
    add("--link", nargs="+", type=float, default=[12, 3], metavar="GB/S", help="for projections")
    add("--latency", type=float, default=30, metavar="US", help="of a blocking collective")
    add("--repeats", type=int, default=5)
    add("--cpu", action="store_true", help="even if there is a GPU")
    add("--count-only", action="store_true", help="only the traffic, which needs no weights")
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse_arguments()
    environment.enter()
    from report import main

    try:
        main(arguments)
    except ValueError as error:
        raise SystemExit(str(error)) from None
