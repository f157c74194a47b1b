"""One rank's denoiser calls: split by the plan, and replayed as CUDA graphs where they can be."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..caching.decision import Agree, Tally
from ..caching.skipping import Phase
from ..comm.group import Traffic
from ..comm.mesh import Mesh
from ..compose import SplitModel, Way
from ..layers.branches import Place
from ..layers.compiled import COMPILER
from ..layers.exchange import Turn
from ..layers.overrides import Overrides
from ..nested import Inputs
from ..plan import Plan
from ..settings import wants_eager
from .replay import Capture, CudaCapture, Replayer


class Denoiser(Protocol):
    @property
    def network(self) -> nn.Module: ...

    def forward(self, inputs: Inputs) -> Any: ...


def _on_last_device(function: Callable[..., Any], *args: Any) -> Any:
    with args[-1].device:
        return function(*args)


class _ConstantsOnDevice(TorchFunctionMode):
    """`torch.tensor` uploads a list of numbers, which no CUDA graph can hold. This fills it in."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_list = func is torch.tensor and args and isinstance(args[0], list) and args[0]
        if is_list and kwargs and "dtype" in kwargs and all(map(_is_number, args[0])):
            return torch.stack([torch.full((), number, **kwargs) for number in args[0]])
        return func(*args, **kwargs or {})


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


class Engine:
    def __init__(
        self,
        model: Denoiser,
        plan: Plan,
        mesh: Mesh,
        device: torch.device,
        capture: Capture | None = None,
        controls: Sequence[nn.Module] = (),
    ) -> None:
        """`capture` replaces CUDA's graphs, for tests of the replay logic."""
        self.plan = plan
        self._model, self._mesh = model, mesh
        self._split = SplitModel(model.network, plan, mesh, controls)
        self._replayer = Replayer(
            capture or CudaCapture(), mesh.control.all_agree, plan.compile, mesh.drain
        )
        if not capture and (reason := self._obstacle_to_graphs(device)):
            self.run_eagerly(reason)
        self._overrides = Overrides()
        if policy := self._split.fit.policy:
            home = sys.modules[type(model.network).__module__]
            for name in filter(partial(hasattr, home), policy.cpu_factories):
                self._overrides.set(home, name, partial(_on_last_device, getattr(home, name)))
        self._makes_constants = bool(policy and policy.makes_constants(model.network))
        self._run = -1
        self._counts: Counter[str] = Counter()
        self._tally, self._last = Tally(), Way()
        self._image_tokens: int | None = None  # of the last call, if Python has run it
        # Of the last call of each phase that Python ran. A replay moves the same.
        self._traffic: dict[str, Traffic] = {}

    def call(self, inputs: Inputs, place: Place, agree: Agree = bool, unsplit: bool = False) -> Any:
        """The result is valid until the next call. A UNet's residuals come cut to its band."""
        if self._mesh.breaks:  # which other models' engines share
            self._mesh.breaks.between_graphs = self._replayer.between_graphs
        if place.run != self._run:  # a cancelled run was never reported
            self._run, self._counts, self._tally = place.run, Counter(), Tally()

        def step(way: Way, arguments: Inputs) -> Any:
            before = self._mesh.traffic.snapshot()
            with _ConstantsOnDevice() if self._makes_constants else nullcontext():
                output = self._split.run(self._model.forward, arguments, way)
            self._traffic[way.name] = self._mesh.traffic.since(before)
            return output

        def run(way: Way) -> tuple[Any, bool]:
            # An eager call allocates the stale buffers, and it could not use a graph's memory.
            if self._split.awaits_history(place, inputs) and not (way.unsplit or way.turn.history):
                return step(way, inputs), False
            return self._replayer.run(partial(step, way), inputs, way, place.run)

        if unsplit:
            way = Way(unsplit=True)
        else:
            way = self._split.decide(place, inputs, lambda probe: run(probe)[0], agree)
        output, replayed = run(way)
        self._image_tokens = None if replayed or unsplit else self._split.image_tokens
        self._counts[way.name] += 1
        self._last = replace(way, turn=Turn(stale=way.turn.stale), memory=None)  # less its buffers
        self._counts["replayed"] += replayed
        if self.plan.cache != "none":
            self._tally.add(self._split.describe_cache(inputs), place.step, way.phase is Phase.SKIP)
        return output

    def last_call(self) -> dict[str, Any]:
        return {
            "skipped": self._last.phase is Phase.SKIP,
            "image_tokens": self._image_tokens,
            "traffic": vars(self._traffic.get(self._last.name, Traffic())),
            "eager_because": self._replayer.eager_because,
        }

    def report(self) -> dict[str, Any]:
        """What happened since the last report."""
        counts, tally, self._counts, self._tally = self._counts, self._tally, Counter(), Tally()
        return {
            **{name: counts[name] for name in ("exact", "stale", "skipped", "unsplit", "replayed")},
            "skipped_steps": tally.skipped,
            "compiled": COMPILER.graphs if self.plan.compile and not COMPILER.failure else 0,
            "cache": tally.summary(),
            "eager_because": self._replayer.eager_because,
            "traffic": {phase: asdict(traffic) for phase, traffic in self._traffic.items()},
        }

    def run_eagerly(self, reason: str) -> None:
        self._replayer.stop(reason)

    def drop_graphs(self) -> None:
        self._replayer.clear()

    def close(self) -> None:
        self._replayer.stop("it is closed")
        self._overrides.undo()
        self._split.remove()
        if self._mesh.breaks:
            self._mesh.breaks.clear()

    def _obstacle_to_graphs(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return "the workers are on the CPU"
        if wants_eager():
            return "DISTRI_EAGER is set"
        if self._split.fit.policy is None:
            # A replay would freeze whatever an unknown model decides or remembers in Python.
            return f"{type(self._model.network).__name__} has no policy"
        return None
