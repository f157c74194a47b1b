"""Carries a cache's decision out inside the model. Approximate.

A call takes up to two ways through the forward. The probe stops at the signal. Then, with the
decision made outside, the blocks are either computed or predicted. So each way is free of
decisions, and can be a CUDA graph. The blocks here see only this rank's tokens.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import nested
from ..layers.sequence.stack import Block, Run
from ..layers.sequence.tokens import IMAGE
from ..layers.tensor.sharding import Layers, width_of
from ..nested import Inputs
from ..overrides import Overrides
from .predictor import FeatureCache
from .signals import Signal


class Phase(Enum):
    PROBE = auto()
    COMPUTE = auto()
    SKIP = auto()


class _Probed(Exception):
    """Leaves the model's forward with the sums."""


class Skipping:
    def __init__(self, overrides: Overrides) -> None:
        self._overrides = overrides
        self.predicted_layers: list[nn.Module] = []
        self._memory: FeatureCache | None = None
        self._phase = Phase.COMPUTE
        self._base: Tensor | None = None  # the image where the predicted blocks begin

    def run(self, forward: Callable[[], Any], memory: FeatureCache | None, phase: Phase) -> Any:
        """The model's result, or a probe's sums."""
        self._memory, self._phase = memory, phase
        try:
            output = forward()
        except _Probed as probed:
            return probed.args[0]
        finally:
            self._memory, self._base = None, None
        if phase is Phase.PROBE:
            raise RuntimeError("The model never ran the layer that the cache watches.")
        return output

    def predict_stacks(self, blocks: Sequence[Block], but_first: bool) -> None:
        """Each stack's residual is one feature. `but_first` makes the very first block a probe."""
        for block in blocks:
            probes = but_first and block is blocks[0]
            block.wrap(self._overrides, partial(self._run_block, probes))

    def predict_layers(self, layers: Layers) -> None:
        """TaylorSeer's own form: attention and MLP are predicted, and get this step's gates."""
        self.predicted_layers += layers.rows
        for layer in layers.rows:
            self._wrap(layer, self._predicted)
        for layer in layers.columns:
            self._wrap(layer, partial(self._idle, width_of(layer, 0)))
        for layer in layers.norms:
            self._wrap(layer, partial(self._idle, None))

    def watch(self, model: nn.Module, signal: Signal) -> None:
        self._wrap(model.get_submodule(signal.layer), partial(self._watched, signal.is_output))

    def _wrap(self, layer: nn.Module, around: Callable[..., Any]) -> None:
        self._overrides.set(layer, "forward", partial(around, layer.forward))

    def _watched(self, is_output: bool, forward: Callable[..., Any], *a: Any, **k: Any) -> Any:
        if self._memory is None or self._phase is not Phase.PROBE:
            return forward(*a, **k)
        signal = forward(*a, **k) if is_output else nested.tensors([a, k])[0]
        earlier = self._memory.buffer("signal", signal)
        sums = _sums(signal, earlier)
        earlier.copy_(signal)
        raise _Probed(sums)

    def _run_block(self, probes: bool, block: Block, run: Run, arguments: Inputs) -> Any:
        memory, skip = self._memory, self._phase is Phase.SKIP
        if memory is None:
            return run(arguments)
        if block.first:
            image = block.stream(arguments, IMAGE)
            assert image is not None
            self._base = image.clone()  # blocks and ControlNets write in place
        assert self._base is not None
        count = self._base.shape[1]
        if probes:
            output = self._first_block(memory, block, run, arguments, self._base)
            self._base = block.image_of(output, count).clone()
        else:
            output = block.unchanged(arguments) if skip else run(arguments)
        if not block.last:
            return output
        # From the base, as the feature already holds what a ControlNet adds between the blocks.
        base, self._base = self._base, None
        if skip:
            return block.with_image(output, count, memory.predict(block, base))
        memory.record(block, block.image_of(output, count) - base)
        return output

    def _first_block(
        self, memory: FeatureCache, block: Block, run: Run, arguments: Inputs, image: Tensor
    ) -> Any:
        """The probe runs it, and leaves its result for the way that follows."""
        streams = enumerate(nested.tensors(block.unchanged(arguments)))
        kept = [memory.buffer(("first", index), stream) for index, stream in streams]
        if self._phase is Phase.PROBE:
            for buffer, stream in zip(kept, nested.leaves(run(arguments)), strict=True):
                if stream is not None:
                    buffer.copy_(stream)
        output = tuple(kept) if len(kept) > 1 else kept[0]
        residual = block.image_of(output, image.shape[1]) - image
        reference = memory.buffer("reference", residual)
        if self._phase is Phase.PROBE:
            raise _Probed(_sums(residual, reference))
        if self._phase is Phase.COMPUTE:
            reference.copy_(residual)
        return output

    def _predicted(self, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if self._memory is not None and self._phase is Phase.SKIP:
            return self._memory.predict(forward)
        output = forward(*args, **kwargs)
        if self._memory is not None:
            self._memory.record(forward, output)
        return output

    def _idle(self, width: int | None, forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        """What only feeds predicted layers gives zeros of the right shape."""
        if self._memory is None or self._phase is not Phase.SKIP:
            return forward(x)
        return x.new_zeros(*x.shape[:-1], width) if width else x


def _sums(signal: Tensor, earlier: Tensor) -> Tensor:
    wide = torch.promote_types(signal.dtype, torch.float32)
    rest = tuple(range(1, signal.ndim))
    sums = (torch.linalg.vector_norm(t, 1, rest, dtype=wide) for t in (signal - earlier, earlier))
    return torch.stack(list(sums))
