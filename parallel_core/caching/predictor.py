"""One branch's features from its last computed calls, and the polynomial through them.

Order 0 is plain reuse. Higher orders are TaylorSeer's (Liu et al., ICCV 2025), but in Lagrange's
form: its finite differences miss even a parabola, and take the gaps to be equal.
"""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ..layers.branch_state import BranchState, Signature

_LEAST_GAP = 0.05  # steps. Calls that are closer would turn their noise into a slope


def weights(known: Sequence[float], position: float) -> list[float]:
    """How much of the feature at each `known` position, the newest first, goes into `position`."""
    used: dict[int, float] = {}
    for index, step_info in enumerate(known):
        if all(abs(step_info - other) >= _LEAST_GAP for other in used.values()):
            used[index] = step_info
    return [
        math.prod(
            (position - other) / (step_info - other)
            for other in used.values()
            if other != step_info
        )
        if index in used
        else 0.0
        for index, step_info in enumerate(known)
    ]


class FeatureCache(BranchState):
    """What a cache keeps for one branch.

    `keep`, `record` and `predict` run inside the model, where a CUDA graph may stand in for them.
    So they decide nothing in Python after their first call, and the rest happens outside.
    """

    def __init__(self, signature: Signature, order: int) -> None:
        super().__init__(signature)
        self._order = order
        self._buffers: dict[Hashable, Tensor] = {}
        self._features: dict[Hashable, list[Tensor]] = {}  # the newest first
        self._weights = torch.zeros(order + 1)
        self.restart()

    def restart(self) -> None:
        self.computed: list[float] = []  # the positions of `_features`
        self.skipped = 0  # in a row
        self.drift: list[float] = []  # by sample, since the last computed call
        for row in self._features.values():
            for feature in row:
                feature.zero_()  # a weight of zero would not hide another run's NaN

    def will_compute(self, position: float) -> None:
        self.computed = [position, *self.computed[: self._order]]
        self.skipped, self.drift = 0, []

    def will_skip(self, position: float) -> None:
        self.skipped += 1
        known = weights(self.computed, position)
        self._weights.copy_(torch.tensor(known + [0.0] * (self._order + 1 - len(known))))

    def buffer(self, name: Hashable, like: Tensor) -> Tensor:
        if name not in self._buffers:
            self._buffers[name] = like.new_zeros(like.shape)
        return self._buffers[name]

    def record(self, name: Hashable, feature: Tensor) -> None:
        if name not in self._features:
            self._features[name] = [feature.new_zeros(feature.shape) for _ in self._weights]
            if self._weights.device != feature.device:
                self._weights = feature.new_zeros(self._order + 1, dtype=torch.float32)
        row = self._features[name]
        for older, newer in zip(row[::-1], [*row[-2::-1], feature], strict=True):
            older.copy_(newer)

    def predict(self, name: Hashable, base: Tensor | None = None) -> Tensor:
        """The feature, plus `base`. Summed in fp32 and rounded once."""
        (newest, *older), shares = self._features[name], self._weights.split(1)
        total = newest * shares[0] if base is None else torch.addcmul(base, newest, shares[0])
        for feature, share in zip(older, shares[1:], strict=True):
            total.addcmul_(feature, share)
        if newest.dtype == torch.float16:  # Flux runs at the edge of its range
            total.clamp_(-65504, 65504)
        return total.to(newest.dtype)
