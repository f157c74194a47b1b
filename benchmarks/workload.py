"""One sampler step's inputs, and the ways to run them: stock, through workers, or as one rank."""

import importlib
import importlib.util
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from environment import ROOT
from parallel_core import Plan, nested
from parallel_core.comm.group import Group, Parcel, Route, Traffic
from parallel_core.comm.mesh import Mesh
from parallel_core.layers.branches import Place
from parallel_core.nested import Inputs
from parallel_core.runtime.engine import Engine

Call = Callable[[], Any]
_STEPS = 1000  # of the imagined run, so that no benchmark reaches its end


@dataclass(frozen=True)
class Workload:
    """Cond and uncond in one batch, as ComfyUI sends them."""

    latent_shape: tuple[int, ...]
    context_width: int
    adm_width: int

    def inputs(self, dtype: torch.dtype, device: torch.device) -> Inputs:
        def random(*shape: int) -> torch.Tensor:
            return torch.randn(shape, device=device).to(dtype)

        inputs = {
            "x": random(2, *self.latent_shape),
            "timesteps": torch.full((2,), 500.0, device=device),
            "context": random(2, 77, self.context_width),
        }
        return inputs | ({"y": random(2, self.adm_width)} if self.adm_width else {})


def seconds(call: Call) -> float:
    started = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def sampler_calls(patcher: Any, workload: Workload) -> Call:
    """Successive steps of a run on a MODEL, entered where ComfyUI's sampler enters the denoiser."""
    model, device = patcher.model, patcher.load_device
    inputs = workload.inputs(model.manual_cast_dtype or model.get_dtype(), device)
    sigmas = torch.linspace(14, 0, _STEPS + 1, device=device)
    branch = {"cond_or_uncond": [1, 0], "uuids": [uuid.uuid4(), uuid.uuid4()]}
    steps = iter(range(_STEPS))

    def call() -> Any:
        step = next(steps)
        options = {"sigmas": sigmas[step : step + 1], "sample_sigmas": sigmas, **branch}
        changed = {"x": inputs["x"] + step * 1e-2, "timesteps": inputs["timesteps"] - step / 4}
        return model.diffusion_model(**inputs | changed, transformer_options=options)

    return call


def pack_module(name: str) -> Any:
    """A module of the pack, imported as ComfyUI does it."""
    if "distri_pack" not in sys.modules:
        spec = importlib.util.spec_from_file_location("distri_pack", ROOT / "__init__.py")
        assert spec
        sys.modules["distri_pack"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"distri_pack.{name}")


@contextmanager
def through_workers(path: Path, plan: Plan, workload: Workload) -> Iterator[Call]:
    """The pack's own MODEL, as Distri Load Model and the Set nodes make it."""
    source = pack_module("parallel_core.weights.source").Source("checkpoints", str(path))
    stock = pack_module("parallel_core.weights.comfy_loader").load(source).patcher
    patcher = pack_module("nodes.patcher").RemotePatcher.adopt(stock, source)
    patcher = patcher.configured(**vars(plan))
    patcher.load(patcher.load_device)
    patcher.remote.begin_run((1, *workload.latent_shape))
    try:
        yield sampler_calls(patcher, workload)
    finally:
        patcher.remote.end_run()


class LocalGroup(Group):
    """Poses as one rank among `size`, and copies its own bytes where the others' would arrive."""

    def __init__(self, rank: int, size: int, traffic: Traffic) -> None:
        super().__init__(None, traffic)
        self.rank, self.size = rank, size

    def _transfer(self, parcel: Parcel, background: bool) -> "LocalGroup":
        if parcel.route is Route.ALL:
            parcel.received[: self.rank].copy_(parcel.sent)
            parcel.received[self.rank + 1 :].copy_(parcel.sent)
        else:
            lanes = self._neighbour_lanes()
            parcel.received[lanes].copy_(parcel.sent[lanes])
        return self

    def wait(self) -> None:
        pass


@contextmanager
def as_one_rank(model: Any, plan: Plan, inputs: Inputs) -> Iterator[tuple[Call, Engine]]:
    """The workers' own engine, for the rank with the tallest band and the most neighbours."""
    from parallel_core.compose import Fit
    from parallel_core.layers.bands import band_rows

    rank, traffic, device = 0, Traffic(), inputs["x"].device
    if plan.patch > 1:
        bands = band_rows(inputs["x"].shape[-2], Fit(model.network, plan).halvings, plan.patch)
        rank = max(range(plan.patch), key=lambda r: (len(bands[r]), 0 < r < plan.patch - 1))
    group = LocalGroup(rank, plan.patch, traffic)
    engine = Engine(model, replace(plan, cfg=1), Mesh(patch=group, patch_background=group), device)
    share = nested.take_samples(inputs, 2, range(2 // plan.cfg))
    steps = iter(range(_STEPS))

    def call() -> Any:
        step = next(steps)
        return engine.call(share | {"transformer_options": {}}, Place(0, step, -step, None))

    try:
        yield call, engine
    finally:
        engine.close()
