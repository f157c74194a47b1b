"""Times one denoiser call under some plans, against stock ComfyUI in the same run.

Each figure is one of four kinds:
  measured    real workers, each on its own GPU, or on one CPU thread
  rank share  the busiest rank alone, each collective replaced by a local copy: free links
  projected   rank share plus the counted traffic over a stated link: an estimate
  counted     traffic and shares, from shapes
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
    add("--model", help="an SD or SDXL checkpoint, or random weights for a name in "
        "scripts/families.py (default: sdxl on a GPU, else sdxl-small)")  # fmt: skip
    add("--size", help="pixels, as 1024, 1216x832 or, with frames, 848x480x61 "
        "(default: 1024 on a GPU, else 512)")  # fmt: skip
    add("--pictures", type=int, default=1, metavar="N", help="in the batch, as for --plan batch=2")
    add("--plan", nargs="+", default=["patch=2", "cfg=2"],
        help="such as tp=2 or patch=2,cfg=2,patch_mode=sync; patch=1 is one worker. "
        "With cache=METHOD it times a skipped step against a computed one")  # fmt: skip
    add("--resident", type=int, choices=range(101), metavar="PERCENT",
        help="time offload at this share against none, and measure its RAM")  # fmt: skip
    add("--cap", default="", metavar="GB", help="the same, under this much memory for each worker")
    add("--link", nargs="+", type=float, default=[12, 3], metavar="GB/S", help="for projections")
    add("--latency", type=float, default=30, metavar="US", help="of a blocking collective")
    add("--repeats", type=int, default=5)
    add("--measured-only", action="store_true", help="no rank share and no projection")
    add("--against-plain", action="store_true",
        help="only the rank share, against that without compression and micro-batches")  # fmt: skip
    add("--controlnet", action="store_true",
        help="whole steps, with one ControlNet and without")  # fmt: skip
    add("--gguf", choices=["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"],
        help="quantise the random model, and time each plan against one worker")  # fmt: skip
    add("--same-attention", action="store_true",
        help="on a CPU, give stock torch's attention, as the workers have")  # fmt: skip
    add("--cpu", action="store_true", help="even if there is a GPU")
    add("--count-only", action="store_true", help="only traffic and shares, on the meta device")
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse_arguments()
    environment.enter()
    from report import main

    try:
        main(arguments)
    except ValueError as error:
        raise SystemExit(str(error)) from None
