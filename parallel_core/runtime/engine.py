"""One rank's denoiser calls: split by the plan, and replayed as CUDA graphs where they can be."""

import os
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from ..comm.group import Traffic
from ..comm.mesh import Mesh
from ..compose import SplitModel
from ..layers.branches import Place
from ..layers.overrides import Overrides
from ..nested import Inputs
from ..plan import Plan
from .replay import Capture, CudaCapture, Replayer


class Denoiser(Protocol):
    @property
    def network(self) -> nn.Module: ...

    def forward(self, inputs: Inputs) -> Any: ...


def _on_last_device(function: Callable[..., Any], *args: Any) -> Any:
    with args[-1].device:
        return function(*args)


class Engine:
    def __init__(
        self,
        model: Denoiser,
        plan: Plan,
        mesh: Mesh,
        device: torch.device,
        capture: Capture | None = None,
    ) -> None:
        """`capture` replaces CUDA's graphs, for tests of the replay logic."""
        self.plan = plan
        self._model, self._mesh = model, mesh
        self._split = SplitModel(model.network, plan, mesh)
        self._replayer = Replayer(capture or CudaCapture(), mesh.control.all_agree)
        if not capture and (reason := self._obstacle_to_graphs(device)):
            self.run_eagerly(reason)
        self._overrides = Overrides()
        if policy := self._split.fit.policy:
            home = sys.modules[type(model.network).__module__]
            for name in filter(partial(hasattr, home), policy.cpu_factories):
                self._overrides.set(home, name, partial(_on_last_device, getattr(home, name)))
        self._run = -1
        self._counts: Counter[str] = Counter()
        # Of the last call of each phase that Python ran. A replay moves the same.
        self._traffic: dict[str, Traffic] = {}

    def call(self, inputs: Inputs, place: Place) -> Any:
        """The result is valid until the next call."""
        if place.run != self._run:  # a cancelled run was never reported
            self._run, self._counts = place.run, Counter()
        turn = self._split.turn(place, inputs)
        phase = "stale" if turn.stale else "exact"

        def step(arguments: Inputs) -> Any:
            before = self._mesh.traffic.snapshot()
            output = self._split.run(self._model.forward, arguments, turn)
            self._traffic[phase] = self._mesh.traffic.since(before)
            return output

        output, replayed = self._replayer.run(step, inputs, turn, place.run)
        self._counts[phase] += 1
        self._counts["replayed"] += replayed
        return output

    def report(self) -> dict[str, Any]:
        """What happened since the last report."""
        counts, self._counts = self._counts, Counter()
        return {
            **{name: counts[name] for name in ("exact", "stale", "replayed")},
            "eager_because": self._replayer.eager_because,
            "traffic": {phase: asdict(traffic) for phase, traffic in self._traffic.items()},
        }

    def run_eagerly(self, reason: str) -> None:
        self._replayer.stop(reason)

    def close(self) -> None:
        self._replayer.stop("it is closed")
        self._overrides.undo()
        self._split.remove()

    def _obstacle_to_graphs(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return "the workers are on the CPU"
        if os.environ.get("DISTRI_EAGER") == "1":
            return "DISTRI_EAGER is set"
        if self._split.fit.policy is None:
            # A replay would freeze whatever an unknown model decides or remembers in Python.
            return f"{type(self._model.network).__name__} has no policy"
        if not (self._mesh.tokens.capturable and self._mesh.tp.capturable):
            return "gloo's collectives cannot be captured"
        return None
