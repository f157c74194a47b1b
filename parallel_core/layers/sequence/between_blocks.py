"""What a model runs between and after its blocks, while it holds only this rank's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from .by_frame import FrameLayer
from .stack import Block, Stack


@dataclass(frozen=True)
class BetweenBlocks:
    """The modules of one model that its stacks name as `second`, `by_frame` and `head`."""

    second_blocks: Sequence[Block] = ()
    frame_layers: Sequence[FrameLayer] = ()
    heads: Sequence[nn.Module] = ()

    @classmethod
    def of(cls, model: nn.Module, stacks: Sequence[Stack]) -> "BetweenBlocks":
        """Find them. Raise LookupError, with the reason, if the model does not match."""
        seconds = [stack.second for stack in stacks if stack.second]
        rules = [rule for stack in stacks for rule in stack.by_frame]
        heads = [stack.head for stack in stacks if stack.head]
        if missing := [name for name in heads if not hasattr(model, name)]:
            raise LookupError(f"it has no {missing[0]}, which its policy names")
        return cls(
            [block for stack in seconds for block in stack.blocks_of(model)],
            [layer for rule in rules for layer in rule.layers_of(model)],
            [getattr(model, name) for name in heads],
        )

    @property
    def streamable(self) -> list[nn.Module]:
        parts = (part for layer in self.frame_layers for part in layer.streamable)
        return [*(block.module for block in self.second_blocks), *parts]
