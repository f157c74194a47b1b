"""Judges what the workers have measured: is the difference a fault, or is it rounding?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from .passes import Measured, Reference

# A difference may be this many times what the whole model shows when it only rounds otherwise.
_MARGIN = 3
_FP32_LIMIT = 1e-4
# SageAttention and its kind quantise blocks of tokens, and a split forms other blocks.
_QUANTISED_ATTENTION_LIMIT = 0.1
# In a mixture of experts, rounding may send a token to another expert in one pass and in no other.
_EXPERTS_LIMIT = 0.05
_USELESS_LIMIT = 0.7  # Two unrelated outputs differ by about 1.4, so this would let faults pass.
# A layer is judged by its upper quartile. For the same reason, neither its worst probe nor a
# layer with very few can be trusted.
_QUANTILE, _MIN_PROBES = 0.75, 8

# A split that has "raised" has failed too. It is "unverified" if the proof could not be made.
Outcome = Literal["verified", "failed", "raised", "unverified"]


@dataclass(frozen=True)
class Verdict:
    """The result of one proof. `text` gives the figures or the cause, as a clause for messages."""

    outcome: Outcome
    text: str


@dataclass(frozen=True)
class Difference:
    """A relative difference from the whole model at one `place`, and the most that is rounding."""

    place: str
    size: float
    limit: float

    def __str__(self) -> str:
        size = f"by {self.size:.2g}" if math.isfinite(self.size) else "entirely"
        return (
            f"{self.place} differs from the whole model's {size}, "
            f"and rounding explains up to {self.limit:.2g}"
        )


def least_limit(model: nn.Module, dtype: torch.dtype, quantises_attention: bool = False) -> float:
    """The difference that counts as rounding in `dtype`, however little the whole model shows."""
    if quantises_attention:
        return _QUANTISED_ATTENTION_LIMIT
    if any(hasattr(layer, "experts") for layer in model.modules()):
        return _EXPERTS_LIMIT
    return max(_FP32_LIMIT, 2 * torch.finfo(dtype).eps)


def judge(reference: Reference, ranks: Sequence[Measured], least: float) -> Verdict:
    """Compare what `ranks` have measured together with the reference."""
    output, *layers = differences(reference, ranks, least)
    # The first layer that differs is nearest to the fault, but the output is what the user sees.
    for difference in (output, *layers):
        if difference.size > difference.limit:
            return Verdict("failed", str(difference))
    if output.limit > _USELESS_LIMIT:
        return Verdict("unverified", "this model rounds so coarsely that a fault would not show")
    return Verdict("verified", str(output))


def differences(reference: Reference, ranks: Sequence[Measured], least: float) -> list[Difference]:
    """Return the difference of the output, and then of each layer in the order of their calls."""
    rounded, outputs = reference["rounded"], []
    if any(len(rank["output"]) != len(reference["output"]) for rank in ranks):
        return [Difference("its output", math.inf, least)]
    for index, expected in enumerate(reference["output"]):  # Video and audio are judged one by one.
        size = max(_relative(rank["output"][index], expected) for rank in ranks)
        limit = max(least, _MARGIN * _relative(rounded["output"][index], expected))
        outputs.append(Difference("its output", size, limit))
    found = [max(outputs, key=lambda difference: difference.size / difference.limit)]
    for path, probes in reference["probes"].items():
        seen = [rank["distances"][path] for rank in ranks if path in rank["distances"]]
        scale = float(probes["rows"].double().square().sum(1).mean().sqrt())
        if seen and len(probes["rows"]) >= _MIN_PROBES and scale and path in rounded["distances"]:
            size = _upper(torch.stack(seen).amin(0)) / scale
            limit = max(least, _MARGIN * _upper(rounded["distances"][path]) / scale)
            # A path begins with the network's number, which is 0 unless it is a ControlNet.
            found.append(Difference(f"its layer {path.removeprefix('0.')}", size, limit))
    return found


def _relative(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape or not actual.isfinite().all():
        return math.inf
    return float((actual.double() - expected).norm() / expected.double().norm().clamp(min=1e-30))


def _upper(distances: Tensor) -> float:
    return float(distances.sort().values[int(_QUANTILE * len(distances))])
