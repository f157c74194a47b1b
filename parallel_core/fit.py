"""A plan checked against a model. That needs neither weights nor ranks, so the host can do it."""

import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

from torch import nn

from .layers.bands import band_rows
from .layers.shard import Sharding, split_layers
from .layers.stack import Block
from .layers.tokens import check_token_count
from .nested import Inputs
from .plan import Plan, token_shares
from .policies import policy_for


def sharding_for(model: nn.Module, plan: Plan, rank: int) -> Sharding:
    policy = policy_for(model)
    return Sharding(model, policy.shards if policy and plan.tp > 1 else (), rank, plan.tp)


class Fit:
    """Making one raises if the model cannot run the plan."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self._plan = plan
        self._model: Any = weakref.proxy(model)  # the host's model holds its fits
        self.family = type(model).__name__
        self.policy = policy = policy_for(model)
        self.banding = policy.banding if policy and plan.patch > 1 else None
        self.blocks: list[Block] = []  # of all stacks, if the plan enters them
        if plan.tp > 1:
            if policy is None:
                self._refuse("Tensor", self.family)
            sharding_for(model, plan, rank=0)
        if self.banding:
            if unknown := self.banding.unknown_parts(model):
                self._refuse("Patch", f"{unknown[0]} in {self.family}")
            self.halvings = self.banding.halvings(model)
        elif token_shares(plan) > 1:
            technique = "Patch" if plan.patch > 1 else "Sequence"
            if not (policy and policy.stacks):
                self._refuse(technique, self.family)
            try:
                self.blocks = [block for stack in policy.stacks for block in stack.blocks_of(model)]
            except LookupError as reason:
                self._refuse(technique, f"this {self.family}: {reason}")

    @property
    def best_split(self) -> str:
        """Of those that divide the image, for messages."""
        if self.policy and self.policy.stacks:
            return "sequence parallel"
        return "patch parallel" if self.policy and self.policy.banding else "CFG parallel"

    @property
    def keeps_history(self) -> bool:
        return self._plan.patch > 1 and self._plan.patch_mode != "sync"

    def obstacles(self, inputs: Inputs) -> list[str]:
        """Names whatever in this call the plan would change the effect of."""
        parts = [part for part in (self.policy, self.banding) if part is not None]
        return [name for part in parts for name in part.obstacles(self._model, inputs)]

    def check_latent(self, shape: Sequence[int]) -> None:
        if self.policy and self.blocks:
            tokens = self.policy.tokens(self._model, shape)
            check_token_count(self.family, tokens, token_shares(self._plan))
        if self.banding:
            height, unit = shape[-2], 2**self.halvings
            band_rows(height, self.halvings, self._plan.patch)
            if height % unit and not self.banding.odd_heights(self._model):
                raise ValueError(
                    f"This model can be cut into bands only at heights that are multiples of "
                    f"{unit}, and the latent's is {height}. Use {height - height % unit} or "
                    f"{height + -height % unit}."
                )

    def kept_values(self, shape: Sequence[int]) -> int:
        """What a rank of a transformer keeps between steps for a latent, not counting text."""
        if not (self.policy and self.blocks and self.keeps_history):
            return 0
        _, rows = split_layers(self.blocks[0].module, self.policy.shards)
        activation = shape[0] * self.policy.tokens(self._model, shape) * rows[0].out_features
        return 2 * len(self.blocks) * activation // self._plan.tp

    def check_kept(self, needed: float, room: float) -> None:
        """Raises if `needed` bytes, kept between steps, do not fit in `room`."""
        if needed > max(room, 0):
            raise ValueError(
                f"Patch mode {self._plan.patch_mode} keeps every layer's keys and values, which "
                f"for {self.family} at this size is {gigabytes(needed)} on each device, and there "
                f"is room for {gigabytes(max(room, 0))}. Use sequence parallel, which is exact "
                "and keeps nothing."
            )

    def _refuse(self, technique: str, subject: str) -> NoReturn:
        others = ["patch"] * (technique == "Sequence" and self.best_split == "patch parallel")
        others += ["tensor"] * (self.policy is not None and technique != "Tensor")
        raise ValueError(
            f"{technique} parallel has no policy for {subject}. Use CFG parallel, which needs none"
            + "".join(f", or {other} parallel" for other in others)
            + "."
        )


def gigabytes(nbytes: float) -> str:
    return f"{nbytes / 1e9:.3g} GB"
