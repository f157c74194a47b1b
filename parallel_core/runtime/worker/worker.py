"""A worker's answers to the requests of `protocol.Requests`, which says what each one does."""

import gc
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ... import lasting_warnings, nested, torch_flags
from ...batch_part import BatchPart
from ...comfyui import setup as comfy_setup
from ...comfyui.lora import Patches
from ...comfyui.on_demand import OnDemandWeights
from ...comfyui.second_model import keeping_models_loaded
from ...comfyui.setup import HostDescription
from ...comfyui.source import Source
from ...comm.group import Group
from ...comm.rendezvous import Rendezvous
from ...complaints import noting_complaints
from ...engine.engine import Engine, RunRecord
from ...engine.model_plan import ModelPlan, sharding_for
from ...engine.sdpa_autotune import FastestAttention
from ...hardware.gpus import free_on_card
from ...hardware.memory import return_freed_ram, take_peak_reserved
from ...layers.attention import OVERRIDE
from ...layers.batch_padding import BatchPadding
from ...layers.branch_state import StepInfo
from ...layers.compiled import COMPILER, uncompiled
from ...layers.model_patches import PatchRejected, Site, model_patches_in
from ...nested import Inputs
from ...offload.residency import OffloadBuffer
from ...overrides import Overrides
from ...plan import Plan
from ...policies.policy import is_block
from ...proof.activations import Activations
from ...proof.fewer_blocks import Shortcuts
from ...proof.passes import Measured, Reference, run_rounding, run_split, run_whole
from ...selftest.calls import SelfTestResult, run_steps
from ..input_cache import InputDecoder
from ..patch_serializer import requiring_purity
from ..payloads import (
    NOT_OURS,
    BatchSlice,
    CallResult,
    EncodedInputs,
    EncodedPatches,
    Eviction,
    Fields,
    GpuMemory,
    Measurement,
    MemoryUse,
    MethodCall,
    ModelId,
    RunReport,
    ShardSizes,
    UnplacedResult,
)
from ..protocol import Requests
from ..replacements import EAGER_BECAUSE
from . import tasks
from .groups import ProcessGroups
from .replaced_code import CheckedModel, ReplacedCode

if TYPE_CHECKING:
    from ...comfyui.worker_model import WorkerModel


class Worker(Requests):
    """All that one worker process holds, for as long as it lives.

    It may hold several models, and runs one call at a time. Each model has a `WorkerModel` for its
    weights and, from its first call until a `trim`, an `Engine` with its graphs and buffers.
    """

    def __init__(self, vote: Callable[[bool], bool], advance: Callable[..., None]) -> None:
        """`vote` tells whether a condition holds on every rank that is in the present call.

        `advance` shows the host's watchdog that a long request is getting on.
        """
        self._vote, self._advance = vote, advance
        self._models: dict[ModelId, WorkerModel] = {}
        self._replaced: dict[ModelId, ReplacedCode] = {}
        self._engines: dict[ModelId, Engine] = {}
        # An engine serves one plan, and one reason for running eagerly.
        self._engine_keys: dict[ModelId, tuple[Plan, str | None]] = {}
        # Code may be replaced in mid-run. The record of that run then waits for the next engine.
        self._records: dict[ModelId, RunRecord] = {}
        self._attention_routing = Overrides()
        self._most_samples = 0  # This is for the report of the present run.
        self._use_device(torch.device("cpu"))

    @property
    def collectives(self) -> int:
        """How many collectives the plan's groups have started. Any thread may ask."""
        return self._groups.mesh.traffic.blocking_collectives

    # Starting and joining.

    def start(self, device: str, host: HostDescription | None) -> None:
        self._use_device(torch.device(device))
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        if host is not None:
            self._imitate(host)
        # Imported modules live as long as the process, so the garbage collection in `trim` can
        # skip their objects. This must come before a model is opened, or its cycles would stay.
        gc.freeze()
        gc.enable()  # main.py has turned it off for the imports.

    def _imitate(self, host: HostDescription) -> None:
        flags = host["flags"]
        if self._device.type == "cpu":
            flags = comfy_setup.for_the_cpu(flags)
        comfy_setup.imitate_host(self._device, host["root"], flags, host["fast"])
        if self._device.type == "cuda":
            self._attention_routing = comfy_setup.route_attention(FastestAttention())

    def use_torch_flags(self, flags: torch_flags.TorchFlags) -> None:
        torch_flags.use(flags)

    def join(
        self,
        plan: Fields,
        rank: int,
        rendezvous: Rendezvous | None,
        backend: str,
        cpu_backend: str,
        threads: int,
    ) -> None:
        torch.set_num_threads(threads)
        if rendezvous:
            self._groups.join(Plan(**plan), rank, rendezvous, backend, cpu_backend)

    def leave(self) -> None:
        for model in list(self._engines):  # NCCL cannot shut down while a graph holds collectives.
            self.trim(model)
        self._groups.leave()

    def join_aux(self, rendezvous: Rendezvous, backend: str, rank: int, size: int) -> None:
        self._groups.join_aux(rendezvous, backend, rank, size)

    def leave_aux(self) -> None:
        self._groups.leave_aux()

    # Placing a model's weights.

    def open(self, model: ModelId, source: Fields, plan: Fields) -> None:
        from ...comfyui.worker_model import WorkerModel  # It imports ComfyUI, so `start` is first.

        self.close(model)
        group_plan, tp_rank = Plan(**plan), self._groups.mesh.tp.rank
        with noting_complaints() as complaints:
            self._models[model] = opened = WorkerModel(
                Source(**source),
                self._device,
                lambda network: sharding_for(network, group_plan, tp_rank).specs,
                self._advance,
            )
        for complaint in complaints:
            lasting_warnings.keep(opened, NOT_OURS + complaint)
        self._replaced[model] = ReplacedCode(opened.denoiser, self._device)
        for module in opened.network.modules():
            if is_block(module):
                module.register_forward_pre_hook(partial(uncompiled, self._advance))

    def weight_sizes(self, model: ModelId, plan: Fields) -> ShardSizes:
        self._close_engine(model)  # A `ModelPlan` must see the layers without their wrappers.
        opened = self._models[model]
        streamable = ModelPlan(opened.network, Plan(**plan)).streamable()
        return ShardSizes(total=opened.shard_bytes, blocks=opened.declare_streamable(streamable))

    def limit_memory(self, model: ModelId, nbytes: float) -> MemoryUse:
        if self._device.type == "cuda":
            total = torch.cuda.get_device_properties(self._device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(nbytes / total, 1.0))
        return self.memory(model)

    def place(
        self,
        model: ModelId,
        lora_keys: list[str],
        streamed_blocks: int,
        buffer: OffloadBuffer | None,
        fill: bool,
        pinned_bytes: int,
    ) -> None:
        if model in self._engines:
            self._engines[model].drop_graphs()  # They hold the addresses of the old weights.
        self._models[model].stream(buffer, streamed_blocks, fill, pinned_bytes)
        self._models[model].place(lora_keys)

    def apply_loras(self, model: ModelId, lora_patches: Patches) -> None:
        self._models[model].apply_loras(lora_patches)

    def keep_controlnets(self, model: ModelId, configs: dict[int, Fields]) -> None:
        self._close_engine(model)
        self._models[model].controlnets.keep(configs)
        self.trim(model)

    def fill_controlnet(self, model: ModelId, number: int, weights: dict[str, Tensor]) -> None:
        self._models[model].controlnets.fill(number, weights)

    def replace_code(
        self, model: ModelId, code: EncodedPatches | None, names: frozenset[str]
    ) -> None:
        if model in self._engines:
            self._records[model] = self._engines[model].record
        self._close_engine(model)
        streamer = self._models[model].streamer
        with streamer.unwrapped() if streamer else nullcontext():
            self._replaced[model].replace(code, names)

    # Running.

    def call(
        self,
        model: ModelId,
        plan: Fields,
        step_info: Fields,
        inputs: EncodedInputs,
        unsplit: bool,
        batch_slice: BatchSlice | None,
        shares_batch: bool,
        eager_because: str | None,
    ) -> CallResult:
        mesh, info = self._groups.mesh, StepInfo(**step_info)
        started, waited_before = time.perf_counter(), mesh.waits.seconds
        engine = self._engine_for(model, Plan(**plan), eager_because)
        if info.run != engine.record.run:
            self._repeat_warnings(model, engine.plan)
        controlnets = self._models[model].controlnets
        arguments, model_patches = self._inputs.decode(inputs, info.run, controlnets.second_models)
        arguments = controlnets.with_features(arguments)
        self._most_samples = max(self._most_samples, len(nested.tensors(arguments)[0]))
        vote = self._vote if shares_batch else bool
        forward = partial(engine.call, step_info=info, agree=vote, unsplit=unsplit)
        output, rejection = None, None
        try:
            with self._replaced[model].in_force(), self._replaced[model].requiring_purity():
                output = self._checking_patches(
                    forward, arguments, model_patches, batch_slice, engine.model_plan.sites
                )
        except PatchRejected as error:
            output, rejection = error.question, str(error)
            self._inputs.forget_patches()
            if error.question:  # The call will come again, and must not find its own half.
                engine.forget()
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return CallResult(
            output=output if mesh.world.rank == 0 else None,
            rejection=rejection,
            seconds=time.perf_counter() - started,
            waited=mesh.waits.seconds - waited_before,
            stats=engine.last_call(),
        )

    def call_method(
        self, model: ModelId, plan: Fields, call: MethodCall, eager_because: str | None
    ) -> object:
        engine = self._engine_for(model, Plan(**plan), eager_because)
        output = engine.run_unsplit(partial(self._run_method, model, call))
        return output if self._groups.mesh.world.rank == 0 else None

    def call_method_unplaced(
        self, model: ModelId, call: MethodCall, lora_patches: Patches
    ) -> UnplacedResult:
        weights = OnDemandWeights(self._models[model], lora_patches)
        with weights.serving():
            output = self._run_method(model, call)
        return UnplacedResult(output=output, read_keys=sorted(weights.read_keys))

    def finish(self, model: ModelId) -> RunReport:
        self._inputs = InputDecoder(self._device)
        report = RunReport(**self._engines[model].report()) if model in self._engines else {}
        if opened := self._models.get(model):
            report["controlnet_bytes"] = opened.controlnets.nbytes
            if streamer := opened.streamer:
                report["streamed_bytes"], streamer.copied_bytes = streamer.copied_bytes, 0
        report["most_samples"], self._most_samples = self._most_samples, 0
        report["memory"] = self.memory(model)
        return report

    # Proving a split.

    def prove_whole(
        self, model: ModelId, inputs: EncodedInputs, parts: list[EncodedInputs], all_blocks: bool
    ) -> Reference | str:
        with self._proving(model) as opened:
            whole, *cut = (self._for_proof(model, encoded) for encoded in (inputs, *parts))
            checked = CheckedModel(opened, self._replaced[model])
            return run_whole(checked, whole, cut, opened.controlnets.networks, all_blocks)

    def prove_split(
        self,
        model: ModelId,
        plan: Fields,
        inputs: EncodedInputs,
        unsplit: bool,
        activations: Activations,
        shortcuts: Shortcuts,
    ) -> Measured:
        with self._proving(model) as opened:
            arguments, networks = self._for_proof(model, inputs), opened.controlnets.networks
            mesh = self._groups.mesh
            return run_split(
                opened, Plan(**plan), mesh, arguments, unsplit, activations, shortcuts, networks
            )

    def prove_rounding(
        self, model: ModelId, inputs: EncodedInputs, activations: Activations, shortcuts: Shortcuts
    ) -> Measured | str:
        with self._proving(model) as opened:
            arguments = self._for_proof(model, inputs)
            return run_rounding(
                opened, arguments, activations, shortcuts, opened.controlnets.networks
            )

    # Freeing memory.

    def memory(self, model: ModelId) -> MemoryUse:
        others = sum(opened.placed_bytes for key, opened in self._models.items() if key != model)
        held = self._models[model].placed_bytes if model in self._models else 0
        if self._device.type != "cuda":
            return MemoryUse(held=held, others=others)
        if self._engines.keys() <= {model}:  # Then all graphs and buffers are this model's.
            held = torch.cuda.memory_reserved() - others
        free, peak = free_on_card(self._device), torch.cuda.max_memory_allocated()
        return MemoryUse(held=held, others=others, free=free, peak=peak)

    def take_peak_memory(self) -> int | None:
        return take_peak_reserved(self._device)

    def trim(self, model: ModelId) -> MemoryUse:
        self._close_engine(model)
        gc.collect()
        if self._device.type == "cuda" and not self._engines:
            # Up to torch 2.11 each engine's capture stream leaves a cuBLAS workspace behind. They
            # can go only now, since a living graph holds the address of its own.
            torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        if self._groups.mesh.breaks:  # This frees the pinned buffers through which gloo is staged.
            getattr(torch._C, "_host_emptyCache", lambda: None)()
        return self.memory(model)

    def evict(self, model: ModelId, nbytes: float) -> Eviction:
        self._close_engine(model)
        keys = self._models[model].evict(nbytes)
        return_freed_ram()
        return Eviction(keys=keys, memory=self.trim(model))

    def release(self, model: ModelId) -> None:
        self._close_engine(model)  # Its wrappers lie around the streamer's, so they go first.
        self._models[model].release()
        self.trim(model)
        return_freed_ram()

    def drop_offload_buffer(self, model: ModelId) -> None:
        self._close_engine(model)
        self._models[model].drop_streamed()

    def close(self, model: ModelId) -> None:
        if model in self._models:
            self.drop_offload_buffer(model)
            del self._models[model], self._replaced[model]
            self.trim(model)
            return_freed_ram()

    # Auxiliary tasks.

    def gpu_memory(self) -> GpuMemory:
        return tasks.gpu_memory(self._device)

    def measure(self, dtype: torch.dtype, joined: bool, threads: int) -> Measurement:
        with tasks.using_threads(threads):
            return tasks.measure(self._device, dtype, self._groups.aux if joined else Group())

    def has_decoder(self, name: Hashable) -> bool:
        return self._vae.has(name)

    def open_decoder(
        self,
        name: Hashable,
        weights: dict[str, Tensor],
        metadata: dict[str, str],
        dtype: torch.dtype,
        outline: str,
        threads: int,
    ) -> bool:
        with tasks.using_threads(threads):
            return self._vae.open(name, weights, metadata, dtype, outline)

    def decode(
        self, latent: Tensor, heights: list[int], seed: int, joined: bool, threads: int
    ) -> Tensor | None:
        with tasks.using_threads(threads):
            return self._vae.decode(latent, heights, seed, self._groups.aux if joined else Group())

    # For the `distri` command.

    def self_test(
        self, name: str, plan: Fields, dtype: torch.dtype, samples: range
    ) -> SelfTestResult:
        return run_steps(name, Plan(**plan), self._groups.mesh, self._device, dtype, samples)

    def join_world(
        self, rendezvous: Rendezvous, backend: str, rank: int, size: int, threads: int
    ) -> None:
        torch.set_num_threads(threads)
        self._groups.join_world(rendezvous, backend, rank, size)

    def run_function(self, module: str, name: str, arguments: Mapping[str, object]) -> object:
        return tasks.run_function(self._device, module, name, arguments)

    def _use_device(self, device: torch.device) -> None:
        self._device = device
        self._groups = ProcessGroups(device)
        self._inputs = InputDecoder(device)
        self._vae = tasks.VaeDecoding(device, self._advance)

    @contextmanager
    def _proving(self, model: ModelId) -> Iterator["WorkerModel"]:
        """A new kind of call may come in mid-run, so the engine is set aside and not closed."""
        suspended = self._engines[model].suspended() if model in self._engines else nullcontext()
        # Timing each attention kernel at the proof's sizes could take longer than the proof.
        with (
            suspended,
            self._attention_routing.suspended(),
            self._replaced[model].in_force(),
            self._replaced[model].leaving_no_trace(),
        ):
            yield self._models[model]
        torch.cuda.empty_cache()

    def _for_proof(self, model: ModelId, encoded: EncodedInputs) -> Inputs:
        # Only replaced code needs the objects among the options. Another machine can send no such
        # code, so nothing that it sends is ever unpickled here.
        patches = encoded["patches"] if self._replaced[model] else None
        decoder, controlnets = InputDecoder(self._device), self._models[model].controlnets
        inputs, _ = decoder.decode(encoded | {"patches": patches}, 0, controlnets.second_models)
        for name in ("patches", "patches_replace", OVERRIDE) if patches else ():
            inputs["transformer_options"].pop(name, None)
        return controlnets.with_features(inputs)

    def _run_method(self, model: ModelId, call: MethodCall) -> object:
        on_device = nested.map_tensors(lambda tensor: tensor.to(self._device), call)
        with self._replaced[model].in_force():
            return self._models[model].call_method(**on_device)

    def _checking_patches(
        self,
        forward: Callable[[Inputs], object],
        inputs: Inputs,
        model_patches: object,
        batch_slice: BatchSlice | None,
        sites: Mapping[str, Site],
    ) -> object:
        """Run `forward`. Raises `PatchRejected` if a model patch would act otherwise in ComfyUI."""
        if not model_patches:
            return forward(inputs)
        padding = None
        if batch_slice:
            padding = BatchPadding(
                BatchPart(**batch_slice["samples"]),
                batch_slice["cond_or_uncond"],
                batch_slice["is_first_step"],
            )
        each = [patch for *_, patch in model_patches_in(inputs)]
        with (
            requiring_purity(model_patches, self._device),
            keeping_models_loaded(each, self._device),
        ):
            output = forward(padding.adapt(inputs, sites) if padding else inputs)
        if padding:
            padding.check()
        return output

    def _repeat_warnings(self, model: ModelId, plan: Plan) -> None:
        """Tell a new run of all that has been logged before, and still holds for it."""
        others = [opened for key, opened in self._models.items() if key != model]
        lasting_warnings.repeat(but_for=[*others, *(opened.streamer for opened in others)])
        if plan.compile:
            COMPILER.warn_of_failure()

    def _engine_for(self, model: ModelId, plan: Plan, eager_because: str | None) -> Engine:
        if self._replaced[model]:  # A graph or a compiler would freeze what that code decides.
            plan, eager_because = replace(plan, compile=False), EAGER_BECAUSE
        if model in self._engines and self._engine_keys[model] != (plan, eager_because):
            self.trim(model)
        if model not in self._engines:
            opened, mesh = self._models[model], self._groups.mesh
            self._engine_keys[model] = (plan, eager_because)
            with self._replaced[model].in_force():  # Its wrappers keep the forwards that they find.
                engine = self._engines[model] = Engine(
                    opened, plan, mesh, self._device, controlnets=opened.controlnets.networks
                )
            engine.record = self._records.pop(model, engine.record)
            # If one rank streams, all stay eager, or that one would miss their vote on a capture.
            if not mesh.cpu_group.all_true(opened.streamer is None):
                engine.run_eagerly("weights are streamed")
            elif reason := comfy_setup.obstacle_to_graphs() or eager_because:
                engine.run_eagerly(reason)
        return self._engines[model]

    def _close_engine(self, model: ModelId) -> None:
        if model in self._engines:
            self._engines.pop(model).close()
