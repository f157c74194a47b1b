"""One rank's denoiser calls: split by the plan, and replayed as CUDA graphs where they can be."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from .. import nested
from ..caching.decision import Agree, Tally
from ..caching.skipping import Phase
from ..comm.group import Traffic
from ..comm.mesh import Mesh
from ..env import wants_eager
from ..layers.branch_state import Signature, StepInfo
from ..layers.compiled import COMPILER
from ..nested import Inputs
from ..plan import Plan, compression_of
from . import stack_replay
from .cuda_graphs import Capture, CudaCapture, GraphRunner
from .mode import ExecutionMode
from .reports import CallStats, EngineReport
from .split_model import SplitModel
from .techniques.feature_cache import describe_cache
from .techniques.technique import Forward
from .uploads import without_uploads


class Denoiser(Protocol):
    """A model with its weights in place, as a front end hands it to the engine."""

    @property
    def network(self) -> nn.Module: ...

    def forward(self, inputs: Inputs) -> object: ...


@dataclass
class RunRecord:
    """What an engine has done in one run. One that takes its place in mid-run goes on with it."""

    run: int = -1
    counts: Counter[str] = field(default_factory=Counter)
    tally: Tally = field(default_factory=Tally)


class Engine:
    """Decides how each call goes, runs or replays it, and counts what it did.

    A worker or a script's rank has one for each model and plan. It outlives a run, so that its
    graphs and buffers serve the next. All ranks of a replica must make the same calls.
    """

    def __init__(
        self,
        model: Denoiser,
        plan: Plan,
        mesh: Mesh,
        device: torch.device,
        capture: Capture | None = None,
        controlnets: Mapping[int, nn.Module] | None = None,
    ) -> None:
        """`capture` replaces CUDA's graphs, for tests of the replay logic."""
        self.plan = plan
        self._model, self._mesh = model, mesh
        self._split = SplitModel(model.network, plan, mesh, controlnets)
        self.model_plan = self._split.model_plan
        self._graphs = self._graph_runner(capture or CudaCapture())
        if capture is None:
            if device.type != "cuda":
                self.run_eagerly("the workers are on the CPU")
            elif reason := self.obstacle_to_graphs():
                self.run_eagerly(reason)
        policy = self.model_plan.policy
        self._replayed_blocks = stack_replay.blocks_to_replay(model.network, policy)
        self._compresses = compression_of(plan) != "none"
        self.record = RunRecord()
        self._last_mode = ExecutionMode().name
        self._image_tokens: int | None = None
        # For each mode's name, the traffic of the last pass that Python ran. Replays move the same.
        self._traffic: dict[str, Traffic] = {}

    def call(
        self, inputs: Inputs, step_info: StepInfo, agree: Agree = bool, unsplit: bool = False
    ) -> Any:
        """Run one call on whole inputs, except that a UNet's residuals come cut to its band.

        The result may be a graph's own buffer, so it is valid only until the next call.
        """
        self._take_over_breaks()
        if step_info.run != self.record.run:  # A cancelled run has left its counts unreported.
            self.record = RunRecord(step_info.run)

        run = partial(self._run_or_replay, inputs, step_info)
        if unsplit:
            mode = ExecutionMode(unsplit=True)
        else:
            mode = self._split.decide(step_info, inputs, lambda probe: run(probe)[0], agree)
        output, replayed = run(mode)

        self._last_mode = mode.name
        self._image_tokens = None if replayed or unsplit else self._split.image_tokens
        self.record.counts[mode.name] += 1
        self.record.counts["replayed"] += replayed
        if self.plan.cache != "none":
            method = describe_cache(self.model_plan, inputs)
            self.record.tally.add(method, step_info.step, mode.name == "skipped")
        return output

    def run_unsplit(self, function: Callable[[], object]) -> object:
        """Run some of the model's layers outside a call: eagerly, on all tokens, and uncounted.

        Only tensor parallel still communicates, since the weights are cut.
        """
        self._take_over_breaks()
        return self._split.run(lambda _: function(), {}, ExecutionMode(unsplit=True))

    def last_call(self) -> CallStats:
        return {
            "skipped": self._last_mode == "skipped",
            "stale": self._last_mode == "stale",
            "compressed": self._last_mode in ("exact", "stale") and self._compresses,
            "unsplit": self._last_mode == "unsplit",
            "image_tokens": self._image_tokens,
            "traffic": vars(self._traffic.get(self._last_mode, Traffic())),
            "eager_because": self._graphs.eager_because,
        }

    def report(self) -> EngineReport:
        """Say what has happened in this run since the last report."""
        counts, tally = self.record.counts, self.record.tally
        self.record = RunRecord(self.record.run)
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
            "traffic": {name: asdict(traffic) for name, traffic in self._traffic.items()},
        }

    def signature(self, inputs: Inputs) -> Signature:
        """Calls with the same signature keep equally much between steps."""
        return self._split.signature(inputs)

    def obstacle_to_graphs(self) -> str | None:
        """Why no call of this model may replay on any GPU, if there is such a reason."""
        if wants_eager():
            return "DISTRI_EAGER is set"
        if self.model_plan.policy is None:
            # A replay would freeze whatever an unknown model decides or remembers in Python.
            return f"{self.model_plan.family} has no policy"
        return self.model_plan.policy.eager_because

    def run_eagerly(self, reason: str) -> None:
        """Drop all graphs, and capture none until `restart_graphs` is called."""
        self._graphs.stop(reason)

    def restart_graphs(self, capture: Capture) -> None:
        """Drop all graphs with their memory pool, and capture anew. All ranks must do so."""
        self._graphs.stop("it is restarting")
        self._graphs = self._graph_runner(capture)

    def drop_graphs(self) -> None:
        """Drop all graphs, as the weights are about to move. The next ones reuse their pool."""
        self._graphs.clear()

    def forget(self) -> None:
        """Drop stale keys and cached features, which a call that raised has left half written."""
        self._graphs.clear()
        self._split.forget()

    def suspended(self) -> AbstractContextManager[None]:
        """Within this the layers have no wrappers. Graphs, counts and stale state stay valid."""
        return self._split.suspended()

    def close(self) -> None:
        self._graphs.stop("it is closed")
        self._split.remove()
        if self._mesh.breaks:
            self._mesh.breaks.clear()

    def _take_over_breaks(self) -> None:
        if self._mesh.breaks:  # The engines of other models share this object.
            self._mesh.breaks.between_graphs = self._graphs.between_graphs

    def _graph_runner(self, capture: Capture) -> GraphRunner:
        mesh = self._mesh
        return GraphRunner(capture, mesh.cpu_group.all_true, self.plan.compile, mesh.drain)

    def _run_or_replay(
        self, inputs: Inputs, step_info: StepInfo, mode: ExecutionMode
    ) -> tuple[object, bool]:
        """Return the result of one pass, and whether a graph made it."""
        run_whole = partial(self._run_python, self._model.forward, mode)
        # An eager call allocates the stale buffers, and it could not use a graph's memory. So the
        # passes before that one capture nothing.
        is_early = not (mode.unsplit or mode.stale_mode.history)
        if is_early and self._split.awaits_buffers(step_info, inputs):
            return run_whole(inputs), False
        has_code = any(map(callable, nested.leaves(inputs)))
        if self._replayed_blocks and not (has_code or self._graphs.is_stopped):
            return self._replay_stack(inputs, step_info, mode)
        return self._graphs.run(run_whole, inputs, mode, step_info.run)

    def _replay_stack(
        self, inputs: Inputs, step_info: StepInfo, mode: ExecutionMode
    ) -> tuple[object, bool]:
        """Run the forward eagerly, but for its blocks. Those are the pass that a graph may hold."""
        replayed = False

        def run_blocks(blocks: Forward, arguments: Inputs) -> object:
            nonlocal replayed
            run_pass = partial(self._run_python, blocks, mode)
            if obstacle := stack_replay.obstacle_to_graph(arguments):
                self._graphs.eager_because = obstacle
                return run_pass(arguments)
            output, replayed = self._graphs.run(run_pass, arguments, mode, step_info.run)
            return output

        replay = stack_replay.StackReplay(
            self._replayed_blocks, run_blocks, mode.phase is Phase.PROBE
        )
        output = self._split.run_outside_blocks(partial(replay.run, self._model.forward), inputs)
        return output, replayed

    def _run_python(self, forward: Forward, mode: ExecutionMode, inputs: Inputs) -> object:
        """Run one pass through the model's own code, eagerly or into a capture."""
        before = self._mesh.traffic.snapshot()
        with without_uploads(self._model.network, self.model_plan.policy):
            output = self._split.run(forward, inputs, mode)
        # A call that starts its bases moves more, and must not stand for the replays after it.
        if not (mode.base_mode.is_first and mode.name in self._traffic):
            self._traffic[mode.name] = self._mesh.traffic.since(before)
        return output
