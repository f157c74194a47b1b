"""Runs a transformer's blocks on this rank's tokens, for sequence and for patch parallelism.

The embeddings run whole. Tokens are cut at a stack's first block and gathered after its last, or
after the output head if the policy names that. Between them only attention looks beyond the rank.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from ... import coroutines, nested
from ...comm.group import Group
from ...nested import Inputs
from ...overrides import Overrides
from ...plan import Parts
from ..attention import Attention, through
from .between_blocks import BetweenBlocks
from .by_frame import FrameLayer, LayerForward
from .side_attention import attend_from_side
from .stack import Block, BlockForward, BlockOutput
from .stack_pass import SplitAttention, StackPass
from .tokens import (
    IMAGE,
    SIDE,
    TEXT,
    Kind,
    TokenLayout,
    Tokens,
    check_token_count,
)


def idle_attention(attention: Attention, _: object) -> Tensor:
    """In a skipped call the layer after the attention is predicted, and ignores its input."""
    return attention.query.new_zeros(attention.query.shape)


class SplitStacks:
    """Cuts the tokens where a stack begins, splits each self-attention, and gathers at the end.

    Each rank's split model has one. All that belongs to a call is dropped when `serving` ends.

    Attributes:
        image_tokens: How many image tokens the last call had, over all ranks.
        is_inside_model_patch: Whether a model patch that replaces a block is calling that block.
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
        self._pass: StackPass | None = None
        self._ended_pass: StackPass | None = None  # A block of its second stack may still follow.
        self._head_counts: Sequence[int] | None = None  # The head has yet to gather these tokens.
        # Each pair is a list of residuals that the model reads, and the uncut values of that list.
        self._residuals: list[tuple[list[object], list[object]]] = []
        self._unsplit = self.is_inside_model_patch = self._gathers_each = False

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
        for head in self._between.heads:
            overrides.set(head, "forward", partial(self._run_head, head.forward))

    @contextmanager
    def serving(
        self, attend: SplitAttention, residuals: list[list[object]], gathers_each: bool = False
    ) -> Iterator[None]:
        """Serve one call. The lists of `residuals`, read between blocks, are cut in place.

        With `gathers_each` every block is a stack of its own, so all between them is whole.
        """
        self._gathers_each = gathers_each
        self._split_attention, self._residuals = attend, [(row, row.copy()) for row in residuals]
        try:
            yield
            if self._pass is not None:
                raise RuntimeError(f"{self._family} left out its last block, which gathers.")
            if self._head_counts is not None:
                raise RuntimeError(f"{self._family} left out its output head, which gathers.")
        finally:
            self._split_attention, self._pass, self._residuals = None, None, []
            self._ended_pass = self._head_counts = None
            self._gathers_each = False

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
            overrides.set(self, "is_inside_model_patch", True)
            yield

    @contextmanager
    def as_micro_batch(self, own_pass: StackPass) -> Iterator[None]:
        """Within this, and in this coroutine's turns alone, attention serves those tokens."""
        with Overrides() as overrides, coroutines.hidden_from_others(overrides.suspended):
            overrides.set(self, "_pass", own_pass)
            yield

    @property
    def current(self) -> StackPass:
        if self._pass is None:
            raise RuntimeError("This block's tokens are split. Call the whole model instead.")
        return self._pass

    @property
    def tokens(self) -> Tokens:
        return self.current.tokens

    def begins_at(self, block: Block) -> bool:
        return block.first or self._gathers_each

    def ends_at(self, block: Block) -> bool:
        return block.last or self._gathers_each

    def cut(self, whole: Tensor, kind: Kind) -> Tensor:
        """Return this rank's part of a stream, in the form in which the blocks take it."""
        if kind is SIDE:
            return whole
        stack = self.current.stack
        return stack.shaped_as(kind, self.tokens.cut(stack.flat(whole, kind), kind, 1), whole)

    def gathered(self, own: Tensor, kind: Kind) -> Tensor:
        """Join all ranks' parts of a stream. This undoes `cut`."""
        if kind is SIDE:
            return own
        current, layout = self.current, TokenLayout(self.tokens.owned(kind), None)
        real = self.tokens.without_stand_in(current.stack.flat(own, kind), kind)
        whole = layout.in_order(self._group.gather(real, 1, layout.counts), 1)
        return current.stack.shaped_as(kind, whole, own, current.grid if kind is IMAGE else ())

    def gathered_along_tokens(self, own: Tensor) -> Tensor:
        """Join all ranks' image tokens, which are in a stream's form or `[B, tokens, channels]`."""
        if own.ndim > 3:
            return self.gathered(own, IMAGE)
        return self._group.gather(own, 1, self.tokens.image_counts)

    def _run_block(self, block: Block, run: BlockForward, arguments: Inputs) -> BlockOutput:
        if self._unsplit:
            return run(arguments)
        ends = self.begins_at(block), self.ends_at(block)
        first, last = (end and not self.is_inside_model_patch for end in ends)
        if first and self._split_attention is not None:
            self.enter(block, arguments)
        output = run(self._own_arguments(block, arguments, first))
        if last and block.stack.head and block is self._blocks[-1]:
            self._head_counts, self._pass = self.tokens.image_counts, None
            return output
        return self.leave(block, output) if last else output

    def _run_head(self, forward: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        own, counts, self._head_counts = forward(*args, **kwargs), self._head_counts, None
        return own if counts is None else self._group.gather(own, 1, counts)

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
        current = self.current
        for name, value in arguments.items():
            if name in block.streams:
                if first:
                    arguments[name] = self.cut(value, block.streams[name])
            elif value is not None and name not in ("transformer_options", *block.stack.whole):
                arguments[name] = current.own_argument(block, name, value)
        return arguments

    def enter(self, block: Block, arguments: Inputs) -> None:
        """Begin a pass at a stack's first block: divide the tokens, and cut the residuals."""
        if obstacle := block.stack.obstacle(block.module):  # A hook may be newer than the plan.
            raise ValueError(f"The tokens of {self._family} cannot be split: {obstacle}.")
        image_stream, text_stream = (block.stream(arguments, kind) for kind in (IMAGE, TEXT))
        grid = [0] if image_stream is None else block.stack.grid(image_stream)
        image, text = math.prod(grid), 0 if text_stream is None else text_stream.shape[1]
        check_token_count(self._family, image, self._group.size)
        tokens = Tokens(image, text, block.text_first, self._parts, self._group.rank)
        attend = self._split_attention
        assert attend
        # A side stream's attention is never stale, so that all ranks keep the same side stream.
        from_side = partial(attend_from_side, self._group)
        side = idle_attention if attend is idle_attention else from_side
        self._pass = StackPass(self._family, block.stack, tokens, grid, attend, side)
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
        if block.stack.keeps_tokens:
            self._pass = None
            return output
        if block.stack.gathers_text or self._gathers_each:
            output = self._with_whole_text(block, output)
        self._ended_pass = self._pass if block.stack.second else None
        tokens, grid, self._pass = self.tokens, self.current.grid, None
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

    def _attend(self, block: Block, attention: Attention) -> Tensor:
        return attention.run() if self._unsplit else self.current.attend(block, attention)

    def _attend_from_side(self, attention: Attention) -> Tensor:
        if self._unsplit:
            return attention.run()
        return self.current.side_attention(attention, self.tokens.image_counts)
