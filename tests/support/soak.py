"""A seeded mix of models, sizes, LoRAs, plans, cancels and killed workers on one server."""

import os
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil
import pytest

from comfy_server import PromptFailed
from support.features import with_node
from support.processes import eventually, gone
from support.server import Server
from support.tolerance import TOLERANCE, relative_error
from support.workflows import CFG, STOCK, Workflow, cache, offload, patch, sequence, tp

_TRANSFORMER_PLANS = [
    [sequence(2)],
    [sequence(ring=3)],
    [offload(30), tp(2)],
    [cache("taylorseer")],
]
_PLANS = [[], [CFG], [patch(2)], [patch(3)], [tp(2)], [tp(3)], [patch(2, "displaced", 0)]]
_SHAPES = {
    "sd15-small": [(1, 4, 25, 3), (2, 4, 27, 2)],
    "sd3-small": [(1, 16, 10, 6), (2, 16, 7, 5)],
    "flux-small": [(1, 16, 10, 6), (1, 16, 5, 9)],
    "wan-small": [(1, 16, 3, 6, 4), (1, 16, 2, 4, 6)],
}
_YARDSTICK = (Workflow("sd3-small", shape=(1, 16, 10, 6)), sequence(3))
_DRIFT = {"processes": 0, "descriptors": 2, "threads": 4, "shared MB": 0, "folders": 0}


class Soak:
    """Sends the prompts of one soak to a server, and keeps its counts, times and readings."""

    def __init__(self, server, seed):
        self.server, self._random = server, random.Random(seed)
        self.counts, self.seconds, self.readings = Counter(), defaultdict(list), []
        self.worst = 0.0
        self._host = psutil.Process(server.process.pid)

    def run(self, prompts):
        kills = max(prompts // 25, 1)
        events = ["cancel"] * max(prompts // 12, 1) + ["free"] * (prompts // 25)
        events += ["sample"] * (prompts - kills - len(events))
        self._random.shuffle(events)
        # Kills come early, so that later readings are of the same workers, and show their leaks.
        for _ in range(kills):
            events.insert(self._random.randrange(max(prompts * 3 // 8 - kills, 1)), "kill")
        self._read()
        for index, event in enumerate(events, 1):
            getattr(self, f"_{event}")(*self._draw())
            self.counts[event] += 1
            if index % 25 == 0 or index == prompts:
                self._read()

    def check_flat(self):
        first, last = self.readings[0], self.readings[-1]
        for name, allowed in _DRIFT.items():
            assert last[name] <= first[name] + allowed, (name, self.readings)
        # By the second half, all imports and the last kill are over.
        settled = self.readings[len(self.readings) // 2 :]
        for name in ("host MB", "workers MB"):
            assert last[name] <= 1.05 * settled[0][name], (name, self.readings)

    def _draw(self):
        choose = self._random.choice
        family = choose(list(_SHAPES))
        workflow = Workflow(family, shape=choose(_SHAPES[family]), lora=choose([None, 0.8, -0.4]))
        plan = choose(_PLANS + _TRANSFORMER_PLANS * (family != "sd15-small"))
        return workflow, [STOCK] * choose([0, 1]) + plan

    def _sample(self, workflow, split):
        latent = self.server.sample(workflow, *split)
        if not any(inputs.get("mode") == "displaced" or "method" in inputs for _, inputs in split):
            error = relative_error(latent, self.server.stock(workflow))
            assert error < TOLERANCE, (workflow, split)
            self.worst = max(self.worst, error)
            self.counts["compared with stock"] += 1

    def _free(self, workflow, split):
        self.server.request("/free", {"unload_models": True, "free_memory": True})
        self._sample(workflow, split)

    def _cancel(self, workflow, split):
        self._disturb(workflow, split, "interrupted", lambda: self.server.request("/interrupt", {}))

    def _kill(self, workflow, split):
        self._disturb(workflow, split, r"worker \d .* died", self._random.choice(range(3)))

    def _disturb(self, workflow, split, message, action):
        """In the middle of a run, call `action`, or kill the worker of which it is the rank."""
        with tempfile.TemporaryDirectory() as folder:
            sign = Path(folder) / "running"
            touching = with_node("TouchAtEachCall", path=str(sign))
            endless = workflow.but(model=touching, sampler=(("steps", 5000),))
            prompt = self.server.submit(self.server.graph(endless, split))
            eventually(sign.exists, 300)
            time.sleep(self._random.uniform(0, 0.5))
            started = time.monotonic()
            if callable(action):
                action()
            else:
                workers = self._workers()
                workers[action % len(workers)].kill()
            with pytest.raises(PromptFailed, match=message):
                self.server.wait(prompt, timeout=300)
        self.seconds["cancel" if callable(action) else "death"].append(time.monotonic() - started)

    def _workers(self):
        children = (child for child in self._host.children() if not gone(child))
        return [child for child in children if child.cmdline()[-1].endswith("main.py")]

    def _read(self):
        """Take a reading, always of three workers that have run one small model and let it go."""
        assert self.server.error(*_YARDSTICK) < TOLERANCE
        self.server.request("/free", {"unload_models": True, "free_memory": True})
        eventually(lambda: not any(self.server.state()["workers_hold"]))
        time.sleep(1)
        family, workers = [self._host, *self._host.children()], self._workers()[:3]
        maps = [entry for process in family for entry in process.memory_maps()]
        shared = sum(entry.size for entry in maps if "memfd:distri" in entry.path)
        self.readings.append(
            {
                "processes": len(family),
                "descriptors": sum(process.num_fds() for process in (self._host, *workers)),
                "threads": self._host.num_threads(),
                "host MB": _private(self._host),
                "workers MB": sum(map(_private, workers)),
                "shared MB": shared >> 20,
                "folders": len(list(Path(tempfile.gettempdir()).glob("distri-" + "?" * 8))),
            }
        )


def _private(process):
    memory = process.memory_info()
    return (memory.rss - memory.shared) >> 20


def main(prompts, seed):
    """Soak a new server, and print what `scripts/soak.py` promises."""
    # The server must not find the tests' modules before its own.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as folder:
        with Server(Path(folder), environment=variables) as server:
            soak = Soak(server, seed)
            soak.run(prompts)
            children = psutil.Process(server.process.pid).children()
            started = time.monotonic()
        eventually(lambda: all(map(gone, children)))
        soak.seconds["workers' end after ComfyUI's"].append(time.monotonic() - started)

    print(dict(soak.counts), f"largest error {soak.worst:.1e}", *soak.readings, sep="\n")
    for name, seconds in soak.seconds.items():
        print(f"measured  {name}: at most {max(seconds):.2f} s, of {len(seconds)}")
    soak.check_flat()
    print("Memory, processes, descriptors and shared memory are flat.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
