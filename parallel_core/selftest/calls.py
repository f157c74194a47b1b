"""One rank's part of a self-test: a few steps of a small model, through the workers' own engine."""

from dataclasses import dataclass
from typing import TypedDict

import torch
from torch import Tensor, nn

from ..comm.mesh import Mesh
from ..engine.engine import Engine
from ..engine.model_plan import sharding_for
from ..engine.reports import EngineReport
from ..layers.branch_state import StepInfo
from ..nested import Inputs
from ..plan import Plan
from .models import CHANNELS, seeded

BATCH = 2
_STEPS = 4  # Even in a stale mode these hold a warm-up, a capture and a replay on new inputs.
_SIDES = (37, 7)  # Both are odd, and there is a row for each of up to 32 workers.


@dataclass
class _Denoiser:
    network: nn.Module

    def forward(self, inputs: Inputs) -> Tensor:
        return self.network(**inputs)


class SelfTestResult(TypedDict):
    """The outputs `[steps, samples, ...]` of the same steps, run twice."""

    eager: Tensor
    with_graphs: Tensor
    report: EngineReport  # This is the second run's, and says how many calls were replayed.


def run_steps(
    name: str, plan: Plan, mesh: Mesh, device: torch.device, dtype: torch.dtype, samples: range
) -> SelfTestResult:
    network = seeded(name).to(device, dtype)
    sharding_for(network, plan, mesh.tp.rank).cut_weights()
    generator = torch.Generator().manual_seed(1)
    latents = torch.randn(_STEPS, BATCH, CHANNELS, *_SIDES, generator=generator)
    latents = latents[:, samples.start : samples.stop].to(device, dtype)

    def run(eager_because: str | None) -> tuple[Tensor, EngineReport]:
        engine = Engine(_Denoiser(network), plan, mesh, device)
        if eager_because:
            engine.run_eagerly(eager_because)
        calls = (({"x": x}, StepInfo(0, step, -step, None)) for step, x in enumerate(latents))
        outputs = [engine.call(*call).to("cpu", torch.float32, copy=True) for call in calls]
        report = engine.report()
        engine.close()
        return torch.stack(outputs), report

    # TF32, which convolutions use by default, is further from fp32 than a split may be.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        eager, _ = run("this is the reference")
        with_graphs, report = run(None)
    return SelfTestResult(eager=eager, with_graphs=with_graphs, report=report)
