"""Infers a policy from one call, which is recorded at its own size and at a slightly other one.

Size costs nothing on the meta device. Staying near the real one shows the code that really runs,
even in a model that goes over to windows or chunks above some length.
"""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from .. import nested
from ..engine.techniques.technique import Forward
from ..nested import Inputs
from ..planning.meta import RealIndices, meta_inputs
from ..policies.inferred import InferredPolicy, InferredStack
from ..policies.policy import class_name
from ..proof.small_inputs import small_inputs
from .obstacle import Obstacle
from .recorder import record
from .recording import AttentionCall, BlockCall, Recording
from .replay import with_replay_checked
from .shards import infer_shards
from .stacks import Pair, infer_stack

_LARGEST_PATCH = 32  # A side changes by a multiple of the model's patch size, up to this one.
_LEAST_SPLIT = 0.25  # Stacks with less of the work than this are not what a user means by a split.

log = logging.getLogger("distri")


def infer_policy(
    network: nn.Module, forward: Forward, inputs: Inputs, known: InferredPolicy | None = None
) -> InferredPolicy:
    """Infer how `forward(inputs)` splits. What cannot be split is missing from the result.

    `known` is the result for a call that differed only in its sizes. It saves most of the time.
    """
    try:
        return _inferred(network, forward, inputs, known)
    except Exception as error:  # Auto must still run an unknown model, whatever its code is like.
        log.debug("Distri: the inference of a policy has raised", exc_info=True)
        cause = f"tracing it raised {error!r}"
        return InferredPolicy(class_name=class_name(network), obstacle=cause, eager_because=cause)


def _inferred(
    network: nn.Module, forward: Forward, inputs: Inputs, known: InferredPolicy | None
) -> InferredPolicy:
    inference = _Inference(network, forward, inputs)
    found = inference.tokens()
    if known:
        names = ("shards", "eager_because", "cpu_factories", "makes_constants")
        return replace(found, **{name: getattr(known, name) for name in names})
    found = replace(found, shards=infer_shards(network, inference.base.calls))
    return with_replay_checked(found, network, forward, inputs)


class _Inference:
    """Holds the recordings of one call, while its stacks are inferred."""

    def __init__(self, network: nn.Module, forward: Forward, inputs: Inputs) -> None:
        self._network, self._forward, self._inputs = network, forward, meta_inputs(inputs)
        self.base = self._record(self._inputs)

    def tokens(self) -> InferredPolicy:
        """Find the attentions that grow with the latent, and the stacks if there are any."""
        found = InferredPolicy(class_name=class_name(self._network))
        attentions = [attention for call in self.base.calls for attention in call.trace.attentions]
        if not attentions:
            lacking = "it has no list of blocks that call ComfyUI's attention"
            return found.without_stacks(_failure(self.base) or lacking)
        found = replace(found, kernel_modules=sorted({a.python_module for a in attentions}))
        results, reason = [], _failure(self.base)
        for sides in _other_sides(nested.tensors(self._inputs)[0].shape):
            other = self._record(self._resized(sides))
            if _order(other) != _order(self.base):
                reason = reason or "it rejects a latent of another size, or runs other blocks on it"
            elif (result := self._compare(found, other)).stacks:
                return result
            else:
                results.append(result)
        if alone := next((result for result in results if result.attention), None):
            return alone
        if results and not self.base.failure:
            return found.without_stacks("none of its attentions has keys that grow with the latent")
        # The latent has one size only. A longer text still lengthens a stream that joins the two.
        if _order(self._longer_text) == _order(self.base):
            result = self._compare(found, self._longer_text)
            if {len(stack.streams) for stack in result.stacks} == {1}:
                return result
        # Any attention can be split by heads, so one size is enough for that.
        longest = max(attention.key[1] for attention in attentions)
        large = [(c, a) for c in self.base.calls for a in c.trace.attentions if a.key[1] == longest]
        return self._with_attention(found, large).without_stacks(str(reason))

    def _compare(self, found: InferredPolicy, other: Recording) -> InferredPolicy:
        pairs = list(zip(_blocks(self.base), _blocks(other), strict=True))
        growing = [
            (call, own)
            for call, resized in pairs
            for own in _growing(call.trace.attentions, resized.trace.attentions)
        ]
        found = self._with_attention(found, growing)
        if self.base.failure:  # Nobody knows what the rest of the forward does with the tokens.
            return found.without_stacks(str(_failure(self.base)))

        stacks, obstacles = [], []
        for path in found.attention:
            try:
                stacks.append(self._stack(path, pairs))
            except Obstacle as obstacle:
                obstacles.append(f"the blocks of {path} {obstacle}")
        # A list that cannot be split runs whole. If it is a large one, attention alone gains more.
        split = [call for call, _ in pairs if any(call.list_path == s.path for s in stacks)]
        by_tokens = sum(call.trace.flop + _attention_flop(call) for call in split)
        by_heads = sum(_attention_flop(call) for call, _ in pairs)
        total = by_heads + sum(call.trace.flop for call, _ in pairs)
        if obstacles and by_tokens <= max(by_heads, _LEAST_SPLIT * total):
            return found.without_stacks(obstacles[0])
        if not stacks:
            return found
        return replace(found, stacks=stacks, values_per_token=self._values_per_token(split[0]))

    def _with_attention(
        self, found: InferredPolicy, large: Sequence[tuple[BlockCall, AttentionCall]]
    ) -> InferredPolicy:
        """Name the large attentions. The middle one stands for all in the count of their tokens."""
        if large:
            found = replace(
                found, values_per_token=self._values_per_token(large[len(large) // 2][0])
            )
        return replace(found, attention=_layers(large))

    def _stack(self, path: str, pairs: Sequence[Pair]) -> InferredStack:
        places = [index for index, (call, _) in enumerate(pairs) if call.list_path == path]
        members = list(self._network.get_submodule(path).children())
        if [pairs[index][0].module for index in places] != members:
            raise Obstacle("do not run once each, in their order")
        follows_last = [index - 1 in places for index in places]
        return infer_stack([pairs[i] for i in places], follows_last, self._with_longer_text)

    def _values_per_token(self, first: BlockCall) -> int:
        """Round to the channels times a power of two, so that all sizes give one policy."""
        latent = nested.tensors(self._inputs)[0]
        tokens = max(attention.query[1] for attention in first.trace.attentions)
        cells = max(latent.shape[2:].numel() / tokens, 1)
        return latent.shape[1] * 2 ** round(math.log2(cells))

    def _resized(self, sides: Sequence[int]) -> Inputs:
        with torch.inference_mode():
            return small_inputs(self._inputs, sides)

    def _record(self, inputs: Inputs) -> Recording:
        """A forward may write into its options and into its tensors, so it gets copies."""
        inputs = meta_inputs(inputs)
        with RealIndices():
            return record(self._network, self._forward, inputs)

    def _with_longer_text(self, call: BlockCall) -> Inputs | None:
        alike = (c for c in self._longer_text.calls if c.module is call.module)
        return next((own.arguments for own in alike), None)

    @cached_property
    def _longer_text(self) -> Recording:
        """Record the call with one more token of text, in the text's masks and counts too."""
        text = self._inputs.get("context")
        if not isinstance(text, Tensor) or text.ndim < 3:
            return Recording()

        def longer(value: object) -> object:
            if isinstance(value, Tensor) and value.shape[1:2] == text.shape[1:2]:
                return torch.cat([value, value[:, :1]], 1)
            return value + 1 if type(value) is int and value == text.shape[1] else value

        names = [n for n in self._inputs if n in ("context", "num_tokens") or "mask" in n]
        return self._record(self._inputs | {name: longer(self._inputs[name]) for name in names})


def _other_sides(shape: Sequence[int]) -> Iterator[list[int]]:
    """Yield sizes near that of a latent, in the order in which they are tried.

    A model may reject one, as too large for its table of positions. It may also pad two sizes to
    one number of tokens, or change its method between them.
    """
    sides = list(shape[2:][-2:])
    steps = [max(math.gcd(side, _LARGEST_PATCH), 2) for side in sides]
    larger = [side + step for side, step in zip(sides, steps, strict=True)]
    if len(shape) == 5:
        yield [shape[2] + 2, *larger]
    yield larger
    if all(side > step for side, step in zip(sides, steps, strict=True)):
        yield [side - step for side, step in zip(sides, steps, strict=True)]
    yield [4 * side for side in sides]


def _growing(
    first: Sequence[AttentionCall], second: Sequence[AttentionCall]
) -> Sequence[AttentionCall]:
    """Return a block's attentions whose keys grow, or all of them if their number does."""
    if len(first) != len(second):
        return first
    return [own for own, other in zip(first, second, strict=True) if own.key != other.key]


def _layers(attentions: Iterable[tuple[BlockCall, AttentionCall]]) -> dict[str, list[str]]:
    layers: dict[str, dict[str, None]] = {}
    for call, attention in attentions:
        layers.setdefault(call.list_path, {})[attention.layer] = None
    return {path: list(names) for path, names in layers.items()}


def _blocks(recording: Recording) -> list[BlockCall]:
    """Leave out the lists that hold no attention, such as one of projections."""
    paths = {call.list_path for call in recording.calls if call.trace.attentions}
    return [call for call in recording.calls if call.list_path in paths]


def _order(recording: Recording) -> object:
    return [call.module for call in _blocks(recording)], recording.failure is None


def _failure(recording: Recording) -> str | None:
    return recording.failure and f"it fails on the meta device ({recording.failure})"


def _attention_flop(call: BlockCall) -> int:
    return sum(4 * own.query.numel() * own.key[1] for own in call.trace.attentions)
