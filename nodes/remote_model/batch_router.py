"""Batch and CFG parallel: which samples of a step go to which replica.

Batch parallel cuts every call between its pictures. CFG parallel cuts a call between its prompts,
if ComfyUI has batched them. If it cannot, it evaluates them one after the other, and their calls
are paired. For that, the first prompt's call is held where it would leave the host, and the other
prompts are evaluated from there:

    ComfyUI                      BatchRouter                       workers
    a step's prompts ----------> evaluate          (AWAITING_FIRST)
      first prompt <------------ |
      | its call --------------> call: holds it    (HOLDING_FIRST)
      |   other prompts <------- | evaluate_others
      |   | their call --------> | call: sends both (SENT) ------> cfg_rank 0: the held call
      |   |                      | |                               cfg_rank 1: this call
      |   | their output <------ | keeps the held call's output <-
      | its output <------------ returns the kept output
    all outputs <--------------- evaluate

So ComfyUI forms the batches that it always would, and its code never runs on two threads.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import product
from typing import NamedTuple

import comfy.samplers
from torch import Tensor

from ...parallel_core.batch_part import join_parts
from ...parallel_core.layers.model_patches import PatchRejected
from ...parallel_core.layout import Axis
from ...parallel_core.plan import layout_of
from ...parallel_core.runtime.host.batch_cut import CallPart, PartCopies, cut_call, pictures_in
from ...parallel_core.runtime.job import Call, Job
from . import node_names
from .comfy_types import StepConds
from .replacement_refusals import nodes_behind

# Runs calls on the workers. Both the calls and their outputs are keyed by replica.
Send = Callable[[dict[int, Call]], dict[int, object]]
# Has ComfyUI evaluate some of a step's prompts. It returns one output for each entry of the list.
EvaluatePrompts = Callable[[StepConds], list[Tensor]]
Axes = frozenset[Axis]  # A batch is cut along these axes of the rank layout.

# For each axis: what a cut along it separates, and the name of that split.
_CUTS: dict[Axis, tuple[str, str]] = {"batch": ("pictures", "batch"), "cfg": ("prompts", "CFG")}

log = logging.getLogger("distri")


class _Outgoing(NamedTuple):
    """A call on its way to the workers, before it is cut."""

    call: Call
    chunks: int  # Its batch holds so many prompts.
    cfg_rank: int  # Its first part goes to a replica with this index.
    is_paired: bool = False  # If true, the replicas with the other `cfg_rank` are not free for it.


class _PairState(Enum):
    AWAITING_FIRST = auto()  # The first prompt has made no call yet.
    HOLDING_FIRST = auto()  # Its call waits, while ComfyUI evaluates the other prompts.
    SENT = auto()  # That call has left. Any further call of this step goes by itself.
    DROPPED = auto()  # The plan has changed under that call, so it must be built again.


class PlanChanged(Exception):
    """A call has waited for its partner, and meanwhile the run has taken another plan."""


@dataclass
class _Pair:
    """The pairing of two calls. It lasts for one `BatchRouter.evaluate`."""

    evaluate_others: Callable[[], None]
    state: _PairState = _PairState.AWAITING_FIRST
    first_call: _Outgoing | None = None
    first_output: object = None


class BatchRouter:
    """Routes a run's calls to the replicas. It lives in the host, as long as the run.

    Only if the model `has_written_policy` can the workers find out whether
    a model patch needs the part of the batch that another replica has.
    """

    def __init__(self, send: Send, has_written_policy: bool) -> None:
        self._send, self._has_written_policy = send, has_written_policy
        self._copies = PartCopies()
        self._pair: _Pair | None = None
        # A call that is not cut by prompt goes to these replicas, which hold its branch's state.
        self._cfg_rank = 0
        # Each entry has the `refusals.origins` of model patches, and a cut that they mix across.
        self._mixing_patches: set[tuple[tuple[str, ...], Axes]] = set()

    def evaluate(
        self, evaluate_prompts: EvaluatePrompts, conds: StepConds, x: Tensor, sigma: Tensor
    ) -> list[Tensor]:
        """Evaluate all prompts of a step, and pair the calls of those that are not batched."""
        with_first = _batched_with_first(conds, x, sigma)
        if all(index in with_first for index, row in enumerate(conds) if row):
            return evaluate_prompts(conds)
        cfg_ranks = [0 if index in with_first else 1 for index in range(len(conds))]
        outputs: dict[int, list[Tensor]] = {}

        def evaluate_on(cfg_rank: int) -> None:
            own = [row if cfg_ranks[i] == cfg_rank else None for i, row in enumerate(conds)]
            earlier, self._cfg_rank = self._cfg_rank, cfg_rank
            outputs[cfg_rank] = evaluate_prompts(own)
            self._cfg_rank = earlier

        self._pair = _Pair(evaluate_others=lambda: evaluate_on(1))
        try:
            evaluate_on(0)
            if 1 not in outputs:  # The first prompt made no call, as when EasyCache skips it.
                self._pair = None
                evaluate_on(1)
        finally:
            self._pair, self._cfg_rank = None, 0
        return [outputs[cfg_rank][index] for index, cfg_rank in enumerate(cfg_ranks)]

    def cuts(self, call: Call, chunks: int) -> Axes:
        """The axes along which this call's batch would be cut, if it were sent now."""
        pairing = (_PairState.AWAITING_FIRST, _PairState.HOLDING_FIRST)
        is_paired = self._pair is not None and self._pair.state in pairing
        return self._axes(_Outgoing(call, chunks, self._cfg_rank, is_paired))

    def drop_held_call(self) -> None:
        """Have the call that waits for its partner, if there is one, raise `PlanChanged`."""
        if self._pair and self._pair.state is _PairState.HOLDING_FIRST:
            self._pair.state = _PairState.DROPPED

    def unpair(self) -> None:
        """After a failure, have the rest of this step's calls go one by one."""
        self._pair, self._cfg_rank = None, 0

    def send_at_once(self, job: Job) -> None:
        """Do not pair the next call, around which a node has replaced code.

        Were it held, the other prompts would run within that. And workers have one code at a time.
        """
        pair = self._pair
        if pair and pair.state in (_PairState.AWAITING_FIRST, _PairState.HOLDING_FIRST):
            is_first = pair.state is _PairState.AWAITING_FIRST
            pair.state = _PairState.SENT if is_first else _PairState.DROPPED
            nodes = nodes_behind(job.replacements.originals) if job.replacements else "A node"
            log.warning(
                "Distri: %s replaces code around each call, so prompts that ComfyUI does not batch "
                "run one after the other, and CFG parallel gains nothing on them",
                nodes,
            )

    def call(self, call: Call, chunks: int) -> object:
        """Return the output of a call whose batch holds `chunks` conditionings."""
        pair = self._pair
        if pair and pair.state is _PairState.AWAITING_FIRST:
            return self._hold_first(pair, _Outgoing(call, chunks, cfg_rank=0, is_paired=True))
        if pair and pair.state is _PairState.HOLDING_FIRST:
            return self._send_with_first(pair, _Outgoing(call, chunks, cfg_rank=1, is_paired=True))
        return self._cut_and_send(_Outgoing(call, chunks, self._cfg_rank))[0]

    def _hold_first(self, pair: _Pair, first: _Outgoing) -> object:
        pair.state, pair.first_call = _PairState.HOLDING_FIRST, first
        pair.evaluate_others()  # ComfyUI comes back to `call` from in here.
        if pair.state is _PairState.DROPPED:
            raise PlanChanged
        if pair.state is _PairState.HOLDING_FIRST:  # The other prompts made no call.
            pair.state = _PairState.SENT
            return self._cut_and_send(first)[0]
        return pair.first_output

    def _send_with_first(self, pair: _Pair, second: _Outgoing) -> object:
        assert pair.first_call
        pair.state = _PairState.SENT
        pair.first_output, output = self._cut_and_send(pair.first_call, second)
        return output

    def _cut_and_send(self, *calls: _Outgoing) -> list[object]:
        """Send all parts of these calls at once, and return each call's whole output."""
        axes = [self._axes(outgoing) for outgoing in calls]
        parts = list(map(self._parts_by_replica, calls, axes))
        outputs = self._send({replica: part.call for own in parts for replica, part in own.items()})
        joined = []
        for outgoing, own_axes, own in zip(calls, axes, parts, strict=True):
            results = {part.samples: outputs[replica] for replica, part in own.items()}
            # A model patch may need the whole batch. The workers tell, at the first attempt to cut.
            if any(isinstance(result, PatchRejected) for result in results.values()):
                self._mixing_patches.add(
                    (node_names.origins(outgoing.call.model_patches), own_axes)
                )
                joined += self._cut_and_send(outgoing)
            else:
                self._warn_of_lost_cuts(outgoing, own_axes)
                joined.append(join_parts(results))
        return joined

    def _parts_by_replica(self, outgoing: _Outgoing, axes: Axes) -> dict[int, CallPart]:
        layout, parts = layout_of(outgoing.call.job.plan), {}
        for part in cut_call(outgoing.call, outgoing.chunks, axes, self._copies):
            cfg_rank = (outgoing.cfg_rank + part.cfg_rank) % layout.cfg
            parts[layout.replica_at(part.batch_rank, cfg_rank)] = part
        return parts

    def _axes(self, outgoing: _Outgoing) -> Axes:
        """Choose the finest cut that the plan offers and the call's model patches may bear."""
        offered = [axis for axis in _offered_axes(outgoing) if axis not in outgoing.call.uncut_axes]
        patches = outgoing.call.model_patches
        if not (offered and patches):
            return frozenset(offered)
        cuts = [frozenset(offered), *(frozenset([axis]) for axis in offered)]
        origins = node_names.origins(patches)
        untried = [cut for cut in cuts if (origins, cut) not in self._mixing_patches]
        return untried[0] if untried and self._has_written_policy else frozenset()

    def _warn_of_lost_cuts(self, outgoing: _Outgoing, axes: Axes) -> None:
        call = outgoing.call
        for axis in (axis for axis in _offered_axes(outgoing) if axis not in axes):
            if axis in call.uncut_axes and call.job.replacements:
                nodes = nodes_behind(call.job.replacements.originals)
            else:
                nodes = node_names.nodes_of(call.model_patches)
            log.warning(
                "Distri: %s may mix the %s of a batch, so %s parallel leaves them together, and "
                "some cards idle. Bypass that node, or use another split",
                nodes,
                *_CUTS[axis],
            )


def _offered_axes(outgoing: _Outgoing) -> list[Axis]:
    """The axes along which the plan has replicas, and the batch something to share among them."""
    plan, pictures = outgoing.call.job.plan, pictures_in(outgoing.call, outgoing.chunks)
    offered: list[Axis] = []
    if plan.batch > 1 and pictures > 1:
        offered.append("batch")
    if plan.cfg > 1 and pictures and outgoing.chunks > 1 and not outgoing.is_paired:
        offered.append("cfg")
    return offered


def _batched_with_first(conds: StepConds, x: Tensor, sigma: Tensor) -> set[int]:
    """The index of the first prompt, and of all that batches might connect with it."""
    parts = [
        [part for cond in row or () if (part := comfy.samplers.get_area_and_mult(cond, x, sigma))]
        for row in conds
    ]
    found = [index for index, row in enumerate(conds) if row][:1]
    for member in found:  # The list grows during the loop, which makes this a breadth-first search.
        found += [
            index
            for index, row in enumerate(parts)
            if index not in found
            and any(comfy.samplers.can_concat_cond(*pair) for pair in product(parts[member], row))
        ]
    return set(found)
