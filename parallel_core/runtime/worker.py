"""The requests that a worker process answers."""

import gc
import pickle
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from .. import nested
from ..comm.mesh import Mesh, build_mesh, check_links
from ..fit import Fit, sharding_for
from ..layers.branches import Place
from ..plan import Plan
from ..weights import comfy_setup
from ..weights.patches import Patches
from ..weights.source import Source
from .engine import Engine
from .kernels import FastestAttention

if TYPE_CHECKING:
    from ..weights.resident import ResidentModel

_COLLECTIVE_TIMEOUT = timedelta(minutes=10)


class Worker:
    """Each public method is a request."""

    def __init__(self, vote: Callable[[bool], bool]) -> None:
        """`vote` tells whether a verdict holds on every rank that is in the present call."""
        self._vote = vote
        self._device = torch.device("cpu")
        self._mesh = Mesh()
        self._model: ResidentModel | None = None
        self._engine: Engine | None = None
        self._inputs: dict[int, list[torch.Tensor]] = {}
        self._function: tuple[Any, Any] = (None, None)  # kept while its run and pickle are the same

    def start(self, device: str, host: dict[str, Any]) -> None:
        self._device = torch.device(device)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        comfy_setup.imitate_host(self._device, **host)
        if self._device.type == "cuda":
            comfy_setup.route_attention(FastestAttention())

    def leave(self) -> None:
        self.trim()  # first, because NCCL cannot shut down while a graph holds its collectives
        self._mesh = Mesh()
        if dist.is_initialized():
            dist.destroy_process_group()

    def join(self, plan: dict[str, Any], rank: int, store: str, backend: str, threads: int) -> None:
        """Meet the ranks that share this one's half of the batch. Halves never talk."""
        team = Plan(**plan)
        torch.set_num_threads(threads)
        if team.world_size > 1:
            dist.init_process_group(
                backend,
                store=dist.FileStore(store, team.world_size),
                rank=rank,
                world_size=team.world_size,
                timeout=_COLLECTIVE_TIMEOUT,
            )
            self._mesh = build_mesh(team)
            check_links(self._mesh, self._device)

    def open(self, source: dict[str, Any], plan: dict[str, Any]) -> None:
        """Map a model in place of the current one."""
        from ..weights.resident import ResidentModel

        self.close()
        team, rank = Plan(**plan), self._mesh.tp.rank
        self._model = ResidentModel(
            Source(**source), self._device, lambda network: sharding_for(network, team, rank).cuts
        )

    def survey(self, plan: dict[str, Any]) -> tuple[int, list[int]]:
        """The bytes of this rank's share, and of each block that may stream under `plan`."""
        assert self._model
        self._close_engine()  # a fit needs the layers as they were
        blocks = Fit(self._model.network, Plan(**plan)).streamable()
        return self._model.nbytes, self._model.offer(blocks)

    def cap(self, nbytes: float) -> dict[str, int]:
        if self._device.type == "cuda":
            total = torch.cuda.get_device_properties(self._device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(nbytes / total, 1.0))
        return self.memory()

    def drop_streamed(self) -> None:
        assert self._model
        self._close_engine()
        self._model.drop_streamed()

    def place(self, patched_keys: list[str], store: Any, count: int, fill: bool) -> None:
        assert self._model
        self.trim()  # graphs hold the addresses of the old weights
        self._model.stream(store, count, fill)
        self._model.place(patched_keys)

    def patch(self, patches: Patches) -> None:
        assert self._model
        self._model.patch(patches)

    def call(
        self,
        plan: dict[str, Any],
        short_of_memory: bool,
        place: tuple[Any, ...],
        one_batch: bool,
        skeleton: Any,
        slot: int,
        changed: list[torch.Tensor | None],
    ) -> tuple[Any, float]:
        """The result, from a team's first rank only, and the seconds that it took.

        A tensor that is None is the same as in the last call with this `slot`. Bytes in the
        skeleton are a pickled function.
        """
        assert self._model
        started = time.perf_counter()
        team = Plan(**plan)
        if self._engine is None or self._engine.plan != team:
            self.trim()
            self._engine = Engine(self._model, team, self._mesh, self._device)
            # On all ranks, or one that streams would miss the others' vote on a capture.
            if not self._mesh.control.all_agree(self._model.streamer is None):
                self._engine.run_eagerly("weights are streamed")
            elif reason := comfy_setup.obstacle_to_graphs():
                self._engine.run_eagerly(reason)
            elif short_of_memory:
                self._engine.run_eagerly("an earlier run was short of memory")
        self._inputs[slot] = [
            self._inputs[slot][index] if tensor is None else tensor.to(self._device)
            for index, tensor in enumerate(changed)
        ]
        skeleton = nested.map_leaves(partial(self._unpickled, place[0]), skeleton)
        inputs = nested.fill(skeleton, self._inputs[slot])
        output = self._engine.call(inputs, Place(*place), self._vote if one_batch else bool)
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return output if self._mesh.world.rank == 0 else None, time.perf_counter() - started

    def finish(self) -> dict[str, Any]:
        """End a run, and say what it did."""
        self._inputs.clear()
        self._function = (None, None)
        report = (self._engine.report() if self._engine else {}) | {"memory": self.memory()}
        if self._model and (streamer := self._model.streamer):
            report["streamed_bytes"], streamer.copied_bytes = streamer.copied_bytes, 0
        return report

    def memory(self) -> dict[str, int]:
        if self._device.type != "cuda":
            return {"held": self._model.placed_bytes if self._model else 0}
        return {
            "held": torch.cuda.memory_reserved(),
            "free": torch.cuda.mem_get_info()[0],
            "peak": torch.cuda.max_memory_allocated(),
        }

    def trim(self) -> dict[str, int]:
        """Free all but the weights."""
        self._close_engine()
        gc.collect()
        torch.cuda.empty_cache()
        return self.memory()

    def release(self) -> None:
        """Free the device, but keep the model mapped."""
        self._close_engine()  # first, as its wrappers lie around the streamer's
        if self._model:
            self._model.release()
        self.trim()

    def close(self) -> None:
        if self._model:
            self.drop_streamed()
        self._model = None
        self.trim()

    def _close_engine(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None

    def _unpickled(self, run: int, leaf: Any) -> Any:
        if not isinstance(leaf, bytes):
            return leaf
        if self._function[0] != (run, leaf):
            self._function = ((run, leaf), pickle.loads(leaf))
        return self._function[1]
