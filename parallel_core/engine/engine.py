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
from ..env import wants_eager
from ..layers.branch_state import StepInfo
from ..layers.compiled import COMPILER
from ..layers.patch.stale import StaleMode
from ..nested import Inputs
from ..overrides import Overrides
from ..plan import Plan
from .cuda_graphs import Capture, CudaCapture, GraphRunner
from .mode import ExecutionMode
from .reports import CallStats, EngineReport
from .split_model import SplitModel
from .techniques.feature_cache import describe_cache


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
        self._graphs = GraphRunner(
            capture or CudaCapture(), mesh.cpu_group.all_true, plan.compile, mesh.drain
        )
        if not capture and (reason := self._obstacle_to_graphs(device)):
            self.run_eagerly(reason)
        self._overrides = Overrides()
        if policy := self._split.model_plan.policy:
            home = sys.modules[type(model.network).__module__]
            for name in filter(partial(hasattr, home), policy.cpu_factories):
                self._overrides.set(home, name, partial(_on_last_device, getattr(home, name)))
        self._makes_constants = bool(policy and policy.makes_constants(model.network))
        self._run = -1
        self._counts: Counter[str] = Counter()
        self._tally, self._last = Tally(), ExecutionMode()
        self._image_tokens: int | None = None  # of the last call, if Python has run it
        # Of the last call of each phase that Python ran. A replay moves the same.
        self._traffic: dict[str, Traffic] = {}

    def call(
        self, inputs: Inputs, step_info: StepInfo, agree: Agree = bool, unsplit: bool = False
    ) -> Any:
        """The result is valid until the next call. A UNet's residuals come cut to its band."""
        if self._mesh.breaks:  # which other models' engines share
            self._mesh.breaks.between_graphs = self._graphs.between_graphs
        if step_info.run != self._run:  # a cancelled run was never reported
            self._run, self._counts, self._tally = step_info.run, Counter(), Tally()

        def step(mode: ExecutionMode, arguments: Inputs) -> Any:
            before = self._mesh.traffic.snapshot()
            with _ConstantsOnDevice() if self._makes_constants else nullcontext():
                output = self._split.run(self._model.forward, arguments, mode)
            self._traffic[mode.name] = self._mesh.traffic.since(before)
            return output

        def run(mode: ExecutionMode) -> tuple[Any, bool]:
            # An eager call allocates the stale buffers, and it could not use a graph's memory.
            if self._split.awaits_buffers(step_info, inputs) and not (
                mode.unsplit or mode.stale_mode.history
            ):
                return step(mode, inputs), False
            return self._graphs.run(partial(step, mode), inputs, mode, step_info.run)

        if unsplit:
            mode = ExecutionMode(unsplit=True)
        else:
            mode = self._split.decide(step_info, inputs, lambda probe: run(probe)[0], agree)
        output, replayed = run(mode)
        self._image_tokens = None if replayed or unsplit else self._split.image_tokens
        self._counts[mode.name] += 1
        self._last = replace(
            mode, stale_mode=StaleMode(stale=mode.stale_mode.stale), cache=None
        )  # less its buffers
        self._counts["replayed"] += replayed
        if self.plan.cache != "none":
            self._tally.add(
                describe_cache(self._split.model_plan, inputs),
                step_info.step,
                mode.phase is Phase.SKIP,
            )
        return output

    def last_call(self) -> CallStats:
        return {
            "skipped": self._last.phase is Phase.SKIP,
            "image_tokens": self._image_tokens,
            "traffic": vars(self._traffic.get(self._last.name, Traffic())),
            "eager_because": self._graphs.eager_because,
        }

    def report(self) -> EngineReport:
        """What happened since the last report."""
        counts, tally, self._counts, self._tally = self._counts, self._tally, Counter(), Tally()
        return {
            "exact": counts["exact"],
            "stale": counts["stale"],
            "skipped": counts["skipped"],
            "unsplit": counts["unsplit"],
            "replayed": counts["replayed"],
            "skipped_steps": tally.skipped,
            "compiled": COMPILER.graphs if self.plan.compile and not COMPILER.failure else 0,
            "cache": tally.summary(),
            "eager_because": self._graphs.eager_because,
            "traffic": {phase: asdict(traffic) for phase, traffic in self._traffic.items()},
        }

    def run_eagerly(self, reason: str) -> None:
        self._graphs.stop(reason)

    def drop_graphs(self) -> None:
        self._graphs.clear()

    def close(self) -> None:
        self._graphs.stop("it is closed")
        self._overrides.undo()
        self._split.remove()
        if self._mesh.breaks:
            self._mesh.breaks.clear()

    def _obstacle_to_graphs(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return "the workers are on the CPU"
        if wants_eager():
            return "DISTRI_EAGER is set"
        if self._split.model_plan.policy is None:
            # A replay would freeze whatever an unknown model decides or remembers in Python.
            return f"{type(self._model.network).__name__} has no policy"
        return None
