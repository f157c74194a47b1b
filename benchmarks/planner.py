"""Checks the planner on two CPU ranks of one thread: its predictions, and its shares.

The predictions are for a free link and a slow one, over shared memory. The slow link is one on
which the transfers of a work's first plan take 0.9 of a rank's compute.
"""

# ruff: noqa: E402  The environment and ComfyUI come before the imports that need them.

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import environment

environment.enter()
import torch

import random_models

random_models.import_comfy()
from families import FAMILIES
from parallel_core import Plan
from parallel_core.comfyui.source import Source
from parallel_core.plan import describe, is_exact
from parallel_core.planning.choice import all_options, assess, fastest
from parallel_core.planning.cost import RankCost, predict
from parallel_core.planning.machine import Device, Machine
from parallel_core.planning.workload import Workload
from report import parse_plan, parse_size
from throttle import set_rate, throttled
from workload import Case, pack_host, seconds, through_workers

HOST = pack_host()

# Each model, with its size and its number of pictures, has the plans that it runs under.
WORK = {
    ("flux-small", "768", 1): [
        *("ring=2", "ring=2,micro_batches=2", "ulysses=2", "ulysses=2,micro_batches=2"),
        *("tp=2", "tp=2,micro_batches=2"),
        *("ring=2,compression=4bit", "ring=2,compression=4bit,micro_batches=2"),
    ],
    ("flux-small", "512", 2): ["ulysses=2", "batch=2"],
    ("sd15-small", "256", 1): ["patch=2", "cfg=2"],
}
SLOW_LINK = 0.9
UNEQUAL = {("flux-small", "768"): "ring=2", ("sd15-small", "384"): "patch=2,patch_mode=sync"}


class Bench:
    """One model at one size, with the planner's input for it and the means to time it."""

    def __init__(self, folder: Path, name: str, size: str, pictures: int = 1) -> None:
        path = random_models.write_model_quickly(
            folder / "diffusion_models" / f"{name}.safetensors", name
        )
        self._source = Source("diffusion_models", str(path))
        self._case = Case(FAMILIES[name], parse_size(size, FAMILIES[name]), pictures)
        network = random_models.build(name, torch.float32)
        self.workload, _ = self._case.for_the_planner(network, torch.float32)

    def machine(self, workers: int) -> Machine:
        """Measure each rank anew, because the speed of a shared machine drifts."""
        torch.set_num_threads(workers)  # The workers divide the host's threads.
        return replace(HOST.profiler.measure(["cpu"] * workers, torch.float32), alone=None)

    def seconds(self, plan: Plan, rates: Sequence[float | None]) -> list[float]:
        """Time one call at each of the link's `rates`, after two that warm up."""
        torch.set_num_threads(plan.world_size)
        found = []
        with through_workers(self._source, plan, self._case) as call:
            call()
            call()
            for rate in rates:
                set_rate(rate)
                found.append(seconds(call))
            set_rate(None)
        return found


def slow_rate(workload: Workload, plan: Plan, machine: Machine) -> float:
    rank = RankCost(workload, plan, 0, machine.devices[0])
    compute = rank.attention_seconds() + rank.other_seconds()
    return rank.traffic.blocking_bytes / (SLOW_LINK * compute)


def median_machine(machines: Sequence[Machine]) -> Machine:
    """Return the measurements' median of each figure. Both ranks get the same."""

    def median(parts: Sequence[Any]) -> Any:
        return type(parts[0])(*map(statistics.median, zip(*map(astuple, parts), strict=True)))

    speed = median([device.speed for machine in machines for device in machine.devices])
    devices, link = (Device("cpu", speed),) * 2, median([machine.link for machine in machines])
    return replace(machines[0], devices=devices, link=link)


def predictions(folder: Path, repeats: int) -> None:
    errors, losses = [], []
    for (name, size, pictures), texts in WORK.items():
        bench = Bench(folder, name, size, pictures)
        plans = [replace(parse_plan(text), patch_mode="sync") for text in texts]
        rates = [None, slow_rate(bench.workload, plans[0], bench.machine(2))]
        machines, times = defaultdict(list), defaultdict(list)
        for _ in range(repeats):  # All take turns, so that they share any drift.
            for rate in rates:
                set_rate(rate)
                machines[rate].append(bench.machine(2))
            set_rate(None)
            for plan in plans:
                for rate, took in zip(rates, bench.seconds(plan, rates), strict=True):
                    times[rate, plan].append(took)
        for rate in rates:
            machine = median_machine(machines[rate])
            measured = {plan: statistics.median(times[rate, plan]) for plan in plans}
            assert machine.link
            print(f"{name} {size}, batch {pictures}, {machine.link.rate / 1e6:.0f} MB/s")
            errors += compare_times(bench.workload, machine, measured)
            losses += compare_picks(bench.workload, machine, measured)
    print(
        f"{sum(abs(error) <= 0.15 for error in errors)} of {len(errors)} projections are within "
        f"15%, from {min(errors):+.0%} to {max(errors):+.0%}. "
        f"The worst pick loses {max(losses):.0%}."
    )


def compare_times(workload: Workload, machine: Machine, measured: dict[Plan, float]) -> list[float]:
    errors = []
    for plan, took in measured.items():
        step = predict(workload, plan, machine)
        errors.append(step.seconds / took - 1)
        print(
            f"  {describe(plan)}: projected {step.seconds * 1e3:.0f} ms ({step.waiting * 1e3:.0f} "
            f"of waiting), measured {took * 1e3:.0f} ms: {errors[-1]:+.0%}"
        )
    return errors


def compare_picks(workload: Workload, machine: Machine, measured: dict[Plan, float]) -> list[float]:
    """Let the planner pick as Auto does, without the approximate plans and with them."""
    losses = []
    for approximate in sorted({not is_exact(plan) for plan in measured}):
        allowed = {plan: took for plan, took in measured.items() if approximate or is_exact(plan)}
        options = all_options(
            workload,
            machine,
            allowed.__contains__,
            approximate=approximate,
            base=next(iter(allowed)),
        )
        pick = fastest(options)
        assert pick
        losses.append(allowed[pick.plan] / min(allowed.values()) - 1)
        kind = "any plan" if approximate else "the exact plans"
        print(f"  The pick of {kind}, {pick}, is {losses[-1]:.0%} behind the best", flush=True)
    return losses


def shares(folder: Path, repeats: int) -> None:
    """The second rank shares its core with a busy loop."""
    cores = sorted(os.sched_getaffinity(0))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            os.sched_setaffinity(neighbour.pid, [cores[1]])
            for (name, size), text in UNEQUAL.items():
                bench, plan = Bench(folder, name, size), parse_plan(text)
                bench.machine(2)
                for pid, core in zip(HOST.session.pids, cores, strict=False):
                    for thread in os.listdir(f"/proc/{pid}/task"):
                        os.sched_setaffinity(int(thread), [core])
                weighted = assess(bench.workload, plan, bench.machine(2)).plan
                equal, ours = (
                    statistics.median(bench.seconds(own, [None] * repeats))
                    for own in (replace(plan, shares=(1, 1)), weighted)
                )
                print(
                    f"{name} {size}, {describe(weighted)}: measured {ours * 1e3:.0f} ms against "
                    f"{equal * 1e3:.0f} ms in equal shares: {equal / ours:.2f} times",
                    flush=True,
                )
        finally:
            neighbour.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["predictions", "shares"], help="shares needs Linux")
    parser.add_argument("--repeats", type=int, default=5)
    user = parser.parse_args()
    scratch_folder = tempfile.TemporaryDirectory(dir=environment.CACHE)
    with scratch_folder as scratch, throttled(), torch.inference_mode():
        try:
            {"predictions": predictions, "shares": shares}[user.part](Path(scratch), user.repeats)
        finally:
            HOST.session.close()
