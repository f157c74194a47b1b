"""CFG parallel for pipelines that call the model once for each prompt. Exact.

Once a step has shown a second call, the other half of the ranks computes it during the next step's
first. That result is used only if the real call turns out the same. All ranks see rank 0's inputs,
so they decide alike without talking.
"""

import logging
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .. import nested
from ..comm.downloads import differs, download
from ..comm.group import Group
from ..comm.mesh import Mesh
from ..nested import Inputs
from ..policies.diffusers_parts import diffusers_hooks
from .runs import TIMESTEPS

Forward = Callable[[Inputs], object]
Value = TypeVar("Value")

# A pipeline may switch these between two calls: a processor, a hook, or PEFT's adapters.
_SWITCHES = ("forward", "processor", "_forward_hooks", "_forward_pre_hooks")
_SWITCHES_OF_PEFT = ("scaling", "_active_adapter", "_disable_adapters", "merged_adapters")

log = logging.getLogger("distri")


class _Call(NamedTuple):
    inputs: Inputs
    result: object
    switches: list[object]


class SecondCall:
    """Guesses a step's second call from the last step's.

    Each rank of a script has one, for as long as the model's plan. It forgets at the end of a run.
    """

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._model, self._cfg, self._warns = model, mesh.cfg, mesh.world.rank == 0
        self._all_true = mesh.world.all_true  # A script may hook the model on one rank only.
        self.forget()

    def forget(self) -> None:
        self._first: _Call | None = None  # This is the step's first call, until a second follows.
        self._pair: tuple[Inputs, Inputs] | None = None  # These are an earlier step's two calls.
        self._ahead: _Call | None = None  # This is the guess that has been computed.

    def run(self, inputs: Inputs, on_both_halves: Forward, on_own_half: Forward) -> object:
        first, ahead, self._first, self._ahead = self._first, self._ahead, None, None
        kept = _copy(inputs)  # The caller may write into its own tensors.
        switches = _switches(self._model)
        if ahead:
            if _same(ahead.inputs, inputs) and self._all_true(ahead.switches == switches):
                return ahead.result
            self._pair = None
        if first and _is_second(first.inputs, inputs):
            result = on_both_halves(inputs)
            alike = _outline(first.result) == _outline(result) and first.switches == switches
            alike &= self._can_run_ahead(result)
            self._pair = (first.inputs, kept) if self._all_true(alike) else None
            return result
        if (guess := self._guess(kept)) and self._can_run_ahead(None):
            own = on_own_half(_copy(guess) if self._cfg.rank else inputs)
            result, second = both_results(own, self._cfg)
            self._ahead = _Call(guess, second, switches)
        else:
            if first and not self._pair and self._warns:
                log.warning("Distri: a step has one sample, so CFG parallel gains nothing on it")
                self._warns = False
            result = on_both_halves(inputs)
        self._first = _Call(kept, result, switches)
        return result

    def _can_run_ahead(self, result: object) -> bool:
        """Only tensors can be gathered, and diffusers' caches would take a guess for a call."""
        names = diffusers_hooks(self._model.modules())
        return all(isinstance(leaf, Tensor | None) for leaf in nested.leaves(result)) and all(
            "offload" in name or "casting" in name for name in names
        )

    def _guess(self, inputs: Inputs) -> Inputs | None:
        """Take from this call what the earlier two shared, and the rest from the earlier second."""
        if self._pair is None or _outline(self._pair[0]) != _outline(inputs):
            return None
        first, second = self._pair
        prompt = _changed_names(first, second)
        if _changed_names({name: first[name] for name in prompt}, inputs):
            return None  # This is another prompt.
        return {name: second[name] if name in prompt else inputs[name] for name in second}


def both_results(own: object, cfg: Group) -> list[object]:
    stacked = nested.map_tensors(lambda part: cfg.gather(part[None], 0, [1, 1]), own)
    return [_copy(nested.map_tensors(itemgetter(cfg_rank), stacked)) for cfg_rank in range(2)]


def _is_second(first: Inputs, second: Inputs) -> bool:
    shared = [next(iter(first)), *(name for name in TIMESTEPS if name in first)]
    changed = _changed_names(first, second) if list(first) == list(second) else set()
    return bool(changed) and changed.isdisjoint(shared)


def _copy(value: Value) -> Value:
    return nested.map_tensors(torch.clone, value)


def _outline(value: object) -> list[object]:
    names = list(value) if isinstance(value, dict) else []
    return [*names, *((tensor.shape, tensor.dtype) for tensor in nested.tensors(value))]


def _same(a: Inputs, b: Inputs) -> bool:
    return list(a) == list(b) and not _changed_names(a, b)


def _changed_names(a: Inputs, b: Inputs) -> set[str]:
    """Name the arguments of `a` that `b` has with other values. This reads from the GPU once."""
    alike = [name for name in a if name in b and _same_but_for_values(a[name], b[name])]
    flags = [
        (name, differs(*pair))
        for name in alike
        for pair in zip(nested.tensors(a[name]), nested.tensors(b[name]), strict=True)
    ]
    read = zip(flags, download([flag for _, flag in flags]), strict=True)
    return (a.keys() - alike) | {name for (name, _), has_changed in read if has_changed}


def _same_but_for_values(a: object, b: object) -> bool:
    """Compare all but the tensors."""
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        return True
    if isinstance(a, dict) and isinstance(b, dict):
        return list(a) == list(b) and all(_same_but_for_values(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same_but_for_values, a, b))
    # Any other object may have changed within.
    return isinstance(a, int | float | str | None) and a == b


def _switches(model: nn.Module) -> list[object]:
    def frozen(value: object) -> object:
        if isinstance(value, dict):  # diffusers scales a LoRA and back in each call, which rounds.
            return [(k, f"{v:.12g}" if isinstance(v, float) else v) for k, v in value.items()]
        return list(value) if isinstance(value, list) else value

    names = (*_SWITCHES, *_SWITCHES_OF_PEFT)
    return [frozen(own[n]) for own in map(vars, model.modules()) for n in names if own.get(n)]
