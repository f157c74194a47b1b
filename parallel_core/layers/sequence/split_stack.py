"""Runs a transformer's blocks on this rank's tokens, for sequence and for patch parallelism.

The embeddings run whole. Tokens are cut at a stack's first block and gathered after its last, so
the output head runs whole too. Between them only attention looks beyond the rank.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ... import nested
from ...comm.group import Group
from ...nested import Inputs
from ...overrides import Overrides
from ...plan import Parts
from ..attention import Attention, through
from .between_blocks import BetweenBlocks
from .by_frame import FrameLayer, LayerForward
from .side_attention import attend_from_side
from .stack import Block, BlockForward, BlockOutput, Stack
from .tokens import (
    IMAGE,
    JOINT,
    SIDE,
    TEXT,
    Kind,
    RangeMask,
    TokenLayout,
    Tokens,
    check_token_count,
)

# A `SplitAttention` attends with this rank's queries to the keys and values of all ranks.
SplitAttention = Callable[[Attention, TokenLayout], Tensor]


def idle_attention(attention: Attention, layout: TokenLayout) -> Tensor:
    """In a skipped call the layer after the attention is predicted, and ignores its input."""
    return attention.query.new_zeros(attention.query.shape)


@dataclass
class _Pass:
    """One pass through a stack. Its blocks get the same tables and masks, so each is cut once.

    Attributes:
        grid: The lengths of the whole image's token axes.
        range_masks: The masks of self-attention, if the blocks get one for each range of queries.
        key_mask: The mask over all ranks' keys, if the blocks build theirs from an argument.
        arguments: By name, the last whole value of an argument, and this rank's part of it.
    """

    stack: Stack
    tokens: Tokens
    grid: Sequence[int]
    range_masks: Sequence[RangeMask] = ()
    key_mask: Tensor | None = None
    arguments: dict[str, tuple[object, object]] = field(default_factory=dict)
    layouts: dict[Hashable, TokenLayout] = field(default_factory=dict)


class SplitStacks:
    """Cuts the tokens where a stack begins, splits each self-attention, and gathers at the end.

    Each rank's split model has one. All that belongs to a call is dropped when `serving` ends.

    Attributes:
        image_tokens: How many image tokens the last call had, over all ranks.
    """

    def __init__(
        self,
        family: str,
        blocks: Sequence[Block],
        between: BetweenBlocks,
        group: Group,
        parts: Parts,
    ) -> None:
        self._family, self._blocks, self._between = family, blocks, between
        self._group, self._parts = group, parts
        self._split_attention: SplitAttention | None = None
        self.image_tokens: int | None = None
        self._pass: _Pass | None = None
        self._ended_pass: _Pass | None = None  # A block of its second stack may still follow.
        # Each pair is a list of residuals that the model reads, and the uncut values of that list.
        self._residuals: list[tuple[list[object], list[object]]] = []
        self._unsplit = self._inside_model_patch = False

    def wrap_attention(self, overrides: Overrides) -> None:
        """Send each block's self-attention to the function that `serving` is given."""
        for block in (*self._blocks, *self._between.second_blocks):
            for layers, attend in (
                (block.attention_layers, partial(self._attend, block)),
                (block.side_attention_layers, self._attend_from_side),
            ):
                for layer in layers:
                    seam = partial(through, block.stack.seam, attend, layer.forward)
                    overrides.set(layer, "forward", seam)

    def wrap_blocks(self, overrides: Overrides) -> None:
        """Install the cut and the gather. Earlier wrappers will see only this rank's tokens."""
        for block in self._blocks:
            block.wrap(overrides, self._run_block)
        for block in self._between.second_blocks:
            block.wrap(overrides, self._run_second_block)
        for layer in self._between.frame_layers:
            layer.wrap(overrides, self._run_frame_layer)

    @contextmanager
    def serving(self, attend: SplitAttention, residuals: list[list[object]]) -> Iterator[None]:
        """Serve one call. The lists of `residuals`, read between blocks, are cut in place."""
        self._split_attention, self._residuals = attend, [(row, row.copy()) for row in residuals]
        try:
            yield
            if self._pass is not None:
                raise RuntimeError(f"{self._family} left out its last block, which gathers.")
        finally:
            self._split_attention, self._pass, self._residuals = None, None, []
            self._ended_pass = None

    @contextmanager
    def unsplit(self) -> Iterator[None]:
        """Within this, the blocks run as they did before the split, on all tokens."""
        with Overrides() as overrides:
            overrides.set(self, "_unsplit", True)
            yield

    @contextmanager
    def inside_model_patch(self) -> Iterator[None]:
        """Within this no block cuts or gathers, as the model patch that replaces it does so."""
        with Overrides() as overrides:
            overrides.set(self, "_inside_model_patch", True)
            yield

    @property
    def tokens(self) -> Tokens:
        return self._current().tokens

    def cut(self, whole: Tensor, kind: Kind) -> Tensor:
        """Return this rank's part of a stream, in the form in which the blocks take it."""
        if kind is SIDE:
            return whole
        stack = self._current().stack
        own = self.tokens.cut(stack.flat(whole, kind), kind, 1)
        return own if kind is TEXT else stack.shaped(own, whole)

    def gathered(self, own: Tensor, kind: Kind) -> Tensor:
        """Join all ranks' parts of a stream. This undoes `cut`."""
        if kind is SIDE:
            return own
        current, layout = self._current(), TokenLayout(self.tokens.owned(kind), None)
        flat, count = current.stack.flat(own, kind), layout.counts[self._group.rank]
        real = flat[:, flat.shape[1] - count :] if self.tokens.text_first else flat[:, :count]
        whole = layout.in_order(self._group.gather(real, 1, layout.counts), 1)
        if kind is TEXT:
            return whole
        return current.stack.shaped(whole, own, current.grid if kind is IMAGE else ())

    def _run_block(self, block: Block, run: BlockForward, arguments: Inputs) -> BlockOutput:
        if self._unsplit:
            return run(arguments)
        first, last = (end and not self._inside_model_patch for end in (block.first, block.last))
        if first and self._split_attention is not None:
            self.enter(block, arguments)
        output = run(self._own_arguments(block, arguments, first))
        return self.leave(block, output) if last else output

    def _run_second_block(self, block: Block, run: BlockForward, arguments: Inputs) -> BlockOutput:
        """A second stack's streams are cut at its first block, and are never gathered."""
        if self._unsplit:
            return run(arguments)
        if self._pass is not None:
            return run(self._own_arguments(block, arguments, block.first))
        # The image has been gathered after the last block, so this residual must be too.
        with Overrides() as overrides:
            overrides.set(self, "_pass", self._ended_pass)
            residual, *streams = run(self._own_arguments(block, arguments, block.first))
            assert residual is not None
            return (self.gathered(residual, IMAGE), *streams)

    def _run_frame_layer(self, layer: FrameLayer, run: LayerForward, arguments: Inputs) -> Tensor:
        if self._pass is None:  # The call is unsplit, or the last block has gathered the tokens.
            return run(arguments)
        return layer.on_own_frames(self.tokens, run, arguments)

    def _own_arguments(self, block: Block, arguments: Inputs, first: bool) -> Inputs:
        """Cut what follows the tokens, and at a `first` block the streams too."""
        current = self._current()
        for name, value in arguments.items():
            if name in block.streams:
                if first:
                    arguments[name] = self.cut(value, block.streams[name])
            elif value is not None and name not in ("transformer_options", *block.stack.whole):
                if name not in current.arguments or current.arguments[name][0] is not value:
                    current.arguments[name] = (value, self._cut(block, name, value))
                arguments[name] = current.arguments[name][1]
        return arguments

    def _current(self) -> _Pass:
        if self._pass is None:
            raise RuntimeError("This block's tokens are split. Call the whole model instead.")
        return self._pass

    def enter(self, block: Block, arguments: Inputs) -> None:
        """Begin a pass at a stack's first block: divide the tokens, and cut the residuals."""
        if obstacle := block.stack.obstacle(block.module):  # A hook may be newer than the plan.
            raise ValueError(f"The tokens of {self._family} cannot be split: {obstacle}.")
        image_stream, text_stream = (block.stream(arguments, kind) for kind in (IMAGE, TEXT))
        grid = [0] if image_stream is None else block.stack.grid(image_stream)
        image, text = math.prod(grid), 0 if text_stream is None else text_stream.shape[1]
        check_token_count(self._family, image, self._group.size)
        tokens = Tokens(image, text, block.text_first, self._parts, self._group.rank)
        self._pass = _Pass(block.stack, tokens, grid)
        # A residual may stop short of the reference tokens, which a slice allows.
        own, self.image_tokens = slice(tokens.image.start, tokens.image.stop), image

        def own_part(residual: object) -> object:
            if not isinstance(residual, tuple):
                return nested.map_tensors(lambda whole: whole[:, own], residual)
            part, assumed = residual  # The host has cut this one, for `assumed` image tokens.
            if assumed != image:
                raise RuntimeError(f"A residual was cut for {assumed} tokens, and not {image}.")
            return part

        for row, wholes in self._residuals:
            row[:] = map(own_part, wholes)

    def leave(self, block: Block, output: BlockOutput) -> BlockOutput:
        """End the pass at a stack's last block: return `output` with all ranks' image tokens."""
        if block.stack.gathers_text:
            output = self._with_whole_text(block, output)
        self._ended_pass = self._pass if block.stack.second else None
        tokens, grid, self._pass = self.tokens, self._current().grid, None
        for row, wholes in self._residuals:  # The last block's residual is added after the gather.
            row[:] = wholes
        own = len(tokens.image)
        image = self._group.gather(block.image_of(output, own), 1, tokens.image_counts)
        return block.with_image(output, own, image, grid)

    def _with_whole_text(self, block: Block, output: BlockOutput) -> BlockOutput:
        pairs = zip(nested.leaves(output), block.streams.values(), strict=True)
        text = next((stream for stream, kind in pairs if kind is TEXT), None)
        return nested.map_tensors(
            lambda own: self.gathered(own, TEXT) if own is text else own, output
        )

    def _cut(self, block: Block, name: str, value: Any) -> object:
        current, stack = self._current(), block.stack
        if name in stack.range_masks:
            current.range_masks = stack.range_masks[name](value)
        if name in stack.follow:
            return stack.follow[name](current.tokens, value)
        if name not in stack.key_masks:
            raise ValueError(
                f"The blocks of {self._family} got an argument, {name}, that its policy does not "
                "know how to split. Update this pack, or use tensor parallel."
            )
        kind = stack.key_masks[name]
        others = current.tokens.lengths[JOINT] - value.shape[-1]
        padding = (0, others) if (kind is TEXT) == block.text_first else (others, 0)
        current.key_mask = F.pad(value.reshape(len(value), 1, 1, -1), padding)
        return current.tokens.cut(value, kind, value.ndim - 1)

    def _attend(self, block: Block, attention: Attention) -> Tensor:
        if self._unsplit:
            return attention.run()
        tokens = self.tokens
        assert self._split_attention
        # In a stack that has no text, the joint sequence is the image.
        kind = JOINT
        if block.stack.has_image_attention and attention.query.shape[1] == len(tokens.image):
            kind = IMAGE
        layout = self._layout(kind, attention.mask)
        if kind is IMAGE or not tokens.stand_ins:
            return self._split_attention(attention, layout)
        # The stand-in for the text stays out of the attention, and gets zeros.
        real, padding = (slice(1, None), (1, 0)) if block.text_first else (slice(-1), (0, 1))
        query, key, value = (t[:, real] for t in (attention.query, attention.key, attention.value))
        output = self._split_attention(
            replace(attention, query=query, key=key, value=value), layout
        )
        return F.pad(output, (0, 0, 0, 0, *padding))

    def _attend_from_side(self, attention: Attention) -> Tensor:
        if self._unsplit:
            return attention.run()
        if self._split_attention is idle_attention:
            return idle_attention(attention, self._layout(IMAGE, None))
        # This is never stale, not even under patch parallel, so all ranks keep one side stream.
        return attend_from_side(self._group, attention, self.tokens.image_counts)

    def _layout(self, kind: Kind, mask: Tensor | None) -> TokenLayout:
        current = self._current()
        if mask is not None and current.key_mask is not None:
            mask = current.key_mask  # The block's own mask covers only this rank's keys.
        # Each layer passes a new view of the mask, so the key is its address. No other tensor can
        # get that address, since the layout keeps the mask alive.
        key = (kind, None if mask is None else (mask.data_ptr(), mask.shape))
        if key not in current.layouts:
            current.layouts[key] = TokenLayout(
                current.tokens.owned(kind), mask, current.range_masks
            )
        return current.layouts[key]
