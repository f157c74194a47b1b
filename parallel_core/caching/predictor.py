"""One branch's features from its last computed calls, and the polynomial through them.

Order 0 is plain reuse. Higher orders are TaylorSeer's (Liu et al., ICCV 2025), but in Lagrange's
form: its finite differences miss even a parabola, and take the gaps to be equal.
"""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ..layers.branch_state import BranchState, Signature

# Of two calls that are fewer steps apart than this, only the newer is used, since a polynomial
# through both would turn their noise into a slope.
_MIN_GAP = 0.05

# These name the buffers that a probe compares with: TeaCache's signal at the last call, and the
# first block's residual at the last computed one.
SIGNAL, REFERENCE = "signal", "reference"


def lagrange_coefficients(known: Sequence[float], position: float) -> list[float]:
    """Return the factor by which the feature at each `known` position goes into `position`.

    Positions count steps, and the newest comes first.
    """
    used: dict[int, float] = {}
    for index, node in enumerate(known):
        if all(abs(node - other) >= _MIN_GAP for other in used.values()):
            used[index] = node
    return [
        math.prod((position - other) / (node - other) for other in used.values() if other != node)
        if index in used
        else 0.0
        for index, node in enumerate(known)
    ]


class FeatureCache(BranchState):
    """The features that one rank keeps for one branch. A later run restarts and reuses it.

    `buffer`, `record` and `predict` run inside the model, where a CUDA graph may stand in for them.
    So they decide nothing in Python after their first call, and the rest happens outside.

    Attributes:
        computed: The positions of the computed calls whose features are kept, the newest first.
        skipped: How many calls have been skipped since the last computed one.
        drift: For each sample, the signal's change since the last computed call.
    """

    def __init__(self, signature: Signature, order: int) -> None:
        super().__init__(signature)
        self._order = order
        self._buffers: dict[Hashable, Tensor] = {}
        self._features: dict[Hashable, list[Tensor]] = {}  # Each list has the newest first.
        self._coefficients = torch.zeros(order + 1)
        self.restart()

    def restart(self) -> None:
        self.computed: list[float] = []
        self.skipped = 0
        self.drift: list[float] = []
        for features in self._features.values():
            for feature in features:
                feature.zero_()  # A coefficient of zero would not hide another run's NaN.

    def will_compute(self, position: float) -> None:
        self.computed = [position, *self.computed[: self._order]]
        self.skipped, self.drift = 0, []

    def will_skip(self, position: float) -> None:
        self.skipped += 1
        known = lagrange_coefficients(self.computed, position)
        self._coefficients.copy_(torch.tensor(known + [0.0] * (self._order + 1 - len(known))))

    def buffer(self, name: Hashable, like: Tensor) -> Tensor:
        """Return the tensor that is kept under `name`. It starts as zeros."""
        if name not in self._buffers:
            self._buffers[name] = like.new_zeros(like.shape)
        return self._buffers[name]

    def compared(self) -> dict[Hashable, Tensor]:
        """Return those of the buffers that the next probe will compare with."""
        return {name: self._buffers[name] for name in (SIGNAL, REFERENCE) if name in self._buffers}

    def newest(self) -> dict[Hashable, Tensor]:
        """Return the features of the last computed call."""
        return {name: features[0] for name, features in self._features.items()}

    def record(self, name: Hashable, feature: Tensor) -> None:
        """Keep `feature` as the newest. The older ones move by copying, so addresses stay fixed."""
        if name not in self._features:
            self._features[name] = [feature.new_zeros(feature.shape) for _ in self._coefficients]
            if self._coefficients.device != feature.device:
                self._coefficients = feature.new_zeros(self._order + 1, dtype=torch.float32)
        features = self._features[name]
        for older, newer in zip(features[::-1], [*features[-2::-1], feature], strict=True):
            older.copy_(newer)

    def predict(self, name: Hashable, base: Tensor | None = None) -> Tensor:
        """Return the predicted feature plus `base`, summed in fp32 and rounded once."""
        (newest, *older), factors = self._features[name], self._coefficients.split(1)
        total = newest * factors[0] if base is None else torch.addcmul(base, newest, factors[0])
        for feature, factor in zip(older, factors[1:], strict=True):
            total.addcmul_(feature, factor)
        if newest.dtype == torch.float16:  # Activations can be at the very limit of fp16.
            total.clamp_(-65504, 65504)
        return total.to(newest.dtype)
