"""Replays a pass as a CUDA graph, since launching its kernels takes longer than running them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from .. import nested, torch_flags
from ..env import memory_limit
from ..hardware.gpus import free_on_card
from ..lasting_warnings import warn_while
from ..nested import Inputs
from .mode import ExecutionMode
from .sdpa_autotune import sync_warnings

MAX_GRAPHS = 12
# Graphs of earlier runs are dropped while the inputs and results of all take more bytes than this.
_MAX_HELD_BYTES = 2**30
_FRAGMENTATION = 1.3  # An allocator reserves about so much for each byte in use.
_QUEUE_AGAIN = (
    "Queue again: the workers then run without graphs until ComfyUI restarts. DISTRI_EAGER=1 "
    "skips the try."
)

Output = TypeVar("Output")
Replay = Callable[[], None]
_Key = tuple[ExecutionMode, str]  # The string describes the inputs, less their tensors' values.


class BrokenCapture(Exception):
    """CUDA could not end a capture. Up to torch 2.13 the allocator then never leaves it."""


class Capture(Protocol):
    """What `GraphRunner` needs of CUDA. Tests put a recorder of operators in its place."""

    def warm_up(self, function: Callable[[], Output]) -> tuple[Output, str | None]:
        """Run a function. Return its result, and any reason why it must not be recorded."""

    def record(self, function: Callable[[], Output]) -> tuple[Output, Replay]:
        """Record a function without running it. Return the result that each replay fills."""

    def between_graphs(self, action: Callable[[], object]) -> None:
        """Run an action that no graph can hold. During a recording, keep it for the replays."""


class CudaCapture:
    """Captures CUDA graphs for one engine, and holds the memory pool that they share.

    One pool is safe because each result is read before the next replay. Without NCCL a pass is
    several graphs: the stretches between its collectives.
    """

    def __init__(self, share_of_free: float = 1.0, remedy: str = _QUEUE_AGAIN) -> None:
        """The pool may take `share_of_free` of the free memory. `remedy` ends a `BrokenCapture`."""
        self._share_of_free, self._remedy = share_of_free, remedy
        # The latest graph keeps the pool alive while others come and go.
        self._latest: torch.cuda.CUDAGraph | None = None
        self._largest = 0  # Activations of up to so many bytes are known to fit the pool.
        self._stream: torch.cuda.Stream | None = None  # CUDA cannot capture on the default stream.
        # During a recording this lists the graphs' replays, and the actions between them.
        self._actions: list[Callable[[], object]] | None = None
        self._is_capturing = False

    def warm_up(self, function: Callable[[], Output]) -> tuple[Output, str | None]:
        torch.cuda.reset_peak_memory_stats()
        # Look for waits now, as a failed capture can leave CUDA's allocator in a bad state.
        with warnings.catch_warnings(record=True) as caught, sync_warnings(True):
            warnings.simplefilter("always")
            output = function()
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            return output, "the model waits for the GPU in the middle of a call"
        # Eager calls cannot use a graph's memory, so the activations must fit twice.
        activations = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        free = min(
            free_on_card(torch.device("cuda")), memory_limit() - torch.cuda.memory_reserved()
        )
        if (
            activations > self._largest
            and self._share_of_free * free < _FRAGMENTATION * activations
        ):
            return output, "there is too little free memory for a graph"
        self._largest = max(self._largest, activations)
        return output, None

    def record(self, function: Callable[[], Output]) -> tuple[Output, Replay]:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # The pool cannot use what eager calls have cached.
        self._stream = self._stream or torch.cuda.Stream()
        actions = self._actions = []
        # No graph may be freed during a capture, and `_latest` may be the last reference to one.
        earlier = self._latest
        with torch.cuda.stream(self._stream), warnings.catch_warnings():
            # There may be no kernel between two collectives.
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            try:
                self._begin()
                output = function()
            finally:
                self._actions = None
                if self._is_capturing:
                    self._end()
        del earlier

        def replay() -> None:
            for action in actions:
                action()

        return output, replay

    def between_graphs(self, action: Callable[[], object]) -> None:
        if self._actions is None:
            action()
            return
        self._end()
        self._actions.append(action)
        self._begin()

    def _begin(self) -> None:
        assert self._actions is not None
        earlier, self._latest = self._latest, torch.cuda.CUDAGraph()
        pool = earlier.pool() if earlier else None
        # The mode is thread_local because NCCL's watchdog thread queries events in the meantime.
        self._latest.capture_begin(pool=pool, capture_error_mode="thread_local")
        self._is_capturing = True
        self._actions.append(self._latest.replay)

    def _end(self) -> None:
        assert self._latest is not None
        self._is_capturing = False
        try:
            self._latest.capture_end()
        except RuntimeError as error:
            # If the pass itself has raised, its error is the cause, and this one only follows.
            cause = str(error.__context__ or error).partition("\n")[0]
            raise BrokenCapture(
                f"A CUDA graph could not be captured ({cause}). {self._remedy}"
            ) from error


@dataclass
class _Graph:
    """One captured pass. A replay reads the static `inputs` and fills `output`."""

    inputs: list[Tensor]
    output: object
    replay: Replay
    last_run: int = -1


def _shapes(tensors: list[Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _fill(statics: list[Tensor], tensors: list[Tensor]) -> None:
    for static, tensor in zip(statics, tensors, strict=True):
        static.copy_(tensor)


class GraphRunner:
    """Runs a kind of call eagerly once, captures it the second time, and replays it from then on.

    The eager call lets libraries choose kernels, NCCL connect and histories be laid out, none of
    which can be captured. All decisions follow from the sequence of calls, so ranks agree on
    them; only the outcomes of that first call and of the capture are put to a vote.

    It belongs to one rank's `Engine`, and keeps its graphs from one run to the next.
    """

    def __init__(
        self,
        capture: Capture,
        all_true: Callable[[bool], bool],
        compiles: bool = False,
        drain: Callable[[], None] = lambda: None,
    ) -> None:
        """`drain` waits for the transfers that a pass leaves open if it raises."""
        self.eager_because: str | None = None  # Set if the last call's kind gets no graph.
        self._capture: Capture | None = capture
        self._all_true, self._drain = all_true, drain
        self._graphs: dict[_Key, _Graph] = {}
        # Each kind of call that has warmed up, with the reason why it stays eager, if it does.
        self._seen: dict[_Key, str | None] = {}
        # The compiler waits for the GPU and takes memory, so its call is no warm-up.
        self._compiled: set[int] | None = set() if compiles else None

    @property
    def is_stopped(self) -> bool:
        return self._capture is None

    def run(
        self, run_pass: Callable[[Inputs], object], inputs: Inputs, mode: ExecutionMode, run: int
    ) -> tuple[object, bool]:
        """Return the result of `run_pass(inputs)`, and whether a graph made it."""
        if self._capture is None:
            return run_pass(inputs), False
        self._drop_retired()
        tensors, spec = nested.tensors(inputs), nested.tree_spec(inputs)
        if any(map(callable, nested.leaves(spec))):
            self.eager_because = "a node's function is part of the call"
            return run_pass(inputs), False
        # The key holds everything that a capture freezes: buffers and phase, Python values, shapes,
        # and the flags by which torch chooses kernels.
        shapes = _shapes(tensors)
        tensors, positions = nested.distinct(tensors)  # A ControlNet repeats its residuals.
        key = (mode, repr((spec, shapes, positions, torch_flags.current())))
        if self._compiled is not None and hash((mode.name, key[1])) not in self._compiled:
            self._compiled.add(hash((mode.name, key[1])))
            return run_pass(inputs), False
        if key not in self._seen and key not in self._graphs:
            return self._warm_up(key, lambda: run_pass(inputs)), False
        self.eager_because = self._seen.get(key)
        if key in self._graphs:
            _fill(self._graphs[key].inputs, tensors)
        elif not self.eager_because and self._make_space(run):
            self._record(
                key,
                lambda own: run_pass(nested.unflatten(spec, (own[i] for i in positions))),
                tensors,
            )
        graph = self._graphs.get(key)
        if graph is None:
            return run_pass(inputs), False
        graph.last_run = run
        graph.replay()
        return graph.output, True

    def between_graphs(self, action: Callable[[], object]) -> None:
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

    def _warm_up(self, key: _Key, function: Callable[[], Output]) -> Output:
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

    def _make_space(self, run: int) -> bool:
        """Evict the oldest graphs if need be, and return whether one more may be captured.

        This run's graphs are never evicted, or a long cycle of calls would capture every one.
        """
        while len(self._graphs) >= MAX_GRAPHS or self._held_bytes() > _MAX_HELD_BYTES:
            oldest = min(self._graphs, key=lambda key: self._graphs[key].last_run)
            if self._graphs[oldest].last_run == run:
                break
            del self._graphs[oldest]
        return len(self._graphs) < MAX_GRAPHS

    def _held_bytes(self) -> int:
        held = nested.tensors([(graph.inputs, graph.output) for graph in self._graphs.values()])
        return sum(tensor.nbytes for tensor in nested.distinct(held)[0])

    def _static_copies(self, tensors: list[Tensor]) -> list[Tensor]:
        """Copy a call's tensors to fixed addresses, which graphs with the same shapes share."""
        shapes = _shapes(tensors)
        for graph in self._graphs.values():
            if _shapes(graph.inputs) == shapes:
                _fill(graph.inputs, tensors)
                return graph.inputs
        return [tensor.clone() for tensor in tensors]

    def _record(
        self,
        key: _Key,
        run_pass: Callable[[list[Tensor]], object],
        tensors: list[Tensor],
    ) -> None:
        def drained_pass() -> object:
            try:
                return run_pass(static)
            finally:
                self._drain()  # CUDA cannot end a capture while NCCL's stream is part of it.

        assert self._capture
        failure = None
        try:
            static = self._static_copies(tensors)
            output, replay = self._capture.record(drained_pass)
            self._graphs[key] = _Graph(static, output, replay)
        except RuntimeError as error:  # Memory has run out, or CUDA forbids something here.
            failure = str(error).partition("\n")[0]
        if not self._all_true(failure is None):
            self.stop(f"a capture failed ({failure or 'on another rank'})")
            warn_while(
                self,
                "The steps could not be recorded as CUDA graphs, so they may be slower: "
                f"{self.eager_because}. To skip the attempt, start with DISTRI_EAGER=1",
            )
