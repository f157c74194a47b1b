"""CFG parallel: which part of a step goes to which half of the workers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import comfy.samplers

from ...parallel_core import nested
from ...parallel_core.plan import split
from ...parallel_core.runtime.job import Call

Send = Callable[[dict[int, Call]], dict[int, Any]]  # by half


class CfgParallel:
    """Cuts a batched call in two, and pairs calls that ComfyUI makes one after the other.

    For a pair, the first prompt's call is held back where it would leave the host, and the other
    prompts are evaluated from there. Their call then leaves together with it. So ComfyUI forms the
    same batches as it would without us, and its code never runs on two threads.
    """

    def __init__(self) -> None:
        self._others: Callable[[], None] | None = None  # evaluates the other prompts
        self._held: Call | None = None
        self._answer: Any = None
        self._half = 0  # for a call that cannot be cut. A branch's state stays with its half

    def call(self, send: Send, part: Call, chunks: int) -> Any:
        if self._others:
            others, self._others, self._held = self._others, None, part
            others()
            held, self._held = self._held, None
            answer, self._answer = self._answer, None
            return send({0: held})[0] if held else answer
        if self._held:
            held, self._held = self._held, None
            self._answer, answer = send({0: held, 1: part}).values()
            return answer
        answers = send({(self._half + i) % 2: piece for i, piece in enumerate(_cut(part, chunks))})
        return nested.join_samples(list(answers.values()))

    def evaluate(
        self, stock: Callable[..., Any], model: Any, conds: Sequence[Any], x: Any, *rest: Any
    ) -> list[Any]:
        """Stands in for `stock`, which is ComfyUI's `_calc_cond_batch`."""
        first = _batched_with_first(conds, x, rest[0])
        if all(index in first for index, row in enumerate(conds) if row):
            return stock(model, conds, x, *rest)
        outputs: dict[bool, list[Any]] = {}

        def evaluate(is_first: bool) -> None:
            chosen = [row if (i in first) == is_first else None for i, row in enumerate(conds)]
            earlier, self._half = self._half, int(not is_first)
            outputs[is_first] = stock(model, chosen, x, *rest)
            self._half = earlier

        self._others = lambda: evaluate(False)
        try:
            evaluate(True)
            if False not in outputs:  # the first prompt made no call, as when a cache skips it
                self._others = None
                evaluate(False)
        finally:
            self._others, self._held, self._answer, self._half = None, None, None, 0
        return [outputs[index in first][index] for index in range(len(conds))]


def _batched_with_first(conds: Sequence[Any], x: Any, sigma: Any) -> set[int]:
    """The first prompt, and all that ComfyUI might put in a batch with it or with each other."""
    parts = [
        [part for cond in row or () if (part := comfy.samplers.get_area_and_mult(cond, x, sigma))]
        for row in conds
    ]
    found = [index for index, row in enumerate(conds) if row][:1]
    for member in found:  # it grows as it is walked
        found += [
            index
            for index, row in enumerate(parts)
            if index not in found
            and any(comfy.samplers.can_concat_cond(*pair) for pair in product(parts[member], row))
        ]
    return set(found)


def _cut(call: Call, chunks: int) -> list[Call]:
    """The batch, cut between conditionings: within one, a video model mixes the samples."""
    batch = len(nested.tensors(call.inputs)[0])
    if chunks == 1 or batch % chunks:
        return [call]
    options, size, parts = call.inputs["transformer_options"], batch // chunks, []
    for share in split(chunks, 2):
        samples = range(share.start * size, share.stop * size)
        inputs = nested.take_samples(call.inputs, batch, samples)
        inputs["transformer_options"] = dict(options)  # its sigmas are per image, not per chunk
        if prompts := options.get("cond_or_uncond"):
            inputs["transformer_options"]["cond_or_uncond"] = prompts[share.start : share.stop]
        half = (samples, batch, prompts, call.step_info.step == 0) if call.patches else None
        parts.append(replace(call, inputs=inputs, half=half))
    return parts
