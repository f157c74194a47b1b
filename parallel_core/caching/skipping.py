"""Carries a cache's decision out inside the model. Approximate.

A call makes up to two passes through the forward. The probe stops at the signal. Then, with the
decision made outside, the blocks are either computed or predicted. So each pass is free of
decisions, and can be a CUDA graph. The blocks here see only this rank's tokens.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from enum import Enum, auto
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from .. import coroutines, nested
from ..layers.sequence.between_blocks import BetweenBlocks
from ..layers.sequence.by_frame import FrameLayer, LayerForward
from ..layers.sequence.stack import Block, BlockForward, BlockOutput, Stack
from ..layers.sequence.tokens import IMAGE
from ..layers.tensor.sharding import Layers, width_of
from ..nested import Inputs
from ..overrides import Overrides
from .predictor import REFERENCE, SIGNAL, FeatureCache
from .signals import Signal

Output = TypeVar("Output")


class Phase(Enum):
    PROBE = auto()
    COMPUTE = auto()
    SKIP = auto()


class _Probed(Exception):
    """Ends a probe in the middle of the model's forward. Its one argument is the probe's sums."""


class Skipping:
    """Wraps a model's blocks or layers, so that a pass can probe, record or predict them.

    Each rank's split model has one. It keeps nothing between calls: `run` is given the cache.
    """

    def __init__(self, overrides: Overrides) -> None:
        self._overrides = overrides
        self.predicted_layers: list[nn.Module] = []
        self._cache: FeatureCache | None = None
        self._phase = Phase.COMPUTE
        # Within a stack, this holds the image's tokens and then each side stream, as they entered
        # the predicted blocks.
        self._entered: list[Tensor] = []
        self._uses: Counter[Hashable] = Counter()  # This counts each layer's runs in this pass.

    def run(
        self, forward: Callable[[], Output], cache: FeatureCache | None, phase: Phase
    ) -> Output | Tensor:
        """Return the model's result, or in a probe the sums that `Decider` needs."""
        self._cache, self._phase = cache, phase
        try:
            output = forward()
        except _Probed as probed:
            return probed.args[0]
        finally:
            self._cache, self._entered, self._uses = None, [], Counter()
        if phase is Phase.PROBE:
            raise RuntimeError("The model never ran the layer that the cache watches.")
        return output

    def predict_stacks(self, blocks: Sequence[Block], but_first: bool) -> None:
        """Cache each stack's residual. `but_first` leaves the first block out, as the probe."""
        for block in blocks:
            probes = but_first and block is blocks[0]
            block.wrap(self._overrides, partial(self._run_block, probes))

    def skip_between_blocks(self, between: BetweenBlocks) -> None:
        """Skip what runs within a stack along with it, as the stack's residual holds its effect."""
        for block in between.second_blocks:
            block.wrap(self._overrides, self._run_second_block)
        for layer in between.frame_layers:
            layer.wrap(self._overrides, self._run_frame_layer)

    def predict_layers(self, layers: Layers) -> None:
        """Cache each attention and MLP, as TaylorSeer does. They then get this step's gates."""
        self.predicted_layers += layers.rows
        for layer in layers.rows:
            self._wrap(layer, self._predicted)
        for layer in layers.columns:
            self._wrap(layer, partial(self._idle, width_of(layer, 0)))
        for layer in layers.norms:
            self._wrap(layer, partial(self._idle, None))

    def watch(self, model: nn.Module, signal: Signal, stack: Stack) -> None:
        """Make the layer that `signal` names, in or before `stack`, the end of a probe."""
        watched = partial(self._watched, signal.is_output, stack)
        self._wrap(model.get_submodule(signal.layer), watched)

    def _wrap(self, layer: nn.Module, around: Callable[..., object]) -> None:
        self._overrides.set(layer, "forward", partial(around, layer.forward))

    def _watched(
        self,
        is_output: bool,
        stack: Stack,
        forward: Callable[..., Tensor],
        *args: object,
        **kwargs: object,
    ) -> Tensor:
        if self._cache is None or self._phase is not Phase.PROBE:
            return forward(*args, **kwargs)
        signal = forward(*args, **kwargs) if is_output else nested.tensors([args, kwargs])[0]
        if 0 in stack.token_axes and not is_output:
            signal = stack.flat(signal)  # The sums are by sample, so the batch must come first.
        earlier = self._cache.buffer(SIGNAL, signal)
        sums = _sums(signal, earlier)
        earlier.copy_(signal)
        raise _Probed(sums)

    def _run_block(
        self, probes: bool, block: Block, run: BlockForward, arguments: Inputs
    ) -> BlockOutput:
        cache, skip = self._cache, self._phase is Phase.SKIP
        if cache is None:
            return run(arguments)
        if block.first:
            image = block.stream(arguments, IMAGE)
            assert image is not None
            streams = [block.stack.flat(image), *block.side_streams(block.unchanged(arguments))]
            # These are copies, because blocks and ControlNets write in place.
            self._entered = [stream.clone() for stream in streams]
        count = self._entered[0].shape[1]
        if probes:
            output = self._first_block(cache, block, run, arguments, self._entered[0])
            self._entered = [stream.clone() for stream in _cached_streams(block, output, count)]
        else:
            output = block.unchanged(arguments) if skip else run(arguments)
        if not block.last:
            return output
        # A prediction is added to what entered and not to `output`, because the recorded feature
        # already holds what a ControlNet adds between the blocks.
        entered, self._entered = self._entered, []
        if skip:
            image, *side_streams = (cache.predict((block, i), x) for i, x in enumerate(entered))
            return block.with_side_streams(block.with_image(output, count, image), side_streams)
        for index, stream in enumerate(_cached_streams(block, output, count)):
            cache.record((block, index), stream - entered[index])
        return output

    def _run_second_block(self, block: Block, run: BlockForward, arguments: Inputs) -> BlockOutput:
        cache, skip = self._cache, self._phase is Phase.SKIP
        streams = nested.tensors(block.unchanged(arguments))
        if cache is None or self._entered:
            return (streams[0].new_zeros(()), *streams) if cache and skip else run(arguments)
        # This block follows the stack's last, so its residual is a feature of its own.
        if skip:
            return (cache.predict(self._next_use(block)), *streams)
        output = run(arguments)
        cache.record(self._next_use(block), nested.tensors(output)[0])
        return output

    def _run_frame_layer(self, layer: FrameLayer, run: LayerForward, arguments: Inputs) -> Tensor:
        """After the stack's last block the layer always runs, on the predicted tokens too."""
        is_skipped = self._entered and self._phase is Phase.SKIP
        return layer.unchanged(arguments) if is_skipped else run(arguments)

    def _next_use(self, layer: Hashable) -> Hashable:
        """Name a layer's feature. A second stack runs once for each stream, with other values.

        So does a layer for each micro-batch.
        """
        if coroutine := coroutines.current():
            layer = (layer, coroutine.index)
        self._uses[layer] += 1
        return layer, self._uses[layer]

    def _first_block(
        self, cache: FeatureCache, block: Block, run: BlockForward, arguments: Inputs, image: Tensor
    ) -> BlockOutput:
        """Run the first block in the probe only, which leaves its result for the next pass."""
        streams = enumerate(nested.tensors(block.unchanged(arguments)))
        buffers = [cache.buffer(("first", index), stream) for index, stream in streams]
        if self._phase is Phase.PROBE:
            for buffer, stream in zip(buffers, nested.leaves(run(arguments)), strict=True):
                if stream is not None:
                    buffer.copy_(stream)
        output = tuple(buffers) if len(buffers) > 1 else buffers[0]
        residual = block.image_of(output, image.shape[1]) - image
        reference = cache.buffer(REFERENCE, residual)
        if self._phase is Phase.PROBE:
            raise _Probed(_sums(residual, reference))
        if self._phase is Phase.COMPUTE:
            reference.copy_(residual)
        return output

    def _predicted(self, forward: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        if self._cache is not None and self._phase is Phase.SKIP:
            return self._cache.predict(self._next_use(forward))
        output = forward(*args, **kwargs)
        if self._cache is not None:
            self._cache.record(self._next_use(forward), output)
        return output

    def _idle(self, width: int | None, forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        """In a skipped call, a layer that only feeds predicted ones just keeps the shapes right."""
        if self._cache is None or self._phase is not Phase.SKIP:
            return forward(x)
        return x.new_zeros(*x.shape[:-1], width) if width else x


def _cached_streams(block: Block, output: BlockOutput, count: int) -> list[Tensor]:
    """Return what the model reads after a stack: the `count` image tokens, and side streams."""
    return [block.image_of(output, count), *block.side_streams(output)]


def _sums(signal: Tensor, earlier: Tensor) -> Tensor:
    """Return `[2, B]`: each sample's sum of |signal - earlier|, and its sum of |earlier|."""
    wide = torch.promote_types(signal.dtype, torch.float32)
    rest = tuple(range(1, signal.ndim))
    sums = (torch.linalg.vector_norm(t, 1, rest, dtype=wide) for t in (signal - earlier, earlier))
    return torch.stack(list(sums))
