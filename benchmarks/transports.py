"""Shared memory against gloo, between two CPU ranks of one thread, in turns within one run."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import environment
from throttle import set_rate, throttled

_CALLS = {"all-to-all": 10, "small all-reduce": 300}  # One timing makes so many calls.
_SMALL_VALUES = 64


def time_collectives(device: str, megabytes: float, repeats: int) -> dict[str, dict[str, float]]:
    """Run on each rank, and return the median seconds of each collective by transport."""
    import torch
    import torch.distributed as dist

    from parallel_core.comm.group import Group

    torch.set_num_threads(1)
    groups = {"shared memory": Group.of(None), "gloo": Group(dist.new_group(backend="gloo"))}
    sizes = dict.fromkeys(range(2), int(megabytes * 1e6))
    large, small = torch.ones(2 * sizes[0], dtype=torch.uint8), torch.zeros(_SMALL_VALUES)
    collectives: dict[str, Callable[[Group], object]] = {
        "all-to-all": lambda group: group.all_to_all(large, sizes, sizes).wait(),
        "small all-reduce": lambda group: group.all_reduce(small),
    }

    def seconds(call: Callable[[], object], calls: int) -> float:
        call()
        dist.barrier()
        started = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - started) / calls

    medians = {}
    for name, collective in collectives.items():
        turns = [
            [seconds(partial(collective, group), _CALLS[name]) for group in groups.values()]
            for _ in range(repeats)
        ]
        medians[name] = dict(
            zip(groups, map(statistics.median, zip(*turns, strict=True)), strict=True)
        )
    return medians


def measure_throttled(device: str, rate: float) -> float:
    """Run on each rank, and return the rate that the planner's profiler finds at `rate`."""
    import torch

    from parallel_core.comm.group import Group
    from parallel_core.planning.measure import measure_link

    set_rate(rate)
    return measure_link(torch.device(device), Group.of(None)).rate


def main(megabytes: float, repeats: int, throttle_rate: float | None) -> None:
    sys.path.append(str(environment.ROOT))
    import transports  # It is this file, under a name by which the ranks can import it.
    from parallel_core.cli.launcher import run_on_ranks

    os.environ.update(DISTRI_TRANSPORT="shm", PYTHONPATH=str(Path(__file__).resolve().parent))
    if throttle_rate:
        with throttled():
            rate = run_on_ranks(transports.measure_throttled, ["cpu"] * 2, rate=throttle_rate * 1e6)
        print(f"  measured    {rate / 1e6:.1f} MB/s, throttled to {throttle_rate:g}")
        return
    found = run_on_ranks(
        transports.time_collectives, ["cpu", "cpu"], megabytes=megabytes, repeats=repeats
    )
    print(f"Two CPU ranks; medians of {repeats}")
    ours, gloo = found["all-to-all"].values()
    rates = f"{megabytes / ours / 1e3:.2f} GB/s against gloo's {megabytes / gloo / 1e3:.2f}"
    print(f"  measured    all-to-all, {megabytes:g} MB each way: {rates}, {gloo / ours:.2f} times")
    ours, gloo = found["small all-reduce"].values()
    times = f"{ours * 1e6:.0f} us against gloo's {gloo * 1e6:.0f}"
    print(f"  measured    all-reduce of {_SMALL_VALUES} values: {times}, {gloo / ours:.2f} times")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=28, help="from each rank to the other")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--throttle", type=float, metavar="MB/S", help="only check the throttle")
    arguments = parser.parse_args()
    if arguments.megabytes < 0.001 or arguments.repeats < 1:
        parser.error("use at least 0.001 megabytes, and one repeat or more")
    environment.enter()
    main(arguments.megabytes, arguments.repeats, arguments.throttle)
