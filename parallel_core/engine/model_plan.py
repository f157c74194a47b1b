"""A plan checked against a model. That needs neither weights nor ranks, so the host can do it."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NoReturn

from torch import nn

from ..layers.patch.bands import Bands
from ..layers.sequence.attention_alone import AttentionAlone
from ..layers.sequence.between_blocks import BetweenBlocks
from ..layers.sequence.stack import Block
from ..layers.tensor.sharding import Sharding, split_layers
from ..nested import Inputs
from ..plan import Plan, compression_of, token_ratios, tp_ratios
from ..policies import policy_for
from ..policies.banding import Banding
from ..policies.policy import is_block
from .techniques import ORDER
from .techniques.technique import Technique


def sharding_for(model: nn.Module, plan: Plan, rank: int) -> Sharding:
    """How tensor parallel cuts the model for a rank of its group. Without it nothing is cut."""
    policy = policy_for(model)
    return Sharding(model, policy.shards if policy and plan.tp > 1 else (), rank, tp_ratios(plan))


class ModelPlan:
    """What a plan means for one model. Making one raises if the model cannot run the plan.

    It does not change afterwards. The host keeps one for each plan of a model, and each rank's
    `SplitModel` makes its own.
    """

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self.plan = plan
        self._model = weakref.ref(model)  # The host's model holds its `ModelPlan`s.
        self.family = type(model).__name__
        self.policy = policy = policy_for(model)
        self.sites = policy.sites(model) if policy else {}
        self.residuals = policy.residuals if policy else ()
        self.blocks: list[Block] = []  # It stays empty unless a technique calls `find_blocks`.
        self.between = BetweenBlocks()  # So does this.
        for technique in self.techniques():
            technique.check()

    def techniques(self) -> list[Technique]:
        """New objects for the techniques that the plan asks for, the innermost first."""
        candidates = [kind(self) for kind in ORDER]
        return [technique for technique in candidates if technique.applies()]

    @property
    def model(self) -> nn.Module:
        model = self._model()
        assert model is not None
        return model

    @property
    def banding(self) -> Banding | None:
        """How the model is cut into bands, if it is a UNet under patch parallel."""
        return self.policy.banding if self.policy and self.plan.patch > 1 else None

    @property
    def attention_alone(self) -> AttentionAlone | None:
        """The attentions that are split by heads, if the model's tokens cannot be split."""
        return self.policy.attention_alone if self.policy else None

    @property
    def has_written_policy(self) -> bool:
        """Only a written policy tells what the model does with other nodes' code and options."""
        return self.policy is not None and not self.policy.is_inferred

    @property
    def has_inferred_policy(self) -> bool:
        return self.policy is not None and self.policy.is_inferred

    @cached_property
    def halvings(self) -> int:
        """How often a UNet that is cut into bands halves its feature maps."""
        assert self.banding
        return self.banding.halvings(self.model)

    @property
    def best_split(self) -> str:
        """The technique that best divides this model's image, for messages."""
        return "patch parallel" if self.policy and self.policy.banding else "sequence parallel"

    @property
    def reads_schedule(self) -> bool:
        return self.policy is None or self.policy.reads_schedule(self.model)

    @property
    def keeps_history(self) -> bool:
        return self.plan.patch > 1 and self.plan.patch_mode != "sync"

    @property
    def keeps_bases(self) -> bool:
        return compression_of(self.plan) == "residual"

    @property
    def keeps_state(self) -> bool:
        return self.keeps_history or self.keeps_bases or self.plan.cache != "none"

    def obstacles(self, inputs: Inputs) -> list[str]:
        """Name each part of this call whose effect the plan would change."""
        parts = [part for part in (self.policy, self.banding) if part is not None]
        return [name for part in parts for name in part.obstacles(self.model, inputs)]

    def bands(self, shape: Sequence[int], rank: int) -> Bands:
        return Bands(shape[-2], shape[-1], self.halvings, token_ratios(self.plan), rank)

    @cached_property
    def last_block_index(self) -> int:
        """The last block's index in its own list, by which a ControlNet numbers its residuals."""
        last = self.blocks[-1].module
        path = next(path for path, module in self.model.named_modules() if module is last)
        return int(path.rpartition(".")[2])

    def check_latent(self, shape: Sequence[int]) -> None:
        for technique in self.techniques():
            technique.check_latent(shape)

    def sharding(self, rank: int) -> Sharding:
        return sharding_for(self.model, self.plan, rank)

    def find_blocks(self) -> None:
        """Fill `blocks` from the policy's stacks, or raise a `LookupError` that says why not."""
        self.blocks, self.between = self._stacked_blocks(), self._between_blocks()

    @property
    def all_blocks(self) -> list[Block]:
        """The stacks' blocks, and then those of their second stacks."""
        return [*self.blocks, *self.between.second_blocks]

    def refuse(self, technique: str, subject: str) -> NoReturn:
        """Raise the error for a technique that cannot split `subject`, with those that can."""
        others = []
        if self.policy and technique != "Patch" and self.policy.banding:
            others.append("patch parallel")
        if self.policy and technique == "Tensor" and self.policy.stacks:
            others.append("sequence parallel")
        if self.policy and technique != "Tensor" and self.policy.shards:
            others.append("tensor parallel")
        # Whether the run has a CFG to split is not known here. Auto will know.
        remedy = ", or ".join([*others, "Distri Auto Parallel, which finds what can be split"])
        raise ValueError(f"{technique} parallel has no policy for {subject}. Use {remedy}.")

    @property
    def predicts_layers(self) -> bool:
        return self.plan.cache == "taylorseer" and self.plan.cache_per_block

    def streamable(self) -> list[nn.Module]:
        """The modules that offload may take off the device, in the order in which they likely run.

        Whatever a skipped call still runs stays on the device.
        """
        if self.policy and self.predicts_layers:
            blocks = [block.module for block in self.all_blocks]
            columns, rows, *_ = split_layers(blocks, self.policy.shards)
            layers = {*columns, *rows}
            return [part for block in blocks for part in block.modules() if part in layers]
        return self._any_blocks()[1 if self._probes_first_block() else 0 :]

    def compilable(self) -> list[nn.Module]:
        """The blocks, and their self-attention layers, which a split wraps separately."""
        blocks = self._any_blocks()
        if self.banding:  # Blocks without attention hold little but band layers.
            attention = set(self.banding.self_attention(self.model))
            return [block for block in blocks if attention.intersection(block.modules())]
        inner = [
            layer
            for block in self.all_blocks
            for layer in (*block.attention_layers, *block.side_attention_layers)
        ]
        return list(dict.fromkeys([*blocks, *inner]))

    def _any_blocks(self) -> list[nn.Module]:
        with suppress(LookupError):
            if stacked := self._stacked_blocks():
                return [*(block.module for block in stacked), *self._between_blocks().streamable]
        return _outermost_blocks(self.model)

    def _stacked_blocks(self) -> list[Block]:
        stacks = self.policy.stacks if self.policy else ()
        return [block for stack in stacks for block in stack.blocks_of(self.model)]

    def _between_blocks(self) -> BetweenBlocks:
        return BetweenBlocks.of(self.model, self.policy.stacks if self.policy else ())

    def _probes_first_block(self) -> bool:
        signal = self.policy.signal if self.policy else None
        watched = self.plan.cache == "teacache" and signal is not None and not signal.is_output
        return watched or self.plan.cache == "first_block"


def _outermost_blocks(module: nn.Module) -> list[nn.Module]:
    """Find the blocks of a UNet, or of a family without a policy, by their class names."""
    return [
        block
        for child in module.children()
        for block in ([child] if is_block(child) else _outermost_blocks(child))
    ]
