"""Turns a call into requests that hold only what its team does not have yet."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import asdict
from typing import Any

from torch import Tensor

from .. import nested
from ..plan import token_shares
from .functions import Packed, same_values
from .job import Call

_INPUT_SLOTS = 8


class Outbox:
    """For one run."""

    def __init__(self) -> None:
        self._slots: dict[Hashable, int] = {}  # by branch
        self._inputs: dict[tuple[int, int], list[Tensor]] = {}  # by team and slot
        self._numbers: defaultdict[int, set[int]] = defaultdict(set)  # of functions' tensors

    def requests(self, team: int, call: Call) -> Iterator[tuple[range, dict[str, Any]]]:
        """Ranks, and the arguments of `Worker.call` for them."""
        plan, residuals = call.job.team, call.inputs.get("control")
        # Residuals are large and new at every step, so they are neither compared nor kept.
        inputs = call.inputs if residuals is None else call.inputs | {"control": None}
        slot = self._slots.setdefault(call.place.branch, len(self._slots) % _INPUT_SLOTS)
        arguments = {
            "model": call.job.model_id,
            "plan": asdict(plan),
            "place": tuple(call.place),
            "skeleton": nested.hollow(inputs),
            "slot": slot,
            "changed": self._changed((team, slot), nested.tensors(inputs)),
            "functions": call.functions and self._functions(team, call.functions),
            "unsplit": call.unsplit,
            "half": call.half,
        }
        ranks = range(team * plan.world_size, (team + 1) * plan.world_size)
        if residuals is None or call.bands is None or call.unsplit:
            yield ranks, arguments | {"control": residuals}
            return
        for band in range(token_shares(plan)):
            own = nested.map_tensors(call.bands(band).cut, residuals)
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

    def _functions(self, team: int, packed: Packed) -> tuple[dict[str, bytes], dict[int, Any]]:
        kept = self._numbers[team] & packed.alive
        self._numbers[team] = kept | packed.tensors.keys()
        new = {number: (t, not t.is_cpu) for number, t in packed.tensors.items()}
        return packed.pickles, new | dict.fromkeys(kept)
