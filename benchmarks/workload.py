"""One sampler step's inputs, and the ways to run them: stock, through workers, or as one rank."""

import importlib
import importlib.util
import inspect
import math
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from environment import ROOT
from families import Family
from parallel_core import Plan, nested
from parallel_core.comfyui.setup import compute_dtype
from parallel_core.comfyui.source import Source
from parallel_core.comm.group import CommBuffer, Group, Route, Traffic
from parallel_core.comm.mesh import Mesh
from parallel_core.engine.engine import Engine
from parallel_core.engine.model_plan import ModelPlan
from parallel_core.layers.branch_state import StepInfo
from parallel_core.layers.patch.bands import band_rows
from parallel_core.nested import Inputs
from parallel_core.plan import replica_plan, split_pictures, token_degree, token_ratios
from parallel_core.planning.choice import Allows
from parallel_core.planning.guessed_values import GuessedValues
from parallel_core.planning.model_plans import ModelPlans
from parallel_core.planning.workload import Workload, build_workload
from parallel_core.policies import policy_for
from random_models import random_inputs

if TYPE_CHECKING:  # ComfyUI can be imported only after `import_comfy`.
    from comfy.model_patcher import ModelPatcher

Call = Callable[[], object]
_STEPS = 1000  # The imagined run has so many, so that no benchmark reaches its end.


@dataclass(frozen=True)
class Case:
    """One call as ComfyUI makes it: cond and uncond in one batch, where the model has both."""

    family: Family
    size: tuple[int, ...]  # This is the latent's shape, without batch and channels.
    pictures: int = 1

    @property
    def prompts(self) -> int:
        return 2 if self.family.guided else 1

    @property
    def batch(self) -> int:
        return self.prompts * self.pictures

    def inputs(self, denoiser: nn.Module, dtype: torch.dtype, device: torch.device) -> Inputs:
        args, named = random_inputs(self.family, self.batch, self.size, dtype, device)
        if "av_model" in self.family.model_class:  # Its `forward` adds this, outside the seam.
            named["a_timestep"] = args[1]
        # The method is taken from the class, since the host replaces it on its model.
        seam = getattr(type(denoiser), "_forward", type(denoiser).forward)
        return nested.name_arguments(inspect.signature(partial(seam, denoiser)), args, named)

    def for_the_planner(self, network: nn.Module, dtype: torch.dtype) -> tuple[Workload, Allows]:
        """Trace one prompt. Return the planner's input, and the test of which plans can run."""
        from parallel_core.comfyui.trace import work_of  # ComfyUI must be importable by now.

        one_prompt = replace(self, family=replace(self.family, guided=False))
        inputs = one_prompt.inputs(network, dtype, torch.device("cpu"))
        model_plans, latent = ModelPlans(network), nested.tensors(inputs)[0]
        work = work_of(network, model_plans.with_tokens_split(), inputs)
        assert work
        workload = build_workload(model_plans, work, latent, self.prompts)
        return workload, partial(model_plans.allows, latent.shape)


def guessing_for(network: nn.Module) -> AbstractContextManager[object]:
    """Within this the network can run on the meta device, even if its forward reads values."""
    policy = policy_for(network)
    return GuessedValues() if policy and policy.replays_stack_only else nullcontext()


def seconds(call: Call) -> float:
    started = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def sampler_calls(patcher: "ModelPatcher", case: Case) -> Call:
    """Return a function that calls a MODEL's denoiser for one step after another of a run."""
    model, device = patcher.model, patcher.load_device
    inputs = case.inputs(model.diffusion_model, compute_dtype(model), device)
    (_, x), (_, timestep), *others = inputs.items()
    sigmas = torch.linspace(14, 0, _STEPS + 1, device=device)
    chunks = [1, 0][-case.prompts :]
    branch = {"cond_or_uncond": chunks, "uuids": [uuid.uuid4() for _ in chunks]}
    steps = iter(range(_STEPS))

    def call() -> object:
        step = next(steps)
        options = {"sigmas": sigmas[step : step + 1], "sample_sigmas": sigmas, **branch}
        moved = nested.map_tensors(lambda part: part + step * 1e-3, x), timestep - step * 1e-4
        return model.diffusion_model(*moved, **dict(others), transformer_options=options)

    return call


def pack_module(name: str) -> ModuleType:
    """Import a module of the pack as ComfyUI does it."""
    if "distri_pack" not in sys.modules:
        spec = importlib.util.spec_from_file_location("distri_pack", ROOT / "__init__.py")
        assert spec
        sys.modules["distri_pack"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"distri_pack.{name}")


def pack_host() -> Any:
    """Return the pack's `HostServices`, started as the pack does when ComfyUI imports it."""
    return pack_module("nodes.remote_model.host").start_host()


@contextmanager
def through_workers(
    source: Source,
    plan: Plan,
    case: Case,
    loading: Callable[[list[int]], AbstractContextManager[object]] = nullcontext,
    resident_percent: int | None = None,
) -> Iterator[Call]:
    """Begin a run on the pack's own MODEL. The workers load it within `loading(pids)`."""
    loaded = pack_module("parallel_core.comfyui.loader").load(source)
    patcher = pack_module("nodes.remote_model.patcher").RemotePatcher.adopt(
        loaded, source, pack_host()
    )
    patcher = patcher.configured(**vars(plan))
    patcher = patcher.with_settings(resident_percent=resident_percent, shares=plan.shares)
    patcher.load(patcher.load_device)
    session = pack_host().session
    job = patcher.remote.clone.job
    patcher.remote.planner.machine_for(job, None)  # Measuring is not a part of loading.
    session.worker_group.ensure_groups(job.plan, job.devices)
    with loading(session.pids):
        latent_shape = (case.pictures, case.family.channels, *case.size)
        patcher.remote.open_run(latent_shape, {"positive": []}).begin()
    try:
        yield sampler_calls(patcher, case)
    finally:
        patcher.remote.end_run()


class LocalGroup(Group):
    """Poses as one rank among `size`, and copies its own bytes where the others' would arrive."""

    def __init__(self, rank: int, size: int, traffic: Traffic) -> None:
        super().__init__(None, traffic)
        self.rank, self.size = rank, size
        self.summed_bytes = 0

    def _transfer(self, comm_buffer: CommBuffer, background: bool) -> "LocalGroup":
        if comm_buffer.route is Route.ALL:
            comm_buffer.received[: self.rank].copy_(comm_buffer.sent)
            comm_buffer.received[self.rank + 1 :].copy_(comm_buffer.sent)
        else:
            slots = self._neighbour_slots()
            comm_buffer.received[slots].copy_(comm_buffer.sent[slots])
        return self

    def _all_to_all(self, received: torch.Tensor, sent: torch.Tensor, *_: object) -> "LocalGroup":
        for piece in received.split(len(sent)):
            piece.copy_(sent[: len(piece)])
        return self

    def _sum(self, part: torch.Tensor) -> None:
        self.summed_bytes += part.clone().nbytes

    def _start_sum(self, part: torch.Tensor) -> "LocalGroup":
        self._sum(part)
        return self

    def wait(self) -> None:
        pass


def busiest_rank(network: nn.Module, plan: Plan, height: int) -> Mesh:
    """Pose as the rank with the most work: the first, or the tallest band with most neighbours."""
    band, traffic, model_plan = 0, Traffic(), ModelPlan(network, plan)
    if model_plan.banding:
        bands = band_rows(height, model_plan.halvings, token_ratios(plan))
        band = max(range(plan.patch), key=lambda r: (len(bands[r]), 0 < r < plan.patch - 1))
    tokens, tp = LocalGroup(band, token_degree(plan), traffic), LocalGroup(0, plan.tp, traffic)
    return Mesh(tokens=tokens, background=tokens, tp=tp, traffic=traffic)


@contextmanager
def as_one_rank(
    model: Any, plan: Plan, mesh: Mesh, inputs: Inputs, pictures: int = 1
) -> Iterator[tuple[Call, Engine]]:
    """Run the workers' own engine in this process. Yield a function for each next call, and it."""
    latent = nested.tensors(inputs)[0]
    batch, device = len(latent), latent.device
    engine = Engine(model, replica_plan(plan), mesh, device)
    # The count is all that matters for the time, so any of the batch's samples will do.
    samples = max(map(len, split_pictures(plan, pictures))) * math.ceil(batch / pictures / plan.cfg)
    share = nested.take_samples(inputs, batch, range(samples))
    steps = iter(range(_STEPS))

    def call() -> object:
        step = next(steps)
        return engine.call(share | {"transformer_options": {}}, StepInfo(0, step, -step, None))

    try:
        yield call, engine
    finally:
        engine.close()
