"""A seeded mix of models, sizes, LoRAs, plans, cancels and killed workers on one server."""

import random
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil
import pytest

from comfy_server import PromptFailed
from features import with_node
from ranks import relative_error
from studio import (
    CFG,
    STOCK,
    TOLERANCE,
    Scene,
    cache,
    eventually,
    gone,
    offload,
    patch,
    sequence,
    tp,
)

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
_YARDSTICK = (Scene("sd3-small", shape=(1, 16, 10, 6)), sequence(3))
_DRIFT = {"processes": 0, "descriptors": 2, "threads": 4, "shared MB": 0, "folders": 0}


class Soak:
    def __init__(self, studio, seed):
        self.studio, self._random = studio, random.Random(seed)
        self.counts, self.seconds, self.readings = Counter(), defaultdict(list), []
        self.worst = 0.0
        self._host = psutil.Process(studio.server.process.pid)

    def run(self, prompts):
        kills = max(prompts // 25, 1)
        events = ["cancel"] * max(prompts // 12, 1) + ["free"] * (prompts // 25)
        events += ["sample"] * (prompts - kills - len(events))
        self._random.shuffle(events)
        # Early, so that the later readings are of the same workers, and a leak of theirs shows.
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
        settled = self.readings[len(self.readings) // 2 :]  # after imports, and the last kill
        for name in ("host MB", "workers MB"):
            assert last[name] <= 1.05 * settled[0][name], (name, self.readings)

    def _draw(self):
        choose = self._random.choice
        family = choose(list(_SHAPES))
        scene = Scene(family, shape=choose(_SHAPES[family]), lora=choose([None, 0.8, -0.4]))
        plan = choose(_PLANS + _TRANSFORMER_PLANS * (family != "sd15-small"))
        return scene, [STOCK] * choose([0, 1]) + plan

    def _sample(self, scene, split):
        latent = self.studio.sample(scene, *split)
        if not any(inputs.get("mode") == "displaced" or "method" in inputs for _, inputs in split):
            error = relative_error(latent, self.studio.stock(scene))
            assert error < TOLERANCE, (scene, split)
            self.worst = max(self.worst, error)
            self.counts["compared with stock"] += 1

    def _free(self, scene, split):
        self.studio.server.request("/free", {"unload_models": True, "free_memory": True})
        self._sample(scene, split)

    def _cancel(self, scene, split):
        self._disturb(
            scene, split, "interrupted", lambda: self.studio.server.request("/interrupt", {})
        )

    def _kill(self, scene, split):
        self._disturb(scene, split, r"worker \d .* died", self._random.choice(range(3)))

    def _disturb(self, scene, split, message, action):
        """`action` is a function, or the rank to kill. It comes in the middle of a run."""
        with tempfile.TemporaryDirectory() as folder:
            sign = Path(folder) / "running"
            touching = with_node("TouchAtEachCall", path=str(sign))
            endless = scene.but(model=touching, sampler=(("steps", 5000),))
            prompt = self.studio.server.submit(self.studio.graph(endless, split))
            eventually(sign.exists, 300)
            time.sleep(self._random.uniform(0, 0.5))
            started = time.monotonic()
            if callable(action):
                action()
            else:
                workers = self._workers()
                workers[action % len(workers)].kill()
            with pytest.raises(PromptFailed, match=message):
                self.studio.server.wait(prompt, timeout=300)
        self.seconds["cancel" if callable(action) else "death"].append(time.monotonic() - started)

    def _workers(self):
        children = (child for child in self._host.children() if not gone(child))
        return [child for child in children if child.cmdline()[-1].endswith("launch.py")]

    def _read(self):
        """Always in the same state: three workers, that have run one small model and let it go."""
        assert self.studio.error(*_YARDSTICK) < TOLERANCE
        self.studio.server.request("/free", {"unload_models": True, "free_memory": True})
        eventually(lambda: not any(self.studio.state()["workers_hold"]))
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
