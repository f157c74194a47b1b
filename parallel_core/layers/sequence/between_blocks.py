"""What a model runs between the blocks of its stacks, where it holds only this rank's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from .by_frame import FrameLayer
from .stack import Block, Stack


@dataclass(frozen=True)
class BetweenBlocks:
    """The modules of one model that its stacks name as `second` and as `by_frame`."""

    second_blocks: Sequence[Block] = ()
    frame_layers: Sequence[FrameLayer] = ()

    @classmethod
    def of(cls, model: nn.Module, stacks: Sequence[Stack]) -> "BetweenBlocks":
        """Find them. Raise LookupError, with the reason, if the model does not match."""
        seconds = [stack.second for stack in stacks if stack.second]
        rules = [rule for stack in stacks for rule in stack.by_frame]
        return cls(
            [block for stack in seconds for block in stack.blocks_of(model)],
            [layer for rule in rules for layer in rule.layers_of(model)],
        )

    @property
    def streamable(self) -> list[nn.Module]:
        parts = (part for layer in self.frame_layers for part in layer.streamable)
        return [*(block.module for block in self.second_blocks), *parts]
