"""CFG parallel: which part of a step goes to which of the two CFG groups.

If ComfyUI batches the prompts into one call, that call is cut in two. If it cannot batch them, it
evaluates them one after the other, and their calls are paired. For that, the first prompt's call
is held where it would leave the host, and the other prompts are evaluated from there:

    ComfyUI                      CfgParallel                       workers
    a step's prompts ----------> evaluate          (AWAITING_FIRST)
      first prompt <------------ |
      | its call --------------> call: holds it    (HOLDING_FIRST)
      |   other prompts <------- | evaluate_others
      |   | their call --------> | call: sends both (SENT) ------> group 0: the held call
      |   |                      | |                               group 1: this call
      |   | their output <------ | keeps the held call's output <-
      | its output <------------ returns the kept output
    all outputs <--------------- evaluate

So ComfyUI forms the batches that it always would, and its code never runs on two threads.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import product

import comfy.samplers
from torch import Tensor

from ...parallel_core import nested
from ...parallel_core.layers.model_patches import PatchRejected
from ...parallel_core.plan import split
from ...parallel_core.runtime.job import Call
from ...parallel_core.runtime.payloads import CfgSlice
from . import refusals
from .comfy_types import StepConds
from .run_warnings import RunWarnings

# Runs calls on the workers. Both the calls and their outputs are keyed by `cfg_rank`.
Send = Callable[[dict[int, Call]], dict[int, object]]
# Has ComfyUI evaluate some of a step's prompts. It returns one output for each entry of the list.
EvaluatePrompts = Callable[[StepConds], list[Tensor]]


class _PairState(Enum):
    AWAITING_FIRST = auto()  # The first prompt has made no call yet.
    HOLDING_FIRST = auto()  # Its call waits, while ComfyUI evaluates the other prompts.
    SENT = auto()  # That call has left. Any further call of this step goes by itself.
    DROPPED = auto()  # The plan has changed under that call, so it must be built again.


class PlanChanged(Exception):
    """A call has waited for its partner, and meanwhile the run has taken another plan."""


@dataclass
class _Pair:
    """The pairing of two calls. It lasts for one `CfgParallel.evaluate`."""

    evaluate_others: Callable[[], None]
    state: _PairState = _PairState.AWAITING_FIRST
    first_call: Call | None = None
    first_output: object = None


class CfgParallel:
    """Routes a run's calls to the CFG groups. It lives in the host, as long as the run.

    Only if the model `has_written_policy` can the workers find out whether
    a model patch needs the part of the batch that the other group has.
    """

    def __init__(self, send: Send, warnings: RunWarnings, has_written_policy: bool) -> None:
        self._send, self._warnings, self._has_written_policy = send, warnings, has_written_policy
        self._pair: _Pair | None = None
        # A call that is not cut goes to this group, which holds its branch's stale state and cache.
        self._cfg_rank = 0
        # These model patches were found to mix samples. Each entry is a `refusals.origins`.
        self._mixing_patches: set[tuple[str, ...]] = set()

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

    def cuts(self, call: Call, chunks: int) -> bool:
        """Whether this call's batch would be cut between the CFG groups, and not sent whole."""
        pairing = (_PairState.AWAITING_FIRST, _PairState.HOLDING_FIRST)
        is_paired = self._pair and self._pair.state in pairing
        if (
            call.job.plan.cfg == 1
            or is_paired
            or (call.model_patches and not self._has_written_policy)
        ):
            return False
        return chunks > 1 and len(nested.tensors(call.inputs)[0]) % chunks == 0

    def drop_held_call(self) -> None:
        """Have the call that waits for its partner, if there is one, raise `PlanChanged`."""
        if self._pair and self._pair.state is _PairState.HOLDING_FIRST:
            self._pair.state = _PairState.DROPPED

    def call(self, call: Call, chunks: int) -> object:
        """Return the output of a call whose batch holds `chunks` conditionings."""
        if call.job.plan.cfg == 1:
            return self._send({0: call})[0]
        if chunks == 1 or not call.model_patches:
            return self._pair_or_cut(call, chunks)
        # A model patch may need the whole batch. The workers tell, at the first attempt to cut.
        origins = refusals.origins(call.model_patches)
        if self._has_written_policy and origins not in self._mixing_patches:
            try:
                return self._pair_or_cut(call, chunks)
            except PatchRejected:
                self._mixing_patches.add(origins)
        self._warnings.warn(
            f"{refusals.nodes_of(call.model_patches)} may mix the prompts of a batch, "
            "so CFG parallel leaves them together"
        )
        return self._pair_or_cut(call, chunks=1)

    def _pair_or_cut(self, call: Call, chunks: int) -> object:
        pair = self._pair
        if pair and pair.state is _PairState.AWAITING_FIRST:
            return self._hold_first(pair, call)
        if pair and pair.state is _PairState.HOLDING_FIRST:
            return self._send_with_first(pair, call)
        parts = {(self._cfg_rank + i) % 2: part for i, part in enumerate(cut_batch(call, chunks))}
        outputs = self._send(parts)
        return nested.join_samples([outputs[cfg_rank] for cfg_rank in parts])

    def _hold_first(self, pair: _Pair, call: Call) -> object:
        pair.state, pair.first_call = _PairState.HOLDING_FIRST, call
        pair.evaluate_others()  # ComfyUI comes back to `call` from in here.
        if pair.state is _PairState.DROPPED:
            raise PlanChanged
        if pair.state is _PairState.HOLDING_FIRST:  # The other prompts made no call.
            pair.state = _PairState.SENT
            return self._send({0: call})[0]
        return pair.first_output

    def _send_with_first(self, pair: _Pair, call: Call) -> object:
        assert pair.first_call
        pair.state = _PairState.SENT
        outputs = self._send({0: pair.first_call, 1: call})
        pair.first_output = outputs[0]
        return outputs[1]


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


def cut_batch(call: Call, chunks: int) -> list[Call]:
    """Cut a batch in two between conditionings. Within one, a video model mixes the samples."""
    batch = len(nested.tensors(call.inputs)[0])
    if chunks == 1 or batch % chunks:
        return [call]
    options, chunk_size = call.inputs["transformer_options"], batch // chunks
    cond_or_uncond = options.get("cond_or_uncond")
    parts = []
    for own in split(chunks, 2):
        samples = range(own.start * chunk_size, own.stop * chunk_size)
        inputs = nested.take_samples(call.inputs, batch, samples)
        # The sigmas in the options have one entry for each image of a chunk, so they stay whole.
        inputs["transformer_options"] = dict(options)
        if cond_or_uncond:
            inputs["transformer_options"]["cond_or_uncond"] = cond_or_uncond[own.start : own.stop]
        cfg_slice = None
        if call.model_patches:
            cfg_slice = CfgSlice(
                samples=samples,
                batch_size=batch,
                cond_or_uncond=cond_or_uncond,
                is_first_step=call.step_info.step == 0,
            )
        parts.append(replace(call, inputs=inputs, cfg_slice=cfg_slice))
    return parts
