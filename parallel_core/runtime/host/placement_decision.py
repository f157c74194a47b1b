"""Where a model's weights are, and what must move for a job. This module sends no request.

    CLOSED --open--> MAPPED --place--> PLACING --> PLACED --trim--> TRIMMED
                       ^                              ^------use-------'
                       '--release, from any later state

`placement.py` gathers the facts, calls `decide`, and carries the decision out.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import torch

from ...hardware.memory import gigabytes
from ...offload.residency import WeightSizes
from ...planning.memory import MemoryNeed
from ..job import Job


class State(Enum):
    CLOSED = auto()  # The workers have not opened the file.
    MAPPED = auto()  # The file is open, and nothing is on a device.
    PLACING = auto()  # Some weights may be on a device. It stays so after a cancel or a refusal.
    PLACED = auto()  # The weights are in place, and calls may have added graphs and buffers.
    TRIMMED = auto()  # The weights are in place, and nothing else is on the devices.


class Action(Enum):
    KEEP = auto()
    RESTORE = auto()  # Only the weights that were evicted are placed again.
    PLACE = auto()


class Contents(NamedTuple):
    """What distinguishes two placings of one model, beside the number of streamed blocks."""

    lora_patches_id: Hashable
    # A feature cache changes which blocks may stream. This is 0 while none does.
    streamable_blocks: int


@dataclass(frozen=True)
class WeightsRecord:
    """What the host knows of one model's weights in the workers."""

    streamed_blocks: tuple[int, ...]  # There is a count for each rank. It outlasts a release.
    state: State = State.CLOSED
    contents: Contents | None = None  # It is valid while the weights are in place.
    # By rank, the keys of placed weights that have left the device for another model's sake.
    evicted: Mapping[int, frozenset[str]] = field(default_factory=dict)

    @property
    def is_placed(self) -> bool:
        return self.state in (State.PLACED, State.TRIMMED)

    @property
    def occupies_devices(self) -> bool:
        return self.is_placed or self.state is State.PLACING


@dataclass(frozen=True)
class Decision:
    action: Action
    streamed_blocks: tuple[int, ...]
    contents: Contents
    trim_first: bool = False  # If set, graphs, stale buffers and caches go before weights move.


def decide(
    record: WeightsRecord,
    job: Job,
    sizes: Sequence[WeightSizes],
    usable_bytes: Sequence[float],
    need: MemoryNeed,
    mid_run: bool = False,
) -> Decision:
    """Choose what each rank streams, and what must be done to get there from `record`.

    `sizes` and `usable_bytes` have an entry for each rank. The usable bytes are those that are
    free, and those that this model already holds. Raises if a rank's weights cannot fit.
    """
    counts = tuple(
        _streamed_blocks(job, rank, sizes[rank], usable_bytes[rank], need, earlier)
        for rank, earlier in enumerate(record.streamed_blocks)
    )
    contents = Contents(job.lora_patches_id, len(sizes[0].blocks) if any(counts) else 0)
    if record.is_placed and (record.contents, record.streamed_blocks) == (contents, counts):
        return Decision(Action.RESTORE if record.evicted else Action.KEEP, counts, contents)
    # A hook LoRA changes the weights within a run, whose stale buffers and caches must then stay.
    # They cannot if blocks stream, since the engine's wrappers lie around the streamer's.
    keeps_state = mid_run and record.is_placed and not any((*counts, *record.streamed_blocks))
    return Decision(Action.PLACE, counts, contents, trim_first=not keeps_state)


def _streamed_blocks(
    job: Job, rank: int, sizes: WeightSizes, usable_bytes: float, need: MemoryNeed, earlier: int
) -> int:
    if job.resident_percent is not None:
        count, remedy = sizes.count_for(job.resident_percent), "Lower resident_percent, or use"
    else:
        for_weights = usable_bytes - need.for_rank(job.plan, rank).min_bytes
        count, remedy = sizes.count_to_fit(for_weights), "Use"
        if count:
            # One spare block streams too. Free memory can then rise or fall by a block
            # without the weights being placed again.
            most = len(sizes.blocks)
            count = earlier if count <= earlier <= min(count + 2, most) else min(count + 1, most)
    # Activations are only estimated, so a run is refused only if its weights alone do not fit.
    if sizes.on_device(count) > usable_bytes:
        raise torch.cuda.OutOfMemoryError(
            f"With {count} of its {len(sizes.blocks)} blocks streamed, this model still needs "
            f"{gigabytes(sizes.on_device(count))} on {job.devices[rank]}, which has "
            f"{gigabytes(max(usable_bytes, 0))}. {remedy} an fp8 weight_dtype or a smaller GGUF "
            "file, tensor parallel or a device with more free memory."
        )
    return count
