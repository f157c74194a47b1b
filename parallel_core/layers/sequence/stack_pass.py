"""One pass through a stack of blocks, as the holder of some of its tokens sees it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..attention import Attention
from .stack import Block, Stack
from .tokens import IMAGE, JOINT, TEXT, Kind, RangeMask, TokenLayout, Tokens

# A `SplitAttention` attends with the queries at hand to the keys and values of all tokens.
SplitAttention = Callable[[Attention, TokenLayout], Tensor]
# A `SideAttention` does that for a side stream. It is given the number of keys of each holder.
SideAttention = Callable[[Attention, Sequence[int]], Tensor]


@dataclass
class StackPass:
    """Cuts the blocks' arguments to `tokens`, and splits their attention.

    A rank has one from a stack's first block to its last, and so has each of its micro-batches.
    The blocks all get the same tables and masks, so each is cut once.

    Attributes:
        grid: The lengths of the whole image's token axes.
        range_masks: The masks of self-attention, if the blocks get one for each range of queries.
        key_mask: The mask over all keys, if the blocks build theirs from an argument.
        arguments: By name, the last whole value of an argument, and its part for `tokens`.
    """

    family: str
    stack: Stack
    tokens: Tokens
    grid: Sequence[int]
    split_attention: SplitAttention
    side_attention: SideAttention
    range_masks: Sequence[RangeMask] = ()
    key_mask: Tensor | None = None
    arguments: dict[str, tuple[object, object]] = field(default_factory=dict)
    layouts: dict[Hashable, TokenLayout] = field(default_factory=dict)

    def has_cut(self, name: str, whole: object) -> bool:
        return name in self.arguments and self.arguments[name][0] is whole

    def own_argument(self, block: Block, name: str, whole: object) -> object:
        """Return the part of an argument that follows the tokens."""
        if not self.has_cut(name, whole):
            self.arguments[name] = (whole, self._cut(block, name, whole))
        return self.arguments[name][1]

    def attend(self, block: Block, attention: Attention) -> Tensor:
        # In a stack that has no text, the joint sequence is the image.
        kind = JOINT
        if block.stack.has_image_attention and attention.query.shape[1] == len(self.tokens.image):
            kind = IMAGE
        layout = self._layout(kind, attention.mask)
        if kind is IMAGE or not self.tokens.stand_ins:
            return self.split_attention(attention, layout)
        # The stand-in for the text stays out of the attention, and gets zeros.
        real, padding = (slice(1, None), (1, 0)) if block.text_first else (slice(-1), (0, 1))
        query, key, value = (t[:, real] for t in (attention.query, attention.key, attention.value))
        output = self.split_attention(replace(attention, query=query, key=key, value=value), layout)
        return F.pad(output, (0, 0, 0, 0, *padding))

    def _cut(self, block: Block, name: str, value: Any) -> object:
        stack = block.stack
        if name in stack.range_masks:
            self.range_masks = stack.range_masks[name](value)
        if name in stack.follow:
            return stack.follow[name](self.tokens, value)
        if name not in stack.key_masks:
            raise ValueError(
                f"The blocks of {self.family} got an argument, {name}, that its policy does not "
                "know how to split. Update this pack, or use tensor parallel."
            )
        kind = stack.key_masks[name]
        others = self.tokens.lengths[JOINT] - value.shape[-1]
        padding = (0, others) if (kind is TEXT) == block.text_first else (others, 0)
        self.key_mask = F.pad(value.reshape(len(value), 1, 1, -1), padding)
        return self.tokens.cut(value, kind, value.ndim - 1)

    def _layout(self, kind: Kind, mask: Tensor | None) -> TokenLayout:
        if mask is not None and self.key_mask is not None:
            mask = self.key_mask  # The block's own mask covers only the keys at hand.
        # Each layer passes a new view of the mask, so the key is its address. No other tensor can
        # get that address, since the layout keeps the mask alive.
        key = (kind, None if mask is None else (mask.data_ptr(), mask.shape))
        if key not in self.layouts:
            self.layouts[key] = TokenLayout(self.tokens.owned(kind), mask, self.range_masks)
        return self.layouts[key]
