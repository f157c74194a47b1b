"""What the host wants computed: a `Job` lasts for a run, and a `Call` for one forward.

These objects stay in the host. `input_cache.py` and `host/placement.py` turn them into requests.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..comfyui.gguf.file import is_gguf
from ..comfyui.lora import Patches, size_of
from ..comfyui.source import Source
from ..layers.branch_state import StepInfo
from ..layers.patch.bands import Bands
from ..layout import Axis
from ..nested import Inputs
from ..plan import Plan, replica_plan, tp_ratios
from .patch_serializer import SerializedPatches
from .payloads import BatchSlice, Fields, ModelId
from .replacements import Replacements

controlnet_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class ControlNetSpec:
    """A ControlNet that the workers run, with all that they need to build it."""

    number: int  # The workers know it by this number for as long as ComfyUI keeps it.
    config: Fields
    weights: dict[str, Tensor]
    nbytes: int  # This is its whole size on a device, before any sharding.
    # A call runs so many blocks of a transformer's ControlNet, counting each use in a chain. Each
    # leaves a residual of this width. A UNet's ControlNet has zeros here.
    blocks: int = 0
    width: int = 0
    is_second_model: bool = False  # If set, a model patch holds and runs it, and it is never cut.

    def largest_shard_bytes(self, plan: Plan) -> float:
        """The bytes on the rank that has the largest shard."""
        ratios = [1] if self.is_second_model else tp_ratios(plan)
        return self.nbytes * max(ratios) / sum(ratios)


@dataclass(frozen=True)
class Job:
    """A model with its LoRAs, and the plan and devices that it runs on."""

    model_id: ModelId
    source: Source
    lora_patches_id: Hashable  # Equal ids mean equal `lora_patches`, which are slow to compare.
    lora_patches: Patches
    plan: Plan
    devices: tuple[str, ...]  # There is one for each rank.
    resident_percent: int | None = None  # None keeps as many blocks on the device as fit.
    controlnets: tuple[ControlNetSpec, ...] = ()
    replacements: Replacements | None = None

    @property
    def group_plan(self) -> Plan:
        """The plan that a worker sees. The host cuts the batch, so this one is a replica's."""
        return replica_plan(self.plan)

    @property
    def resident_lora_bytes(self) -> int:
        """LoRAs merge into other weights, but stay on the device beside those of a GGUF file."""
        return size_of(self.lora_patches) if is_gguf(self.source.path) else 0


@dataclass(frozen=True)
class Call:
    """One replica's part of a denoiser call."""

    job: Job
    inputs: Inputs
    step_info: StepInfo
    # The entries of `transformer_options` that hold code travel pickled, and not in `inputs`.
    serialized_patches: SerializedPatches | None = None
    model_patches: Sequence[object] = ()  # The originals stay here, so errors can name the nodes.
    # In a UNet this gives the bands as a token rank sees them, to cut a ControlNet's residuals.
    bands: Callable[[int], Bands] | None = None
    # In a transformer the residual with this index is added after the gather, so it stays whole.
    last_block: int | None = None
    unsplit: bool = False  # If set, every rank computes all bands or tokens.
    uncut_axes: frozenset[Axis] = frozenset()  # Replaced code mixes the batch along these.
    # The host makes these checks while the workers compute. If they raise, the output is dropped.
    late_checks: Callable[[], None] = lambda: None
    batch_slice: BatchSlice | None = None  # It is set only if model patches see a cut batch.
    is_snapshot: bool = False  # If set, nothing will ever write into the tensors of `inputs`.
