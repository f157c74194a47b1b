"""A plan checked against a model. That needs neither weights nor ranks, so the host can do it."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NoReturn

from torch import nn

from ..layers.patch.bands import Bands, band_rows
from ..layers.sequence.stack import Block
from ..layers.sequence.tokens import check_token_count
from ..layers.tensor.sharding import Sharding, split_layers
from ..nested import Inputs
from ..plan import Plan, token_ratios, token_shares, tp_ratios
from ..policies import policy_for
from ..policies.policy import is_block


def sharding_for(model: nn.Module, plan: Plan, rank: int) -> Sharding:
    policy = policy_for(model)
    return Sharding(model, policy.shards if policy and plan.tp > 1 else (), rank, tp_ratios(plan))


class ModelPlan:
    """Making one raises if the model cannot run the plan."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self.plan = plan
        self.model: Any = weakref.proxy(model)  # the host's model holds its fits
        self.family = type(model).__name__
        self.policy = policy = policy_for(model)
        self.banding = policy.banding if policy and plan.patch > 1 else None
        self.sites = policy.sites(model) if policy else {}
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
                self.blocks = self._stacked_blocks()
            except LookupError as reason:
                self._refuse(technique, f"this {self.family}: {reason}")
        if plan.cache != "none":
            self._check_cache()

    @property
    def best_split(self) -> str:
        """Of those that divide the image, for messages."""
        if self.policy and self.policy.stacks:
            return "sequence parallel"
        return "patch parallel" if self.policy and self.policy.banding else "CFG parallel"

    @property
    def reads_schedule(self) -> bool:
        return self.policy is None or self.policy.reads_schedule(self.model)

    @property
    def keeps_history(self) -> bool:
        return self.plan.patch > 1 and self.plan.patch_mode != "sync"

    @property
    def keeps_state(self) -> bool:
        return self.keeps_history or self.plan.cache != "none"

    def obstacles(self, inputs: Inputs) -> list[str]:
        """Names whatever in this call the plan would change the effect of."""
        parts = [part for part in (self.policy, self.banding) if part is not None]
        return [name for part in parts for name in part.obstacles(self.model, inputs)]

    def bands(self, shape: Sequence[int], rank: int) -> Bands:
        return Bands(shape[-2], shape[-1], self.halvings, token_ratios(self.plan), rank)

    @cached_property
    def last_block_index(self) -> int:
        """Within its own list, by which a ControlNet numbers its residuals."""
        last = self.blocks[-1].module
        path = next(path for path, module in self.model.named_modules() if module is last)
        return int(path.rpartition(".")[2])

    def check_latent(self, shape: Sequence[int]) -> None:
        if self.policy and self.blocks:
            tokens = self.policy.tokens(self.model, shape)
            check_token_count(self.family, tokens, token_shares(self.plan))
        if self.banding:
            height, unit = shape[-2], 2**self.halvings
            band_rows(height, self.halvings, self.plan.patch)
            if height % unit and not self.banding.odd_heights(self.model):
                raise ValueError(
                    f"This model can be cut into bands only at heights that are multiples of "
                    f"{unit}, and the latent's is {height}. Use {height - height % unit} or "
                    f"{height + -height % unit}."
                )

    @property
    def predicts_layers(self) -> bool:
        return self.plan.cache == "taylorseer" and self.plan.cache_per_block

    def streamable(self) -> list[nn.Module]:
        """What offload may take off the device, in the order in which it is likely to run.

        Whatever a skipped call runs stays there.
        """
        if self.policy and self.blocks:
            blocks = [block.module for block in self.blocks]
            if self.predicts_layers:
                columns, rows, *_ = split_layers(blocks, self.policy.shards)
                layers = {*columns, *rows}
                return [part for block in blocks for part in block.modules() if part in layers]
            return blocks[self._probes_first_block() :]
        return self._any_blocks()

    def compilable(self) -> list[nn.Module]:
        """The blocks, and their self-attention layers, which a split enters apart from them."""
        blocks = self._any_blocks()
        if self.banding:  # the others hold little but band layers
            attention = set(self.banding.self_attention(self.model))
            return [block for block in blocks if attention.intersection(block.modules())]
        inner = [block.module.get_submodule(block.stack.attention) for block in self.blocks]
        return list(dict.fromkeys([*blocks, *inner]))

    def _any_blocks(self) -> list[nn.Module]:
        with suppress(LookupError):
            if stacked := self._stacked_blocks():
                return [block.module for block in stacked]
        return _outermost_blocks(self.model)

    def _stacked_blocks(self) -> list[Block]:
        stacks = self.policy.stacks if self.policy else ()
        return [block for stack in stacks for block in stack.blocks_of(self.model)]

    def _probes_first_block(self) -> bool:
        signal = self.policy.signal if self.policy else None
        watched = self.plan.cache == "teacache" and signal is not None and not signal.is_output
        return watched or self.plan.cache == "first_block"

    def _check_cache(self) -> None:
        try:
            if not (self.policy and self.policy.stacks and self.policy.signal):
                raise LookupError("it has no stack of transformer blocks that a policy names")
            self.blocks = self._stacked_blocks()
            self.model.get_submodule(self.policy.signal.layer)
        except (LookupError, AttributeError) as reason:
            raise ValueError(
                f"{self.plan.cache} cannot skip steps of {self.family}: {reason}. Set the cache "
                "to none. In ComfyUI, the stock EasyCache node serves any model."
            ) from None

    def _refuse(self, technique: str, subject: str) -> NoReturn:
        others = ["patch"] * (technique == "Sequence" and self.best_split == "patch parallel")
        others += ["tensor"] * (self.policy is not None and technique != "Tensor")
        raise ValueError(
            f"{technique} parallel has no policy for {subject}. Use CFG parallel, which needs none"
            + "".join(f", or {other} parallel" for other in others)
            + "."
        )


def _outermost_blocks(module: Any) -> list[nn.Module]:
    """For UNets and families without a policy. ComfyUI and diffusers name their blocks so."""
    return [
        block
        for child in module.children()
        for block in ([child] if is_block(child) else _outermost_blocks(child))
    ]
