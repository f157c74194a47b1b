"""Queues a model's calls of its blocks, and runs the queue once for each micro-batch, in turns.

To hide a transfer, one micro-batch must be in the next block while another is still in this one.
The model's loop calls one block at a time, and it must not be copied. So each call is only noted,
and returns `Deferred` results, which the loop hands to the next block. The queue runs at a stack's
last block, or as soon as the model computes with such a result, as when it adds a residual.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from ... import coroutines, nested
from ...nested import Inputs
from ...overrides import Overrides
from ..sequence.split_stack import SplitStacks
from ..sequence.stack import Block, BlockForward, BlockOutput
from ..sequence.stack_pass import StackPass
from ..sequence.tokens import SIDE, Kind, TokenLayout, Tokens
from ..sequence.ulysses_ring import SequenceAttention
from .attention import MicroBatchAttention
from .deferred import Deferred, resolved

Pieces = list[Tensor | None]  # This is one stream, with an entry for each micro-batch.


@dataclass
class _QueuedBlock:
    """One call of a block. It is dropped when the last micro-batch has run it.

    Attributes:
        arguments: For each micro-batch, all arguments. The streams are taken from `inputs`.
        modulations: The results of the block's modulation layers, which all micro-batches share.
    """

    block: Block
    run: BlockForward
    arguments: list[Inputs]
    inputs: dict[str, Pieces]
    outputs: list[Pieces]
    modulations: dict[Hashable, Tensor] = field(default_factory=dict)
    uses: Counter[Hashable] = field(default_factory=Counter)


class BlockQueue:
    """Runs one network's blocks in micro-batches. Each rank's split model has one.

    All that belongs to a call is dropped when `serving` ends.
    """

    def __init__(self, stacks: SplitStacks, count: int) -> None:
        self._stacks, self._count = stacks, count
        self._is_serving = False
        self._queued: list[_QueuedBlock] = []
        self._running: dict[int, _QueuedBlock] = {}  # This has the block of each micro-batch.
        self._rank_pass: StackPass | None = None
        self._passes: list[StackPass] = []  # These are the micro-batches' views of `_rank_pass`.

    def wrap(
        self,
        overrides: Overrides,
        blocks: Sequence[Block],
        between: Sequence[nn.Module],
        modulations: Sequence[nn.Module],
    ) -> None:
        """`between` are the modules that run between the blocks, on all of the rank's tokens."""
        for block in blocks:
            block.wrap(overrides, self._queue_block)
        for module in between:
            overrides.set(module, "forward", partial(self._after_the_queue, module.forward))
        for layer in modulations:
            overrides.set(layer, "forward", partial(self._modulate_once, layer.forward))

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Within this, blocks are queued. Outside it they run at once, on all the rank's tokens."""
        self._is_serving = True
        try:
            yield
        finally:
            self._is_serving, self._rank_pass = False, None
            self._queued, self._running, self._passes = [], {}, []

    def _queue_block(self, block: Block, run: BlockForward, arguments: Inputs) -> BlockOutput:
        # A model patch in a block's place may count on the block writing into its arguments.
        if not self._is_serving or self._stacks.is_inside_model_patch:
            self._run_queue()
            return run(arguments)
        rank_pass = self._stacks.current
        if rank_pass is not self._rank_pass:
            self._begin_pass(rank_pass)
        inputs = {
            name: self._pieces(block, arguments[name], kind) for name, kind in block.streams.items()
        }
        own = [self._arguments(block, one_pass, arguments) for one_pass in self._passes]
        outputs: list[Pieces] = [[None] * self._count for _ in inputs]
        self._queued.append(_QueuedBlock(block, run, own, inputs, outputs))
        results = {}
        for (name, kind), pieces in zip(block.streams.items(), outputs, strict=True):
            join = partial(self._joined, block, rank_pass.tokens, kind)
            if block.last or arguments[name] is None:
                results[name] = join(pieces)
            else:
                results[name] = Deferred.like(arguments[name], pieces, join)
        return block.unchanged(results)

    def _begin_pass(self, rank_pass: StackPass) -> None:
        self._rank_pass = rank_pass
        attend, from_side = rank_pass.split_attention, rank_pass.side_attention
        if isinstance(attend, SequenceAttention):  # In a call that a cache skips, it is idle.
            attention = MicroBatchAttention(attend, self._count)
            attend, from_side = attention.attend, attention.attend_from_side
        self._passes = [
            StackPass(rank_pass.family, rank_pass.stack, tokens, rank_pass.grid, attend, from_side)
            for tokens in rank_pass.tokens.micro_batches(self._count, rank_pass.family)
        ]

    def _arguments(self, block: Block, own_pass: StackPass, arguments: Inputs) -> Inputs:
        """Return a micro-batch's arguments, in their order, with None for the streams."""
        assert self._rank_pass
        own = dict.fromkeys(arguments)
        for name, value in arguments.items():
            whole, cut = self._rank_pass.arguments.get(name, (None, None))
            if name in block.streams or value is None:
                continue
            if cut is value:
                sets_masks = name in block.stack.key_masks or name in block.stack.range_masks
                if sets_masks and not own_pass.has_cut(name, whole):
                    self._run_queue()  # The queued blocks attend under the earlier masks.
                own[name] = own_pass.own_argument(block, name, whole)
            elif any(isinstance(tensor, Deferred) for tensor in nested.tensors(value)):
                own[name] = resolved(value)
            else:
                # Before each block, the model writes that block's index into its options.
                own[name] = dict(value) if type(value) is dict else value
        return own

    def _pieces(self, block: Block, stream: Tensor | None, kind: Kind) -> Pieces:
        """Cut one of the rank's streams. The pieces are copies, as blocks write in place."""
        if isinstance(stream, Deferred) and not stream.is_joined:
            return stream.pieces
        stream = resolved(stream)
        if stream is None:
            return [None] * self._count
        if kind is SIDE:
            return [stream.clone() for _ in range(self._count)]
        flat = block.stack.flat(stream, kind)
        return [
            block.stack.shaped_as(kind, tokens.cut(flat, kind, 1), stream)
            for tokens in self._stacks.tokens.within_rank(self._count)
        ]

    def _joined(self, block: Block, tokens: Tokens, kind: Kind, pieces: Pieces) -> Tensor | None:
        """Run the queue, and return the rank's stream. This undoes `_pieces`."""
        self._run_queue()
        streams = [piece for piece in pieces if piece is not None]
        if kind is SIDE or not streams:
            return pieces[0]
        holders = tokens.within_rank(self._count)
        real = [
            holder.without_stand_in(block.stack.flat(stream, kind), kind)
            for holder, stream in zip(holders, streams, strict=True)
        ]
        flat = TokenLayout(holders[0].owned(kind), None).in_order(torch.cat(real, 1), 1)
        return block.stack.shaped_as(kind, flat, streams[0])

    def _run_queue(self) -> None:
        if not self._queued:
            return
        # Each micro-batch pops from a list of its own, so that finished blocks are freed.
        queues = [self._queued[::-1] for _ in range(self._count)]
        self._queued = []
        coroutines.run_in_turns([partial(self._run_blocks, *pair) for pair in enumerate(queues)])

    def _run_blocks(self, index: int, queue: list[_QueuedBlock]) -> None:
        with self._stacks.as_micro_batch(self._passes[index]):
            while queue:
                self._running[index] = queued = queue.pop()
                streams = {name: pieces[index] for name, pieces in queued.inputs.items()}
                output = queued.run(queued.arguments[index] | streams)
                for pieces, stream in zip(queued.outputs, _streams(queued, output), strict=True):
                    pieces[index] = stream
        del self._running[index]

    def _after_the_queue(
        self, forward: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        self._run_queue()
        return forward(*args, **kwargs)

    def _modulate_once(
        self, forward: Callable[..., Tensor], *args: object, **kwargs: object
    ) -> Tensor:
        """Modulation reads no token, and has up to a third of the weights, so it runs once."""
        coroutine = coroutines.current()
        if coroutine is None:
            return forward(*args, **kwargs)
        queued = self._running[coroutine.index]
        queued.uses[forward, coroutine.index] += 1
        key = (forward, queued.uses[forward, coroutine.index])
        if key not in queued.modulations:
            queued.modulations[key] = forward(*args, **kwargs)
        return queued.modulations[key].clone()  # The block may write into it.


def _streams(queued: _QueuedBlock, output: BlockOutput) -> list[Tensor | None]:
    """Return the streams in a block's result, which the model was promised as one or a tuple."""
    if not isinstance(output, Tensor if len(queued.outputs) == 1 else tuple | list):
        raise ValueError(
            f"Micro-batches cannot run a {type(queued.block.module).__name__}, which returns a "
            f"{type(output).__name__}. Set micro_batches to 1."
        )
    return nested.leaves(output)
