"""The planner's input, and the one way to build it: for Auto, the doctor and the benchmarks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from torch import Tensor

from ..caching.decision import SHORT_RUN
from ..engine.model_plan import sharding_for
from ..plan import Plan
from .memory import Footprint, WeightBytes, estimate_activations, footprint_of
from .model_plans import ModelPlans
from .work import Work

if TYPE_CHECKING:
    from .calibration import Calibration


@dataclass(frozen=True)
class Workload:
    """A whole step of the unsplit model: its work and its memory.

    Attributes:
        work: What one prompt computes.
        prompts: The number of prompts in a step, which is 2 with CFG.
        weights: The bytes of the model's weights.
        footprint: The bytes that one prompt takes beside the weights.
        latent_bytes: The size of one prompt's latent, which goes to each worker and comes back.
        steps: The length of the run, over which the cost of changing a plan is spread.
        resident_percent: What Set Offload keeps on the device. None keeps as much as fits.
        uses_graphs: Whether a call runs as a CUDA graph, provided that no block is offloaded.
        quantises_attention: Whether the user has chosen a kernel such as SageAttention. It is
            faster than the predictions know, and a ring cannot use it.
        calibration: What comparisons with one card have measured of this work, if any have.
    """

    work: Work
    prompts: int
    weights: WeightBytes
    footprint: Footprint
    latent_bytes: float = 0
    steps: int = 20
    resident_percent: int | None = None
    uses_graphs: bool = True
    quantises_attention: bool = False
    calibration: "Calibration | None" = None

    @property
    def is_short(self) -> bool:
        """Whether the steps differ too much for one of them to stand in for the next."""
        return self.steps <= SHORT_RUN

    @property
    def pictures(self) -> int:
        """The size of the latent's batch. One prompt's work and memory are for all of them."""
        return self.footprint.pictures


def build_workload(
    model_plans: ModelPlans,
    work: Work,
    latent: Tensor,
    prompts: int,
    *,
    weights: WeightBytes | None = None,
    footprint: Footprint | None = None,
    steps: int = 20,
    resident_percent: int | None = None,
    uses_graphs: bool = True,
    quantises_attention: bool = False,
) -> Workload:
    """`work` and `latent` are those of one prompt.

    A ComfyUI run gives its own `weights` and `footprint`, since it knows the dtypes that weights
    will have on a device, and has an estimate of the activations.
    """
    if footprint is None:
        counted = footprint_of(model_plans.with_tokens_split(), latent.shape, latent.itemsize)
        footprint = replace(counted, activations=estimate_activations(work))
    if weights is None:
        sizes = {id(weight): weight.nbytes for weight in model_plans.network.parameters()}
        weights = weight_bytes(model_plans, sizes)
    policy = model_plans.checked(Plan()).policy
    return Workload(
        work,
        prompts,
        weights,
        footprint,
        latent.nbytes,
        steps,
        resident_percent,
        uses_graphs and policy is not None and not policy.eager_because,
        quantises_attention,
    )


def weight_bytes(model_plans: ModelPlans, sizes: Mapping[int, int]) -> WeightBytes:
    """`sizes` has the bytes that each parameter takes on a device, by its `id`."""
    shardable = 0
    if model_plans.can_run(Plan(tp=2)):
        refs = sharding_for(model_plans.network, Plan(tp=2), rank=0).specs
        shardable = sum(sizes.get(id(getattr(*ref)), 0) for ref in refs)
    blocks = [
        sum(sizes[id(weight)] for weight in block.parameters())
        for block in model_plans.checked(Plan()).streamable()
    ]
    return WeightBytes.of(sum(sizes.values()), shardable, blocks)
