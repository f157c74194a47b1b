"""Replays a step as a CUDA graph, since launching its kernels takes longer than running them."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from .. import nested
from ..env import memory_limit
from ..hardware.gpus import free_on_card
from ..nested import Inputs
from .mode import ExecutionMode
from .sdpa_autotune import sync_warnings

MAX_GRAPHS = 12
_FRAGMENTATION = 1.3  # what an allocator reserves for each byte in use, roughly

log = logging.getLogger("distri")


class BrokenCapture(Exception):
    """CUDA could not end a capture. Up to torch 2.13 the allocator then never leaves it."""


class Capture(Protocol):
    def warm_up(self, function: Callable[[], Any]) -> tuple[Any, str | None]:
        """Run a function. Returns its result, and why it should not be recorded, if so."""

    def record(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """Record a function without running it. Returns the result that a replay fills."""

    def between_graphs(self, action: Callable[[], None]) -> None:
        """Run an action that no graph can hold, or in a recording, keep it for the replays."""


class CudaCapture:
    """Captures into one memory pool, which is safe because results are read before the next.

    Without NCCL a step is several graphs: the stretches between its collectives.
    """

    def __init__(self) -> None:
        self._latest: Any = None  # keeps the pool alive while other graphs come and go
        self._largest = 0  # the activations that the pool has been found to have room for
        self._stream: Any = None  # CUDA cannot capture on the default one
        self._steps: list[Callable[[], None]] | None = None  # of the recording in progress
        self._is_capturing = False

    def warm_up(self, function: Callable[[], Any]) -> tuple[Any, str | None]:
        torch.cuda.reset_peak_memory_stats()
        # Found out here, because a capture that fails can leave CUDA's allocator in a bad state.
        with warnings.catch_warnings(record=True) as caught, sync_warnings(True):
            warnings.simplefilter("always")
            output = function()
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            return output, "the model waits for the GPU in the middle of a call"
        # Eager calls cannot use a graph's memory, so there must be room for activations twice.
        activations = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        free = min(
            free_on_card(torch.device("cuda")), memory_limit() - torch.cuda.memory_reserved()
        )
        if activations > self._largest and free < _FRAGMENTATION * activations:
            return output, "there is too little free memory for a graph"
        self._largest = max(self._largest, activations)
        return output, None

    def record(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the pool cannot use what eager calls have cached
        self._stream = self._stream or torch.cuda.Stream()
        steps = self._steps = []
        earlier = self._latest  # it may be the last reference, and no graph may die in a capture
        with torch.cuda.stream(self._stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # between two collectives
            try:
                self._begin()
                output = function()
            finally:
                self._steps = None
                if self._is_capturing:
                    self._end()
        del earlier

        def replay() -> None:
            for step in steps:
                step()

        return output, replay

    def between_graphs(self, action: Callable[[], None]) -> None:
        if self._steps is None:
            return action()
        self._end()
        self._steps.append(action)
        self._begin()

    def _begin(self) -> None:
        assert self._steps is not None
        earlier, self._latest = self._latest, torch.cuda.CUDAGraph()
        # thread_local, because NCCL's watchdog thread queries events in the meantime.
        pool = earlier.pool() if earlier else None
        self._latest.capture_begin(pool=pool, capture_error_mode="thread_local")
        self._is_capturing = True
        self._steps.append(self._latest.replay)

    def _end(self) -> None:
        self._is_capturing = False
        try:
            self._latest.capture_end()
        except RuntimeError as error:
            # Where the step itself has raised, that is the cause, and this error only its echo.
            cause = str(error.__context__ or error).partition("\n")[0]
            raise BrokenCapture(
                f"A CUDA graph could not be captured ({cause}). Queue again: the workers then run "
                "without graphs until ComfyUI restarts. DISTRI_EAGER=1 skips the try."
            ) from error


@dataclass
class _Graph:
    inputs: list[torch.Tensor]
    output: Any
    replay: Callable[[], None]
    last_run: int = -1


class GraphRunner:
    """Runs a kind of call eagerly once, captures it the second time, and replays it from then on.

    The eager call lets libraries choose kernels, NCCL connect and histories be laid out, none of
    which can be captured. All decisions follow from the sequence of calls, so ranks agree on
    them; only the outcomes of that first call and of the capture are put to a vote.
    """

    def __init__(
        self,
        capture: Capture,
        all_true: Callable[[bool], bool],
        compiles: bool = False,
        drain: Callable[[], None] = lambda: None,
    ) -> None:
        """`drain` waits for the transfers that a step leaves open if it raises."""
        self.eager_because: str | None = None  # why the last call's kind gets no graph, if so
        self._capture: Capture | None = capture
        self._all_true, self._drain = all_true, drain
        self._graphs: dict[tuple[ExecutionMode, str], _Graph] = {}
        self._seen: dict[tuple[ExecutionMode, str], str | None] = {}  # with what keeps each eager
        # The compiler waits for the GPU and takes memory, so its call is no rehearsal.
        self._compiled: set[int] | None = set() if compiles else None

    def run(
        self, step: Callable[[Inputs], Any], inputs: Inputs, mode: ExecutionMode, run: int
    ) -> tuple[Any, bool]:
        """The result of `step(inputs)`, and whether a graph made it."""
        if self._capture is None:
            return step(inputs), False
        self._drop_retired()
        tensors, skeleton = nested.tensors(inputs), nested.tree_spec(inputs)
        if any(map(callable, nested.leaves(skeleton))):
            self.eager_because = "a node's function is part of the call"
            return step(inputs), False
        # Everything that a capture freezes: buffers and phase, Python values, shapes.
        shapes = [(tensor.shape, tensor.dtype) for tensor in tensors]
        tensors, positions = nested.distinct(tensors)  # a ControlNet repeats its residuals
        key = (mode, repr((skeleton, shapes, positions)))
        if self._compiled is not None and hash((mode.name, key[1])) not in self._compiled:
            self._compiled.add(hash((mode.name, key[1])))
            return step(inputs), False
        if key not in self._seen and key not in self._graphs:
            return self._warm_up(key, lambda: step(inputs)), False
        self.eager_because = self._seen.get(key)
        if key not in self._graphs and not self.eager_because and self._make_room(run):
            self._record(
                key,
                lambda own: step(nested.unflatten(skeleton, (own[i] for i in positions))),
                tensors,
            )
        graph = self._graphs.get(key)
        if graph is None:
            return step(inputs), False
        for static, tensor in zip(graph.inputs, tensors, strict=True):
            static.copy_(tensor)
        graph.last_run = run
        graph.replay()
        return graph.output, True

    def between_graphs(self, action: Callable[[], None]) -> None:
        if self._capture:
            return self._capture.between_graphs(action)
        action()

    def clear(self) -> None:
        self._graphs.clear()
        self._seen.clear()

    def stop(self, reason: str) -> None:
        """Drop every graph, and run eagerly for good."""
        self.clear()
        self._capture, self.eager_because = None, reason

    def _warm_up(self, key: tuple[ExecutionMode, str], function: Callable[[], Any]) -> Any:
        assert self._capture
        output, obstacle = self._capture.warm_up(function)
        if not self._all_true(obstacle is None):
            obstacle = obstacle or "another rank cannot capture"
        self._seen[key] = self.eager_because = obstacle
        if len(self._seen) > 8 * MAX_GRAPHS:
            del self._seen[next(iter(self._seen))]
        return output

    def _drop_retired(self) -> None:
        for table in (self._graphs, self._seen):
            for key in [key for key in table if key[0].retired]:
                del table[key]

    def _make_room(self, run: int) -> bool:
        """Never at the cost of this run's graphs, or a long cycle of calls would capture each."""
        if len(self._graphs) < MAX_GRAPHS:
            return True
        oldest = min(self._graphs, key=lambda key: self._graphs[key].last_run)
        if self._graphs[oldest].last_run == run:
            return False
        del self._graphs[oldest]
        return True

    def _record(
        self,
        key: tuple[ExecutionMode, str],
        step: Callable[[list[torch.Tensor]], Any],
        tensors: list[torch.Tensor],
    ) -> None:
        def drained_step() -> Any:
            try:
                return step(static)
            finally:
                self._drain()  # CUDA cannot end a capture while NCCL's stream is still part of it

        assert self._capture
        failure = None
        try:
            static = [tensor.clone() for tensor in tensors]
            output, replay = self._capture.record(drained_step)
            self._graphs[key] = _Graph(static, output, replay)
        except RuntimeError as error:  # out of memory, or something that CUDA forbids here
            failure = str(error).partition("\n")[0]
        if not self._all_true(failure is None):
            self.stop(f"a capture failed ({failure or 'on another rank'})")
            log.warning("running eagerly, as %s. DISTRI_EAGER=1 skips the try.", self.eager_because)
