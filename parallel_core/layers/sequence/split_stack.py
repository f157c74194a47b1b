"""Runs a transformer's blocks on this rank's tokens, for sequence and for patch parallelism.

The embeddings run whole. Tokens are cut at a stack's first block and gathered after its last, so
the output head runs whole too. Between them only self-attention looks beyond the rank.
"""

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
from .stack import Block, Run
from .tokens import IMAGE, JOINT, TEXT, Kind, TokenLayout, Tokens, check_token_count

SplitAttention = Callable[
    [Attention, TokenLayout], Tensor
]  # this rank's queries, against all ranks' keys


@dataclass
class _Pass:
    """One way through a stack. Its blocks get the same tables and masks, so each is cut once."""

    tokens: Tokens
    key_mask: Tensor | None = None
    cuts: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # by name: whole, and cut
    layouts: dict[Hashable, TokenLayout] = field(default_factory=dict)


class SplitStacks:
    def __init__(self, family: str, blocks: Sequence[Block], group: Group, parts: Parts) -> None:
        self._family, self._blocks, self._group, self._parts = family, blocks, group, parts
        self._spread: SplitAttention | None = None
        self.image_tokens: int | None = None  # of the last call
        self._pass: _Pass | None = None
        self._residuals: list[tuple[list[Any], list[Any]]] = []  # the model's list, and its wholes
        self._unsplit = self._midway = False

    def wrap_attention(self, overrides: Overrides) -> None:
        for block in self._blocks:
            layer = block.module.get_submodule(block.stack.attention)
            seam = partial(through, block.stack.seam, partial(self._attend, block), layer.forward)
            overrides.set(layer, "forward", seam)

    def wrap_blocks(self, overrides: Overrides) -> None:
        """Whatever wraps the blocks before this sees only this rank's tokens."""
        for block in self._blocks:
            block.wrap(overrides, self._run_block)

    @contextmanager
    def serving(self, spread: SplitAttention, residuals: list[list[Any]]) -> Iterator[None]:
        """`residuals` are lists that the model reads between blocks. They are cut in place."""
        self._spread, self._residuals = spread, [(row, row.copy()) for row in residuals]
        try:
            yield
            if self._pass is not None:
                raise RuntimeError(f"{self._family} left out its last block, which gathers.")
        finally:
            self._spread, self._pass, self._residuals = None, None, []

    @contextmanager
    def unsplit(self) -> Iterator[None]:
        """The blocks are their old selves, and take all tokens."""
        with Overrides() as overrides:
            overrides.set(self, "_unsplit", True)
            yield

    @contextmanager
    def midway(self) -> Iterator[None]:
        """No block enters or leaves the stack: a patch in its place does."""
        with Overrides() as overrides:
            overrides.set(self, "_midway", True)
            yield

    @property
    def tokens(self) -> Tokens:
        return self._current().tokens

    def gathered(self, own: Tensor, kind: Kind) -> Tensor:
        """The inverse of cutting a stream `[B, tokens, ...]`."""
        layout = TokenLayout(self.tokens.owned(kind), None)
        count = layout.counts[self._group.rank]
        real = own[:, own.shape[1] - count :] if self.tokens.text_first else own[:, :count]
        return layout.in_order(self._group.gather(real, 1, layout.counts), 1)

    def _run_block(self, block: Block, run: Run, arguments: Inputs) -> Any:
        if self._unsplit:
            return run(arguments)
        first, last = (end and not self._midway for end in (block.first, block.last))
        if first and self._spread is not None:
            self.enter(block, arguments)
        current = self._current()
        for name, value in arguments.items():
            if name in block.streams:
                if first:
                    arguments[name] = current.tokens.cut(value, block.streams[name], 1)
            elif value is not None and name not in ("transformer_options", *block.stack.whole):
                if name not in current.cuts or current.cuts[name][0] is not value:
                    current.cuts[name] = (value, self._cut(block, name, value))
                arguments[name] = current.cuts[name][1]
        output = run(arguments)
        return self.leave(block, output) if last else output

    def _current(self) -> _Pass:
        if self._pass is None:
            raise RuntimeError("This block's tokens are split. Call the whole model instead.")
        return self._pass

    def enter(self, block: Block, arguments: Inputs) -> None:
        if obstacle := block.stack.obstacle(block.module):  # it may have come since the plan did
            raise ValueError(f"The tokens of {self._family} cannot be split: {obstacle}.")
        streams = (block.stream(arguments, kind) for kind in (IMAGE, TEXT))
        image, text = (0 if stream is None else stream.shape[1] for stream in streams)
        check_token_count(self._family, image, self._group.size)
        tokens = Tokens(image, text, block.text_first, self._parts, self._group.rank)
        self._pass = _Pass(tokens)
        # A slice, because a residual may stop short of the reference tokens.
        own, self.image_tokens = slice(tokens.image.start, tokens.image.stop), image

        def own_part(residual: Any) -> Any:
            if not isinstance(residual, tuple):
                return nested.map_tensors(lambda whole: whole[:, own], residual)
            part, assumed = residual  # the host has cut it, for so many image tokens
            if assumed != image:
                raise RuntimeError(f"A residual was cut for {assumed} tokens, and not {image}.")
            return part

        for row, wholes in self._residuals:
            row[:] = map(own_part, wholes)

    def leave(self, block: Block, output: Any) -> Any:
        tokens, self._pass = self._current().tokens, None
        for row, wholes in self._residuals:  # the last block's is added after the gather
            row[:] = wholes
        own = len(tokens.image)
        image = self._group.gather(block.image_of(output, own), 1, tokens.image_counts)
        return block.with_image(output, own, image)

    def _cut(self, block: Block, name: str, value: Any) -> Any:
        current, stack = self._current(), block.stack
        if name in stack.follow:
            return stack.follow[name](current.tokens, value)
        if name not in stack.key_masks:
            raise ValueError(
                f"The blocks of {self._family} got an argument, {name}, that its policy does not "
                "know how to split. Update this pack, or use CFG or tensor parallel."
            )
        kind = stack.key_masks[name]
        others = current.tokens.lengths[JOINT] - value.shape[-1]
        sides = (0, others) if (kind is TEXT) == block.text_first else (others, 0)
        current.key_mask = F.pad(value.reshape(len(value), 1, 1, -1), sides)
        return current.tokens.cut(value, kind, value.ndim - 1)

    def _attend(self, block: Block, attention: Attention) -> Tensor:
        if self._unsplit:
            return attention.kernel(attention.query, attention.key, attention.value, attention.mask)
        tokens = self.tokens
        assert self._spread
        # SD 3.5 has a second attention, on the image alone. A joint one is always longer.
        kind = IMAGE if attention.query.shape[1] == len(tokens.image) else JOINT
        layout = self._layout(kind, attention.mask)
        if kind is IMAGE or not tokens.stand_ins:
            return self._spread(attention, layout)
        real, sides = (slice(1, None), (1, 0)) if block.text_first else (slice(-1), (0, 1))
        query, key, value = (t[:, real] for t in (attention.query, attention.key, attention.value))
        output = self._spread(replace(attention, query=query, key=key, value=value), layout)
        return F.pad(output, (0, 0, 0, 0, *sides))

    def _layout(self, kind: Kind, mask: Tensor | None) -> TokenLayout:
        current = self._current()
        if mask is not None and current.key_mask is not None:
            mask = current.key_mask  # the block built its own for this rank's keys alone
        # By address, as each layer passes a new view. The layout keeps that memory taken.
        key = (kind, None if mask is None else (mask.data_ptr(), mask.shape))
        if key not in current.layouts:
            current.layouts[key] = TokenLayout(current.tokens.owned(kind), mask)
        return current.layouts[key]
