"""Checks the planner on two CPU ranks of one thread: its predictions, and its shares."""

# ruff: noqa: E402  The environment and ComfyUI come before the imports that need them.

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import environment

environment.enter()
import torch

import random_models

random_models.import_comfy()
from families import FAMILIES
from parallel_core import Plan
from parallel_core.comfyui.source import Source
from parallel_core.plan import describe
from parallel_core.planning.choice import assess
from parallel_core.planning.cost import predict
from parallel_core.planning.machine import Machine
from report import parse_plan, parse_size
from workload import Case, pack_host, seconds, through_workers

HOST = pack_host()

WORK = {
    ("flux-small", "768"): ["tp=1", "tp=2", "ulysses=2", "ring=2", "patch=2"],
    ("sd15-small", "256"): ["tp=1", "cfg=2", "tp=2", "patch=2,patch_mode=sync", "patch=2"],
    ("wan-small", "384x384x9"): ["cfg=2", "ulysses=2"],
}
UNEQUAL = {("flux-small", "768"): "ring=2", ("sd15-small", "384"): "patch=2,patch_mode=sync"}


class Bench:
    """One model at one size, with the planner's input for it and the means to time it."""

    def __init__(self, folder: Path, name: str, size: str, repeats: int) -> None:
        path = random_models.write_model_quickly(
            folder / "diffusion_models" / f"{name}.safetensors", name
        )
        self._source, self._repeats = Source("diffusion_models", str(path)), repeats
        self._case = Case(FAMILIES[name], parse_size(size, FAMILIES[name]))
        network = random_models.build(name, torch.float32)
        self.workload, _ = self._case.for_the_planner(network, torch.float32)

    def machine(self, workers: int) -> Machine:
        """Measure each rank anew, because the speed of a shared machine drifts."""
        torch.set_num_threads(workers)  # The workers divide the host's threads.
        return replace(HOST.profiler.measure(["cpu"] * workers, torch.float32), alone=None)

    def seconds(self, plan: Plan) -> float:
        torch.set_num_threads(plan.world_size)
        with through_workers(self._source, plan, self._case) as call:
            call()
            call()
            return statistics.median(seconds(call) for _ in range(self._repeats))


def predictions(folder: Path, repeats: int) -> None:
    for (name, size), plans in WORK.items():
        bench = Bench(folder, name, size, repeats)
        for plan in map(parse_plan, plans):
            predicted = predict(bench.workload, plan, bench.machine(plan.world_size)).seconds
            measured = bench.seconds(plan)
            print(
                f"{name} {size}, {describe(plan)}: projected {predicted * 1e3:.0f} ms, measured "
                f"{measured * 1e3:.0f} ms: {predicted / measured - 1:+.0%}",
                flush=True,
            )


def shares(folder: Path, repeats: int) -> None:
    """The second rank shares its core with a busy loop."""
    cores = sorted(os.sched_getaffinity(0))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            os.sched_setaffinity(neighbour.pid, [cores[1]])
            for (name, size), text in UNEQUAL.items():
                bench, plan = Bench(folder, name, size, repeats), parse_plan(text)
                bench.machine(2)
                for pid, core in zip(HOST.session.pids, cores, strict=False):
                    for thread in os.listdir(f"/proc/{pid}/task"):
                        os.sched_setaffinity(int(thread), [core])
                weighted = assess(bench.workload, plan, bench.machine(2)).plan
                equal, ours = (bench.seconds(p) for p in (replace(plan, shares=(1, 1)), weighted))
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
    with tempfile.TemporaryDirectory(dir=environment.CACHE) as scratch, torch.inference_mode():
        try:
            {"predictions": predictions, "shares": shares}[user.part](Path(scratch), user.repeats)
        finally:
            HOST.session.close()
