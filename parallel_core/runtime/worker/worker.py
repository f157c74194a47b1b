"""The requests that a worker process answers."""

import gc
import time
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from ... import nested
from ...comfyui import setup as comfy_setup
from ...comfyui.lora import Patches
from ...comfyui.source import Source
from ...comm.backends import aux_process_group, breaks_for, init_default_group
from ...comm.group import has_default_group
from ...comm.mesh import Mesh, aux_mesh, build_mesh, check_links
from ...comm.rendezvous import Rendezvous, open_store
from ...engine.engine import Engine
from ...engine.model_plan import ModelPlan, sharding_for
from ...engine.sdpa_autotune import FastestAttention
from ...hardware.gpus import free_on_card
from ...hardware.memory import return_freed_ram
from ...layers.branch_state import StepInfo
from ...layers.compiled import uncompiled
from ...layers.model_patches import PatchRejected
from ...layers.model_patches_cfg import BatchPadding
from ...plan import Plan
from ...policies.policy import is_block
from ...selftest.calls import run_steps
from ..patch_serializer import PatchDeserializer, pure
from .tasks import AuxTasks

if TYPE_CHECKING:
    from ...comfyui.worker_model import WorkerModel

_COLLECTIVE_TIMEOUT = timedelta(days=1)  # the host notices a hang, and knows whose it is


class Worker:
    """Each public method is a request. It may hold several models, and runs one at a time."""

    def __init__(self, vote: Callable[[bool], bool], advance: Callable[..., None]) -> None:
        """`vote` tells whether a verdict holds on every rank that is in the present call.

        `advance` shows the host that a long request is getting on.
        """
        self._vote, self._advance = vote, advance
        self._device = torch.device("cpu")
        self._mesh = self._apart = Mesh()
        self._group_apart: Any = None  # the process group of `_apart`
        self._store: Any = None  # through which the ranks of each mesh have met
        self._store_apart: Any = None
        self._errands = AuxTasks(self._device, advance)
        self._models: dict[Hashable, WorkerModel] = {}
        self._engines: dict[Hashable, Engine] = {}  # of the models in the present run
        self._made_for: dict[Hashable, tuple[Plan, str | None]] = {}  # what each of those serves
        self._inputs: dict[int, list[torch.Tensor]] = {}
        self._deserializer = PatchDeserializer(self._device)

    def start(self, device: str, host: dict[str, Any] | None) -> None:
        """Without a `host` it opens no model, and can only be measured."""
        self._device = torch.device(device)
        self._deserializer = PatchDeserializer(self._device)
        self._errands = AuxTasks(self._device, self._advance)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        if host is None:
            return
        if self._device.type == "cpu":
            host = host | {"flags": comfy_setup.for_the_cpu(host["flags"])}
        comfy_setup.imitate_host(self._device, **host)
        if self._device.type == "cuda":
            comfy_setup.route_attention(FastestAttention())
        # Imported modules live as long as the process, so the garbage collection in `trim` can
        # skip their objects. This must come before a model is opened, or its cycles would stay.
        gc.freeze()

    def leave(self) -> None:
        for model in list(self._engines):  # NCCL cannot shut down while a graph holds collectives
            self.trim(model)
        self._mesh = Mesh()
        if has_default_group():
            dist.destroy_process_group()

    def join(
        self,
        plan: dict[str, Any],
        rank: int,
        store: Rendezvous,
        backend: str,
        cpu_backend: str,
        threads: int,
    ) -> None:
        """Meet the ranks that share this one's half of the batch. Halves never talk."""
        team = Plan(**plan)
        torch.set_num_threads(threads)
        if team.world_size > 1:
            self._store = open_store(store, team.world_size, backend)
            init_default_group(
                backend,
                store=self._store,
                rank=rank,
                world_size=team.world_size,
                timeout=_COLLECTIVE_TIMEOUT,
            )
            breaks = breaks_for(backend, self._device)
            self._mesh = build_mesh(team, breaks, _COLLECTIVE_TIMEOUT, cpu_backend)
            check_links(self._mesh, self._device)

    def leave_apart(self) -> None:
        if self._group_apart:
            self._group_apart.shutdown()  # or NCCL would abort it, with a warning
        self._apart, self._group_apart = Mesh(), None

    def join_apart(self, store: Rendezvous, backend: str, rank: int, size: int) -> None:
        self._store_apart = open_store(store, size, backend)
        self._group_apart = aux_process_group(
            backend, self._store_apart, rank, size, _COLLECTIVE_TIMEOUT
        )
        self._apart = aux_mesh(self._group_apart, breaks_for(backend, self._device))
        check_links(self._apart, self._device)

    def errand(self, name: str, arguments: dict[str, Any], joined: bool, threads: int) -> Any:
        if name.startswith("_"):
            raise ValueError(f"There is no errand {name}.")
        earlier = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            return getattr(self._errands, name)(
                (self._apart if joined else Mesh()).tokens, **arguments
            )
        finally:
            torch.set_num_threads(earlier)

    def self_test(self, name: str, plan: dict[str, Any], dtype: torch.dtype, samples: range) -> Any:
        return run_steps(name, Plan(**plan), self._mesh, self._device, dtype, samples)

    def open(self, model: Hashable, source: dict[str, Any], plan: dict[str, Any]) -> None:
        """Map a model's file."""
        from ...comfyui.worker_model import WorkerModel

        self.close(model)
        team, rank = Plan(**plan), self._mesh.tp.rank
        self._models[model] = opened = WorkerModel(
            Source(**source),
            self._device,
            lambda network: sharding_for(network, team, rank).specs,
            self._advance,
        )
        for module in opened.network.modules():
            if is_block(module):
                module.register_forward_pre_hook(partial(uncompiled, self._advance))

    def survey(self, model: Hashable, plan: dict[str, Any]) -> tuple[int, list[int]]:
        """The bytes of this rank's share, and of each block that may stream under `plan`."""
        self._close_engine(model)  # a fit needs the layers as they were
        opened = self._models[model]
        return opened.nbytes, opened.offer(ModelPlan(opened.network, Plan(**plan)).streamable())

    def cap(self, model: Hashable, nbytes: float) -> dict[str, int]:
        if self._device.type == "cuda":
            total = torch.cuda.get_device_properties(self._device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(nbytes / total, 1.0))
        return self.memory(model)

    def drop_streamed(self, model: Hashable) -> None:
        self._close_engine(model)
        self._models[model].drop_streamed()

    def place(self, model: Hashable, patched_keys: list[str], **streaming: Any) -> None:
        if model in self._engines:
            self._engines[model].drop_graphs()  # they hold the addresses of the old weights
        self._models[model].stream(**streaming)
        self._models[model].place(patched_keys)

    def patch(self, model: Hashable, patches: Patches) -> None:
        self._models[model].patch(patches)

    def keep_controls(self, model: Hashable, configs: dict[int, Any]) -> None:
        self._close_engine(model)
        self._models[model].controls.keep(configs)
        self.trim(model)

    def fill_control(self, model: Hashable, number: int, weights: dict[str, Any]) -> None:
        self._models[model].controls.fill(number, weights)

    def call(
        self,
        model: Hashable,
        plan: dict[str, Any],
        eager_because: str | None,
        step_info: tuple[Any, ...],
        one_batch: bool,
        unsplit: bool,
        half: tuple[Any, ...] | None,
        **contents: Any,
    ) -> tuple[Any, str | None, dict[str, Any]]:
        """The result, from a team's first rank only, or an objection; and how the call went."""
        started, waited = time.perf_counter(), self._mesh.waits.seconds
        engine = self._engine_for(model, Plan(**plan), eager_because)
        inputs, patches = self._unpack(step_info[0], **contents)
        inputs = self._models[model].controls.with_features(inputs)
        batch, vote = half and BatchPadding(*half), self._vote if one_batch else bool
        output, objection = None, None
        try:
            with pure(patches, self._device) if patches else nullcontext():
                output = engine.call(
                    batch.adapt(inputs) if batch else inputs, StepInfo(*step_info), vote, unsplit
                )
            if batch:
                batch.check()
        except PatchRejected as error:
            output, objection = None, str(error)
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        times = {
            "seconds": time.perf_counter() - started,
            "waited": self._mesh.waits.seconds - waited,
        }
        return (
            output if self._mesh.world.rank == 0 else None,
            objection,
            {**times, **engine.last_call()},
        )

    def finish(self, model: Hashable) -> dict[str, Any]:
        """End a run, and say what it did."""
        self._inputs.clear()
        self._deserializer = PatchDeserializer(self._device)
        report: dict[str, Any] = {**self._engines[model].report()} if model in self._engines else {}
        if model in self._models and (streamer := self._models[model].streamer):
            report["streamed_bytes"], streamer.copied_bytes = streamer.copied_bytes, 0
        if model in self._models:
            report["control_bytes"] = self._models[model].controls.nbytes
        return report | {"memory": self.memory(model)}

    def memory(self, model: Hashable) -> dict[str, int]:
        """What is `held` for this model, and for the `others`. The running one has the buffers."""
        others = sum(opened.placed_bytes for key, opened in self._models.items() if key != model)
        held = self._models[model].placed_bytes if model in self._models else 0
        if self._device.type != "cuda":
            return {"held": held, "others": others}
        if self._engines.keys() <= {model}:
            held = torch.cuda.memory_reserved() - others
        return {
            "held": held,
            "others": others,
            "free": free_on_card(self._device),
            "peak": torch.cuda.max_memory_allocated(),
        }

    def trim(self, model: Hashable) -> dict[str, int]:
        """Free all but the weights."""
        self._close_engine(model)
        gc.collect()
        if self._device.type == "cuda" and not self._engines:
            # Up to torch 2.11 each engine's capture stream leaves one. A graph needs its own.
            torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        if self._mesh.breaks:  # for the buffers through which gloo is staged
            getattr(torch._C, "_host_emptyCache", lambda: None)()
        return self.memory(model)

    def evict(self, model: Hashable, nbytes: float) -> tuple[list[str], dict[str, int]]:
        """Take weights of that size off the device. Returns their keys, and the memory now."""
        self._close_engine(model)
        keys = self._models[model].evict(nbytes)
        return_freed_ram()
        return keys, self.trim(model)

    def release(self, model: Hashable) -> None:
        """Free the device, but keep the model mapped."""
        self._close_engine(model)  # first, as its wrappers lie around the streamer's
        self._models[model].release()
        self.trim(model)
        return_freed_ram()

    def close(self, model: Hashable) -> None:
        if model in self._models:
            self.drop_streamed(model)
            del self._models[model]
            self.trim(model)
            return_freed_ram()

    def _close_engine(self, model: Hashable) -> None:
        if model in self._engines:
            self._engines.pop(model).close()

    def _engine_for(self, model: Hashable, team: Plan, eager_because: str | None) -> Engine:
        if model in self._engines and self._made_for[model] != (team, eager_because):
            self.trim(model)
        if model not in self._engines:
            opened, self._made_for[model] = self._models[model], (team, eager_because)
            engine = self._engines[model] = Engine(
                opened, team, self._mesh, self._device, controls=opened.controls.networks
            )
            # On all ranks, or one that streams would miss the others' vote on a capture.
            if not self._mesh.cpu_group.all_true(opened.streamer is None):
                engine.run_eagerly("weights are streamed")
            elif reason := comfy_setup.obstacle_to_graphs() or eager_because:
                engine.run_eagerly(reason)
        return self._engines[model]

    def _unpack(
        self,
        run: int,
        skeleton: Any,
        slot: int,
        changed: list[torch.Tensor | None],
        control: Any,
        functions: tuple[dict[str, bytes], dict[int, Any]] | None,
    ) -> tuple[nested.Inputs, Any]:
        """The call's arguments, and what its patches brought, which it must leave as it is.

        A tensor that is None is the same as in the last call with this `slot`.
        """
        self._inputs[slot] = [
            self._inputs[slot][index] if tensor is None else tensor.to(self._device)
            for index, tensor in enumerate(changed)
        ]
        # A patch may write into its arguments, and these are kept for the next step.
        tensors = map(torch.clone, self._inputs[slot]) if functions else self._inputs[slot]
        inputs, unpacked = nested.unflatten(skeleton, tensors), {}
        if control is not None:
            inputs["control"] = nested.map_distinct(lambda t: t.to(self._device), control)
        if functions:
            self._deserializer.receive(functions[1])
            for kind, pickled in functions[0].items():
                unpacked[kind] = self._deserializer.unpack(kind, pickled, run)
                inputs["transformer_options"] |= unpacked[kind]
        return inputs, unpacked.get("patches")
