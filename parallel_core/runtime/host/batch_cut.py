"""Cuts one call into those that the replicas get. A run and its proof both cut by this."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ... import nested
from ...batch_part import BatchPart
from ...layout import Axis
from ...plan import split, split_pictures
from ..job import Call
from ..payloads import BatchSlice


class CallPart(NamedTuple):
    """One part of a cut call, with its indices along the layout's `batch` and `cfg` axes."""

    batch_rank: int
    cfg_rank: int
    samples: BatchPart
    call: Call


class PartCopies:
    """Keeps the parts that had to be copied out of a snapshot, for as long as that snapshot lives.

    A prompt or a ControlNet's hint is the same tensor at every step. With this its parts are too,
    so they are neither copied nor compared again. A run has one, in the host.
    """

    def __init__(self) -> None:
        self._copies = WeakTensorKeyDictionary()  # For each whole tensor, its copies by part.

    def take(self, samples: BatchPart, whole: Tensor) -> Tensor:
        if samples.is_contiguous or whole.shape[:1] != (samples.batch_size,):
            return samples.take(whole)  # Keeping a view would keep `whole` alive.
        copies = self._copies.setdefault(whole, {})
        if samples not in copies:
            copies[samples] = samples.take(whole)
        return copies[samples]


def pictures_in(call: Call, chunks: int) -> int:
    """How many samples each of the call's `chunks` prompts has, or 0 if they differ in that."""
    pictures, rest = divmod(len(nested.tensors(call.inputs)[0]), chunks)
    return 0 if rest else pictures


def cut_call(
    call: Call, chunks: int, axes: Collection[Axis], copies: PartCopies | None = None
) -> list[CallPart]:
    """Cut a batch of `chunks` prompts: by picture if `axes` has "batch", by prompt if "cfg".

    A replica for which no picture is left gets no part.
    """
    if not axes:
        batch = len(nested.tensors(call.inputs)[0])
        return [CallPart(0, 0, BatchPart(range(1), range(batch), 1, batch), call)]
    plan, pictures = call.job.plan, pictures_in(call, chunks)
    columns = split_pictures(plan, pictures) if "batch" in axes else [range(pictures)]
    rows = split(chunks, plan.cfg if "cfg" in axes else 1)
    parts = []
    for (batch_rank, column), (cfg_rank, row) in product(enumerate(columns), enumerate(rows)):
        if (samples := BatchPart(row, column, chunks, pictures)).size:
            parts.append(CallPart(batch_rank, cfg_rank, samples, _with_only(call, samples, copies)))
    return parts


def _with_only(call: Call, samples: BatchPart, copies: PartCopies | None) -> Call:
    take = partial(copies.take, samples) if copies and call.is_snapshot else samples.take
    # The options stay whole. Their sigmas have an entry for each picture and not for each sample,
    # and a model patch, which sees a batch of the whole size, may read all of them.
    options = dict(call.inputs["transformer_options"])
    # A ControlNet repeats one residual for several blocks, and that must travel only once.
    inputs = nested.map_distinct(take, call.inputs | {"transformer_options": None})
    if cond_or_uncond := options.get("cond_or_uncond"):
        options["cond_or_uncond"] = cond_or_uncond[samples.prompts.start : samples.prompts.stop]
    batch_slice = None
    if call.model_patches:
        batch_slice = BatchSlice(
            samples=samples._asdict(),
            cond_or_uncond=cond_or_uncond or [],
            is_first_step=call.step_info.step == 0,
        )
    return replace(call, inputs=inputs | {"transformer_options": options}, batch_slice=batch_slice)
