"""The vocabulary of TeaCache (Liu et al., CVPR 2025): what it watches, and how it reads a change.

The published fits are with their families, in `policies/`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from torch import nn

from ..nested import Inputs


@dataclass(frozen=True)
class Curve:
    """A polynomial fit from a signal's relative change to that of the model's output.

    Attributes:
        name: What the log calls this curve.
        coefficients: The polynomial's, from the highest power down.
        threshold: The change below which a call is skipped, unless the user sets another.
        first_steps: How many steps at the start of a run are always computed.
    """

    name: str
    coefficients: tuple[float, ...]
    threshold: float
    first_steps: int = 1

    def __call__(self, change: float) -> float:
        return reduce(lambda total, coefficient: total * change + coefficient, self.coefficients)


# A model that has no published fit takes its signal's change as it is.
PLAIN = Curve("the plain signal", (1, 0), threshold=0.2)
# A time embedding moves less than a modulated image, so its threshold is lower.
PLAIN_TIME = Curve("the plain signal", (1, 0), threshold=0.08, first_steps=5)


@dataclass(frozen=True)
class Signal:
    """The tensor whose change from call to call tells TeaCache whether it can skip the blocks.

    Attributes:
        layer: The path in the model of the first block's layer that reads the modulated image.
        curve: Given the model and a call, chooses the fit.
        is_output: Watches the layer's output and not its input, for a layer before the blocks.
    """

    layer: str
    curve: Callable[[nn.Module, Inputs], Curve] = lambda model, inputs: PLAIN
    is_output: bool = False
