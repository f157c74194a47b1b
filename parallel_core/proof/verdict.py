"""Judges what the workers have measured: is the difference a fault, or is it rounding?"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from .passes import Measured, Reference

# A difference may be this many times what the whole model shows when it only rounds otherwise.
_MARGIN = 3
_FP32_LIMIT = 1e-4
# SageAttention and the like quantise blocks of tokens, and a split forms other blocks.
_QUANTISED_ATTENTION_LIMIT = 0.1
# In a mixture of experts, rounding may send a token to another expert in one pass and in no other.
_EXPERTS_LIMIT = 0.05
_USELESS_LIMIT = 0.7  # Two unrelated outputs differ by about 1.4, so this would let faults pass.
# A layer is judged by its upper quartile. For the same reason, neither its worst token nor a
# layer with very few can be trusted.
_QUANTILE, _MIN_TOKENS = 0.75, 8

# A split that has "raised" has failed too. It is "unverified" if the proof could not be made.
Outcome = Literal["verified", "failed", "raised", "unverified"]


@dataclass(frozen=True)
class Verdict:
    """The result of one proof. `text` gives the figures or the cause, as a clause for messages."""

    outcome: Outcome
    text: str

    @property
    def is_failure(self) -> bool:
        return self.outcome in ("failed", "raised")


@dataclass(frozen=True)
class Difference:
    """A relative difference from the whole model at one `place`, and the most that is rounding."""

    place: str
    amount: float
    limit: float

    @property
    def is_fault(self) -> bool:
        return self.amount > self.limit

    def __str__(self) -> str:
        amount = f"by {self.amount:.2g}" if math.isfinite(self.amount) else "entirely"
        return (
            f"{self.place} differs from the whole model's {amount}, "
            f"and rounding explains up to {self.limit:.2g}"
        )


def least_limit(model: nn.Module, dtype: torch.dtype, quantises_attention: bool = False) -> float:
    """The difference that counts as rounding in `dtype`, however little the whole model shows."""
    if quantises_attention:
        return _QUANTISED_ATTENTION_LIMIT
    if any(hasattr(layer, "experts") for layer in model.modules()):
        return _EXPERTS_LIMIT
    return max(_FP32_LIMIT, 2 * torch.finfo(dtype).eps)


def judge(
    reference: Reference,
    ranks: Sequence[Measured],
    least: float,
    measure_rounding: Callable[[], Measured | str],
) -> Verdict:
    """Compare what `ranks` have measured together with the reference.

    Most splits stay within the `least` limit, so rounding is measured only if one does not.
    """
    found = [Difference(*entry, least) for entry in _differences(reference, ranks).items()]
    if any(difference.is_fault for difference in found):
        rounded = measure_rounding()
        if not isinstance(rounded, str):
            noise = _differences(reference, [rounded])
            found = [replace(d, limit=max(least, _MARGIN * noise.get(d.place, 0))) for d in found]
        elif all(difference.amount <= _USELESS_LIMIT for difference in found):
            return Verdict("unverified", f"as its rounding was measured, {rounded}")
    # The first layer that differs is nearest to the fault, but the output is what the user sees.
    if fault := next((difference for difference in found if difference.is_fault), None):
        return Verdict("failed", str(fault))
    outputs = found[: len(reference["output"])]
    if any(output.limit > _USELESS_LIMIT for output in outputs):
        return Verdict("unverified", "this model rounds so coarsely that a fault would not show")
    return Verdict("verified", str(max(outputs, key=lambda output: output.amount)))


def _differences(reference: Reference, ranks: Sequence[Measured]) -> dict[str, float]:
    """Return the relative difference of each output, and then of each layer in order of call."""
    found, outputs = {}, reference["output"]
    for index, expected in enumerate(outputs):  # Video and audio are judged one by one.
        place = "its output" if len(outputs) == 1 else f"part {index + 1} of its output"
        found[place] = max(_relative(rank["output"][index], expected) for rank in ranks)
    for path, layer in reference["activations"].items():
        seen = [rank["distances"][path] for rank in ranks if path in rank["distances"]]
        scale = float(layer["rows"].double().square().sum(1).mean().sqrt())
        if seen and len(layer["rows"]) >= _MIN_TOKENS and scale:
            # A path begins with the network's number, which is 0 unless it is a ControlNet.
            place = f"its layer {path.removeprefix('0.')}"
            found[place] = _upper_quartile(torch.stack(seen).amin(0)) / scale
    return found


def _relative(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape or not actual.isfinite().all():
        return math.inf
    return float((actual.double() - expected).norm() / expected.double().norm().clamp(min=1e-30))


def _upper_quartile(distances: Tensor) -> float:
    return float(distances.sort().values[int(_QUANTILE * len(distances))])
