"""Starts a benchmark on two CPU ranks of one thread, whose link can be throttled, and times it."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import throttle
import throttle_gloo

_TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def launch(arguments: Sequence[str], transport: str, is_slowed: bool) -> int:
    """Run a script on both ranks, with the settings that CPU workers have. Return its exit code."""
    heap = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 30))
    os.environ.update(heap, OMP_NUM_THREADS="1")
    command = [sys.executable, *_TORCHRUN, "--nproc-per-node=2", *arguments]
    if transport == "gloo" and is_slowed:
        return throttle_gloo.run_privately(command)
    with throttle.throttled():
        return subprocess.call(command)


def join(transport: str) -> None:
    """Make the default process group. Call this on each rank."""
    from parallel_core.comm.backends import init_default_group
    from parallel_core.comm.transport import SHM_BACKEND

    init_default_group(SHM_BACKEND if transport == "shm" else "gloo")


def timed(call: Callable[[], object], rate: float | None) -> float:
    """Return the slower rank's seconds at `rate` bytes/s. Both ranks get the same answer."""
    import torch.distributed as dist

    from parallel_core.comm.group import Group

    if dist.get_rank() == 0 and dist.get_backend() != "gloo":
        throttle.set_rate(rate)
    elif dist.get_rank() == 0 and throttle_gloo.is_private():
        throttle_gloo.set_rate(rate)
    dist.barrier()
    started = time.perf_counter()
    call()
    return -Group.of(None).all_reduce_min(started - time.perf_counter())
