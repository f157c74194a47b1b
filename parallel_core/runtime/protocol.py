"""The one table of all that a host can ask of a worker.

`Requests` lists each request with its arguments, its result and its rules. `worker.Worker`
implements it, and the host builds each message from it, so mypy checks both ends:

    pool.ask(dict.fromkeys(ranks, request(Requests.memory, model=model_id)))

`payloads.py` has the records, and `messages.py` turns them into bytes.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Concatenate, Generic, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from ..comfyui.lora import Patches
from ..comfyui.setup import HostDescription
from ..comm.rendezvous import Rendezvous
from ..offload.residency import OffloadBuffer
from ..proof.activations import Activations
from ..proof.fewer_blocks import Shortcuts
from ..proof.passes import Measured, Reference
from ..selftest.calls import SelfTestResult
from ..torch_flags import TorchFlags
from .payloads import (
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

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Rules:
    """How a request is treated, beside what it does."""

    # Another machine's agent refuses it, because it carries code or is not meant for a network.
    local_only: bool = False
    # A `ValueError` in it concerns the user's files, and no other rank waits, so the pool stays.
    may_refuse: bool = False


RULES: dict[str, Rules] = {}  # It has an entry for each method of `Requests`, and no other.


def _request(
    *, local_only: bool = False, may_refuse: bool = False
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    def register(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        RULES[method.__name__] = Rules(local_only, may_refuse)
        return method

    return register


class Requests(Protocol):
    """A worker answers these one at a time, in the order in which they were sent."""

    # Starting and joining.

    @_request()
    def start(self, *, device: str, host: HostDescription | None) -> None:
        """Take a device, and import ComfyUI. Without a `host` the worker can open no model."""

    @_request()
    def use_torch_flags(self, *, flags: TorchFlags) -> None:
        """Compute with the host's choice of kernels and precision, until the next such request."""

    @_request()
    def join(
        self,
        *,
        plan: Fields,
        rank: int,
        rendezvous: Rendezvous | None,
        backend: str,
        cpu_backend: str,
        threads: int,
    ) -> None:
        """Form a plan's process groups with the rest of this replica, and test the links."""

    @_request()
    def leave(self) -> None:
        """Drop the plan's process groups, and the CUDA graphs that hold their collectives."""

    @_request()
    def join_aux(self, *, rendezvous: Rendezvous, backend: str, rank: int, size: int) -> None:
        """Form the process group for auxiliary tasks, which leaves the plan's groups alone."""

    @_request()
    def leave_aux(self) -> None:
        """Drop the process group for auxiliary tasks."""

    # Placing a model's weights.

    @_request(may_refuse=True)
    def open(self, *, model: ModelId, source: Fields, plan: Fields) -> None:
        """Map a model's file, and work out this rank's shard of each weight."""

    @_request(may_refuse=True)
    def weight_sizes(self, *, model: ModelId, plan: Fields) -> ShardSizes:
        """Return the bytes of this rank's weights, and of each block that may stream."""

    @_request()
    def limit_memory(self, *, model: ModelId, nbytes: float) -> MemoryUse:
        """Let torch allocate at most `nbytes` on this worker's GPU."""

    @_request(may_refuse=True)
    def place(
        self,
        *,
        model: ModelId,
        lora_keys: list[str],
        streamed_blocks: int,
        buffer: OffloadBuffer | None,
        fill: bool,
        pinned_bytes: int,
    ) -> None:
        """Put the weights on the device, but for `lora_keys`, which `apply_loras` will place.

        So many `streamed_blocks` go into `buffer` instead, which this rank writes only if `fill`
        is set. Other models have already pinned `pinned_bytes` of this machine's RAM.
        """

    @_request(may_refuse=True)
    def apply_loras(self, *, model: ModelId, lora_patches: Patches) -> None:
        """Patch some weights whole, then cut and place them."""

    @_request(local_only=True)
    def keep_controlnets(self, *, model: ModelId, configs: dict[int, Fields]) -> None:
        """Drop all ControlNets but those with these numbers, and build the new ones empty."""

    @_request(local_only=True)
    def fill_controlnet(self, *, model: ModelId, number: int, weights: dict[str, Tensor]) -> None:
        """Place some weights of a ControlNet."""

    @_request(local_only=True)
    def replace_code(
        self, *, model: ModelId, code: EncodedPatches | None, names: frozenset[str]
    ) -> None:
        """Run the model with these replacements from now on. `names` are all names in them."""

    # Running.

    @_request()
    def call(
        self,
        *,
        model: ModelId,
        plan: Fields,
        step_info: Fields,
        inputs: EncodedInputs,
        unsplit: bool,
        batch_slice: BatchSlice | None,
        shares_batch: bool,
        eager_because: str | None,
    ) -> CallResult:
        """Run this rank's part of one denoiser call.

        With `shares_batch`, other replicas have the rest of the same batch, and all of them vote
        through the host on skipping the call. An `eager_because` forbids CUDA graphs.
        """

    @_request()
    def call_method(
        self, *, model: ModelId, plan: Fields, call: MethodCall, eager_because: str | None
    ) -> object:
        """Run a method of the denoiser on all tokens, with the ranks that hold its other shards.

        The whole replica gets this request, and its first rank returns the output.
        """

    @_request(may_refuse=True)
    def call_method_unplaced(
        self, *, model: ModelId, call: MethodCall, lora_patches: Patches
    ) -> UnplacedResult:
        """Run such a method alone, on a model that is open and whole. No weight stays loaded."""

    @_request()
    def finish(self, *, model: ModelId) -> RunReport:
        """End a run: forget its cached inputs and model patches, and say what it did."""

    # Proving a split. None of these changes what a run has in the worker.

    @_request()
    def prove_whole(
        self, *, model: ModelId, inputs: EncodedInputs, parts: list[EncodedInputs], all_blocks: bool
    ) -> Reference | str:
        """Run the whole model, also on any `parts` of the batch, or say why that cannot be done."""

    @_request()
    def prove_split(
        self,
        *,
        model: ModelId,
        plan: Fields,
        inputs: EncodedInputs,
        unsplit: bool,
        activations: Activations,
        shortcuts: Shortcuts,
    ) -> Measured:
        """Run this rank's part of the split, and compare it with the whole model's."""

    @_request()
    def prove_rounding(
        self,
        *,
        model: ModelId,
        inputs: EncodedInputs,
        activations: Activations,
        shortcuts: Shortcuts,
    ) -> Measured | str:
        """Run the whole model with other rounding errors, or say why that cannot be done."""

    # Freeing memory, from the least that can go to the most.

    @_request()
    def memory(self, *, model: ModelId) -> MemoryUse:
        """Return what this worker holds, and free nothing."""

    @_request()
    def take_peak_memory(self) -> int | None:
        """Return the most that this worker has held on its GPU since the last such request."""

    @_request()
    def trim(self, *, model: ModelId) -> MemoryUse:
        """Free the graphs, stale buffers and caches. The weights stay."""

    @_request()
    def evict(self, *, model: ModelId, nbytes: float) -> Eviction:
        """Trim, and take at least `nbytes` of weights off the device."""

    @_request()
    def release(self, *, model: ModelId) -> None:
        """Free the device. The file stays mapped, and the offload buffer stays filled."""

    @_request()
    def drop_offload_buffer(self, *, model: ModelId) -> None:
        """Unmap the RAM from which blocks stream, so that the host can free it."""

    @_request()
    def close(self, *, model: ModelId) -> None:
        """Forget the model."""

    # Auxiliary tasks, between runs. With `joined` they use the group of `join_aux`.

    @_request()
    def gpu_memory(self) -> GpuMemory:
        """Return what is free on this worker's GPU, and what the worker holds there."""

    @_request()
    def measure(self, *, dtype: torch.dtype, joined: bool, threads: int) -> Measurement:
        """Time the device, and its link to the other ranks."""

    @_request()
    def has_decoder(self, *, name: Hashable) -> bool:
        """Tell whether this VAE is the one that the worker has."""

    @_request()
    def open_decoder(
        self,
        *,
        name: Hashable,
        weights: dict[str, Tensor],
        metadata: dict[str, str],
        dtype: torch.dtype,
        outline: str,
        threads: int,
    ) -> bool:
        """Build a VAE in the last one's place, and tell whether its decoder has that `outline`."""

    @_request()
    def decode(
        self, *, latent: Tensor, heights: list[int], seed: int, joined: bool, threads: int
    ) -> Tensor | None:
        """Decode this rank's band of a latent, if it has one. The bands have those `heights`."""

    # For the `distri` command.

    @_request(local_only=True)
    def self_test(
        self, *, name: str, plan: Fields, dtype: torch.dtype, samples: range
    ) -> SelfTestResult:
        """Run a few steps of a small built-in model on those `samples` of its batch."""

    @_request(local_only=True)
    def join_world(
        self, *, rendezvous: Rendezvous, backend: str, rank: int, size: int, threads: int
    ) -> None:
        """Form torch's default process group, as `torchrun` would, and test the links."""

    @_request(local_only=True)
    def run_function(self, *, module: str, name: str, arguments: Mapping[str, object]) -> object:
        """Import a function, and call it with this worker's device and the `arguments`."""


@dataclass(frozen=True, eq=False)
class Request(Generic[_Result]):
    """One message to a worker. The type parameter is that of the worker's answer."""

    name: str
    arguments: Mapping[str, object]


def request(
    method: Callable[Concatenate[Requests, _Arguments], _Result],
    /,
    *args: _Arguments.args,
    **kwargs: _Arguments.kwargs,
) -> Request[_Result]:
    """Build the message that has a worker run `method`, which is a member of `Requests`."""
    assert not args, "All arguments of a request are keywords."
    return Request(method.__name__, kwargs)
