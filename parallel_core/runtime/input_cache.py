"""Turns a call into requests that hold only what its team does not have yet."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import asdict
from typing import Any

from torch import Tensor

from .. import nested
from ..plan import split, token_ratios, token_shares
from .job import Call
from .patch_serializer import SerializedPatches, same_values

_INPUT_SLOTS = 8


class InputCache:
    """For one run."""

    def __init__(self) -> None:
        self._slots: dict[Hashable, int] = {}  # by branch
        self._inputs: dict[tuple[int, int], list[Tensor]] = {}  # by team and slot
        self._numbers: defaultdict[int, set[int]] = defaultdict(set)  # of functions' tensors

    def requests(
        self, team: int, call: Call, image_tokens: int | None = None
    ) -> Iterator[tuple[range, dict[str, Any]]]:
        """Ranks, and the arguments of `Worker.call` for them.

        `image_tokens` is the number that a transformer makes of these inputs, once that is known.
        """
        plan, residuals = call.job.team, call.inputs.get("control")
        # Residuals are large and new at every step, so they are neither compared nor kept.
        inputs = call.inputs if residuals is None else call.inputs | {"control": None}
        slot = self._slots.setdefault(call.step_info.branch, len(self._slots) % _INPUT_SLOTS)
        arguments = {
            "model": call.job.model_id,
            "plan": asdict(plan),
            "step_info": tuple(call.step_info),
            "skeleton": nested.tree_spec(inputs),
            "slot": slot,
            "changed": self._changed((team, slot), nested.tensors(inputs)),
            "functions": call.functions and self._functions(team, call.functions),
            "unsplit": call.unsplit,
            "half": call.half,
        }
        ranks = range(team * plan.world_size, (team + 1) * plan.world_size)
        if residuals is None or call.unsplit or not (call.bands or image_tokens):
            yield ranks, arguments | {"control": residuals}
            return
        for band in range(token_shares(plan)):
            if call.bands:
                own = nested.map_tensors(call.bands(band).cut, residuals)
            else:
                own = _cut_by_token(residuals, call, image_tokens or 0, band)
            yield ranks[band * plan.tp : (band + 1) * plan.tp], arguments | {"control": own}

    def _changed(self, key: tuple[int, int], tensors: list[Tensor]) -> list[Any]:
        """`tensors`, with None for each that the workers have. So conditioning goes once a run."""
        known = self._inputs.get(key, [])
        changed = [
            None if index < len(known) and same_values(known[index], tensor) else tensor
            for index, tensor in enumerate(tensors)
        ]
        self._inputs[key] = [
            known[index] if tensor is None else tensor.clone()
            for index, tensor in enumerate(changed)
        ]
        return changed

    def _functions(
        self, team: int, packed: SerializedPatches
    ) -> tuple[dict[str, bytes], dict[int, Any]]:
        kept = self._numbers[team] & packed.alive
        self._numbers[team] = kept | packed.tensors.keys()
        new = {number: (t, not t.is_cpu) for number, t in packed.tensors.items()}
        return packed.pickles, new | dict.fromkeys(kept)


def _cut_by_token(
    residuals: dict[str, list[Tensor | None]], call: Call, image_tokens: int, band: int
) -> dict[str, list[Any]]:
    """One rank's tokens of each `[B, tokens, width]`, with the count that they were cut for."""
    own = split(image_tokens, token_ratios(call.job.team))[band]

    def cut(index: int, residual: Tensor | None) -> Any:
        if residual is None or index == call.last_block:
            return residual
        return (residual[:, own.start : own.stop], image_tokens)

    return {name: [cut(*entry) for entry in enumerate(row)] for name, row in residuals.items()}


def residual_key(call: Call) -> Hashable:
    """What fixes a transformer's image tokens, or None if its residuals cannot be cut by them."""
    is_known = call.last_block is not None and not call.functions  # a patch may add tokens
    if call.inputs.get("control") is None or not is_known:
        return None
    inputs = call.inputs | {"control": None}
    return (call.job.model_id, *(tensor.shape for tensor in nested.tensors(inputs)))
