"""The records that travel between the host and its workers, in requests and in replies.

They are `TypedDict`s, which are plain dicts at run time. No class of this package may travel,
because ComfyUI imports the package under another name than the workers do.
"""

from collections.abc import Hashable
from typing import Any, Literal, TypedDict

from torch import Tensor

from ..engine.reports import CallStats

ModelId = Hashable  # The host numbers each model that it loads.
Fields = dict[str, Any]  # A `Plan`, `Source` or `StepInfo` travels as its constructor's keywords.

# A worker answers each request with one "result" or "error". The other kinds come in between.
# "exit" and "pid" come from whoever reads the worker's pipe, and not from the worker itself.
ReplyKind = Literal["result", "error", "vote", "log", "heartbeat", "exit", "pid"]
# A warning of ComfyUI's or of another pack's begins with this, in a "log" reply and in the status.
NOT_OURS = "ComfyUI's log says: "


class EncodedPatches(TypedDict):
    """Nodes' model patches and attention overrides, which are code."""

    pickles: dict[str, bytes]  # There is one for each kind: "patches" and "override".
    # Each tensor that the pickles refer to by number, with whether it was on a GPU. None stands
    # for one that the worker already has. The worker drops those that are not listed.
    tensors: dict[int, tuple[Tensor, bool] | None]
    answers: dict[str, tuple[object, bool] | None]  # The same goes for these, by a question's key.


class Question(TypedDict):
    """A model patch's call of a method of its VAE, which only the host can run."""

    key: str  # This is a digest of all that follows.
    vae: int
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class EncodedInputs(TypedDict):
    """A call's arguments, less what the worker already has. `input_cache.py` has both ends."""

    tree_spec: object  # The arguments, with `...` in place of each tensor.
    entry: int  # The entry of the worker's cache that holds this branch's last tensors.
    tensors: list[Tensor | None]  # None stands for a tensor that has not changed.
    residuals: object  # A ControlNet's output, cut for this rank, or None.
    patches: EncodedPatches | None


class BatchSlice(TypedDict):
    """Where a replica's samples lie in the whole batch, for model patches that see a batch."""

    samples: Fields  # These are the fields of a `BatchPart`.
    cond_or_uncond: list[int]  # This is ComfyUI's list for the whole batch.
    is_first_step: bool


class CallResult(TypedDict):
    """One rank's answer to a call."""

    # Only a replica's first rank sends it, since all have the same. It may be a `Question`.
    output: object
    rejection: str | None  # If a model patch stopped the call, this is `PatchRejected`'s reason.
    seconds: float
    waited: float  # The part of those seconds that the rank's CPU waited for other ranks.
    stats: CallStats


class MethodCall(TypedDict):
    """A call of one of the denoiser's methods, from outside its forward."""

    path: str  # The method's name, after the path of its layer if that is not the denoiser.
    args: list[Any]
    kwargs: dict[str, Any]


class UnplacedResult(TypedDict):
    """The answer to such a call, of a model that is not placed."""

    output: object
    read_keys: list[str]  # These are ComfyUI's keys of the weights that the method has read.


class _MemoryOnAnyDevice(TypedDict):
    held: int  # For the model that was asked about. On a GPU that includes graphs and buffers.
    others: int  # For the weights of the worker's other models.


class MemoryUse(_MemoryOnAnyDevice, total=False):
    """A worker's bytes on its device. Only a GPU reports `free` and `peak`."""

    free: int
    peak: int


class GpuMemory(TypedDict):
    """A GPU's bytes as one worker sees them, whatever its models. Both are zero on a CPU."""

    free: int
    reserved: int  # What torch's allocator holds in this worker.


class ShardSizes(TypedDict):
    """The bytes of one rank's weights. These are the fields of `WeightSizes`."""

    total: int
    blocks: list[int]


class Eviction(TypedDict):
    keys: list[str]  # ComfyUI's keys for the weights that left the device.
    memory: MemoryUse


class RunReport(TypedDict, total=False):
    """What one rank did during a run. It always reports its `memory`.

    The keys up to `traffic` are those of `EngineReport`, and a rank without an engine lacks them.
    """

    exact: int
    stale: int
    skipped: int
    unsplit: int
    replayed: int
    skipped_steps: list[int]
    compiled: int
    cache: str | None
    eager_because: str | None
    traffic: dict[str, dict[str, int]]
    streamed_bytes: int
    most_samples: int  # The largest batch of any of its calls, which is 0 if the rank has idled.
    controlnet_bytes: int  # The weights of the ControlNets that this rank holds.
    memory: MemoryUse


class Measurement(TypedDict):
    speed: dict[str, float]  # These are the fields of `Speed`.
    link: dict[str, float] | None  # These are the fields of `Link`, if the ranks are joined.


class Failure(TypedDict):
    """The value of an "error" reply."""

    summary: str  # The exception's class and message.
    refusal: str | None  # The bare message, if the error is about the user's input or files.
    traceback: str
    out_of_memory: bool
    broke_capture: bool
    fatal: bool  # Other ranks may be waiting for this one, so the whole pool must end.


class Progress(TypedDict):
    """The value of a "heartbeat" reply."""

    count: int  # It grows as long as the worker advances.
    where: str  # The innermost function, with its file and line.
    is_waiting: bool  # True if the worker is waiting for other ranks, or for its GPU.
