"""One rank's part of a self-test: a few steps of a small model, through the workers' own engine."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..comm.mesh import Mesh
from ..engine.engine import Engine
from ..engine.model_plan import sharding_for
from ..layers.branch_state import StepInfo
from ..nested import Inputs
from ..plan import Plan
from .models import CHANNELS, seeded

BATCH = 2
_STEPS = 4  # even in a stale mode that is a rehearsal, a capture and a replay on new inputs
_SIDES = (37, 7)  # odd, with a row for each of the most workers that there can be


@dataclass
class _Denoiser:
    network: nn.Module

    def forward(self, inputs: Inputs) -> Any:
        return self.network(**inputs)


def run_steps(
    name: str, plan: Plan, mesh: Mesh, device: torch.device, dtype: torch.dtype, samples: range
) -> dict[str, Any]:
    """The results `[steps, samples, ...]`, both eager and with graphs, and how many replayed."""
    network = seeded(name).to(device, dtype)
    sharding_for(network, plan, mesh.tp.rank).cut_weights()
    generator = torch.Generator().manual_seed(1)
    latents = torch.randn(_STEPS, BATCH, CHANNELS, *_SIDES, generator=generator)
    latents = latents[:, samples.start : samples.stop].to(device, dtype)

    def results(engine: Engine) -> Tensor:
        calls = (({"x": x}, StepInfo(0, step, -step, None)) for step, x in enumerate(latents))
        return torch.stack(
            [engine.call(*call).to("cpu", torch.float32, copy=True) for call in calls]
        )

    found: dict[str, Any] = {}
    # TF32, which convolutions use by default, is further from fp32 than a split may be.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for mode in ("eager", "with graphs"):
            engine = Engine(_Denoiser(network), plan, mesh, device)
            if mode == "eager":
                engine.run_eagerly("this is the reference")
            found |= {mode: results(engine), "report": engine.report()}
            engine.close()
    return found
