"""Finds how a list of blocks splits by tokens, from recordings of it at two sizes.

An axis holds tokens if its length differs between the two. Lengths therefore come in pairs here,
and no width can be mistaken for a number of tokens.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import Size, Tensor

from .. import nested
from ..layers.sequence.stack import without_tuples
from ..policies.inferred import Followed, InferredStack
from .merging import merge_stacks
from .mixing import Lengths, check_no_mixing, growing_axes, positions_read
from .obstacle import Obstacle
from .recording import ARGUMENT, AttentionCall, BlockCall, Operator

Pair = tuple[BlockCall, BlockCall]  # This is one block's call at the first size and at the second.
# Given a call, it returns the same block's arguments under a longer text, if that can be traced.
WithLongerText = Callable[[BlockCall], nested.Inputs | None]


def infer_stack(
    pairs: Sequence[Pair], follows_last: Sequence[bool], with_longer_text: WithLongerText
) -> InferredStack:
    """Describe the calls of one list of blocks, or raise an `Obstacle`.

    `follows_last` tells for each call whether the block before it in the list ran just before.
    """
    calls = [call for call, _ in pairs]
    distinct = {id(call.trace): (call, other) for call, other in pairs}.values()
    streams = _streams(*pairs[0])
    stack, *others = (_Block(*pair, streams).describe(with_longer_text) for pair in distinct)
    for other in others:
        if (merged := merge_stacks(stack, other)) is None:
            raise Obstacle("do not all treat their arguments alike")
        stack = merged
    # A block hands this rank's tokens on only if nothing but the next block gets to see them.
    gathers = [
        index
        for index, (call, after) in enumerate(pairwise(calls))
        if call.is_read_outside
        or not follows_last[index + 1]
        or after.inherited != {name.partition(".")[0] for name in streams}
    ]
    return stack.gathering_after(gathers)


def _streams(call: BlockCall, other: BlockCall) -> list[str]:
    """Name the argument that each of the block's results carries on."""
    results = zip(*(nested.leaves(c.trace.output) for c in (call, other)), strict=True)
    tuples = [f"{name}.0" for name, value in call.arguments.items() if type(value) is tuple]
    arguments, at_other_size = (without_tuples(c.arguments, tuples) for c in (call, other))
    names: list[str] = []
    sources = iter(call.trace.output_sources)
    for result, other_result in results:
        alike = [
            name
            for name, value in arguments.items()
            if isinstance(value, Tensor) and isinstance(result, Tensor) and name not in names
            if (value.shape, at_other_size[name].shape) == (result.shape, other_result.shape)
        ]
        if not alike:
            raise Obstacle("return something that is shaped like none of their arguments")
        # The residual connection tells a stream from another argument of its shape.
        residual = next(sources)
        names.append(next((name for name in alike if ARGUMENT + name in residual), alike[0]))
    return names


@dataclass
class _Block:
    """One block's calls at both sizes, for as long as it takes to describe them."""

    call: BlockCall
    other: BlockCall
    streams: list[str]

    def __post_init__(self) -> None:
        first, second = (
            without_tuples(call.arguments, self.streams) for call in (self.call, self.other)
        )
        self._arguments: dict[str, tuple[Any, Any]] = {
            name: (value, second[name]) for name, value in first.items() if value is not None
        }
        if not self._arguments.keys() >= set(self.streams):
            raise Obstacle("do not all take the same streams")
        shapes = {name: tuple(t.shape for t in self._arguments[name]) for name in self.streams}
        growing = [name for name in self.streams if growing_axes(*shapes[name])]
        if not growing:
            raise Obstacle("return no stream that grows with the latent")
        self._image = max(growing, key=lambda name: shapes[name][0].numel())
        self._axes = _token_axes(*shapes[self._image])
        first_count, second_count = (
            math.prod(shape[axis] for axis in self._axes) for shape in shapes[self._image]
        )
        self._lengths: dict[str, Lengths] = {"IMAGE": (first_count, second_count)}
        self._kinds = {name: "IMAGE" if name == self._image else "SIDE" for name in self.streams}

        # A second stream is cut too if it shares a self-attention with the image.
        keys = {_tokens(a.key, b.key) for a, b in self._attentions()}
        for name, (first_shape, second_shape) in shapes.items():
            if name != self._image and len(first_shape) == 3 and "TEXT" not in self._lengths:
                text = _tokens(first_shape, second_shape)
                if (joint := (first_count + text[0], second_count + text[1])) in keys:
                    self._lengths |= {"TEXT": text, "JOINT": joint}
                    self._kinds[name] = "TEXT"

    def describe(self, with_longer_text: WithLongerText) -> InferredStack:
        trace, other = self.call.trace, self.other.trace
        attention, side_attention, has_image_attention = self._attention_layers()
        check_no_mixing(trace.operators, other.operators, len(self._axes))
        positions = positions_read(trace.operators, other.operators, self._lengths)
        follow: dict[str, Followed] = {}
        key_masks, whole = {}, []
        for name in self._arguments:
            if name in self.streams or name == "transformer_options":
                continue
            if masks := [a for a in self._self_attentions() if ARGUMENT + name in a.mask_sources]:
                if kind := self._key_mask_kind(name, masks[0]):
                    key_masks[name] = kind
                    continue
            elif followed := self._followed(name, positions, with_longer_text):
                follow[name] = followed
                continue
            whole.append(name)
        if positions:
            raise Obstacle("pick tokens by a position that is in none of their arguments")
        return InferredStack(
            path=self.call.list_path,
            streams=self._kinds,
            token_axes=self._axes,
            follow=follow,
            whole=whole,
            key_masks=key_masks,
            attention=attention,
            side_attention=side_attention,
            has_image_attention=has_image_attention,
            text_first=self._is_text_first(),
        )

    def _attentions(self) -> Iterator[tuple[AttentionCall, AttentionCall]]:
        first, second = self.call.trace.attentions, self.other.trace.attentions
        if len(first) != len(second):
            raise Obstacle("attend more often to a larger latent, as by windows")
        return zip(first, second, strict=True)

    def _kind_of(self, lengths: Lengths) -> str | None:
        return next((kind for kind, own in self._lengths.items() if own == lengths), None)

    def _self_attentions(self) -> list[AttentionCall]:
        return [a for a, b in self._attentions() if self._kind_of(_tokens(a.key, b.key))]

    def _attention_layers(self) -> tuple[list[str], list[str], bool]:
        """Return the layers of self-attention, those of side attention, and `has_image_attention`.

        Self-attention is the one whose keys grow with the tokens.
        """
        roles: dict[str, set[str]] = {}
        kinds, has_side = set(), "SIDE" in self._kinds.values()
        for first, second in self._attentions():
            queries, keys = _tokens(first.query, second.query), _tokens(first.key, second.key)
            query_kind, key_kind = self._kind_of(queries), self._kind_of(keys)
            where = first.layer or "the block itself"
            is_regrouped = query_kind is None and queries[0] != queries[1] and not has_side
            if first.query[0] != second.query[0] or is_regrouped:
                raise Obstacle(f"regroup their tokens for the attention in {where}")
            if key_kind in ("IMAGE", "JOINT") and query_kind == key_kind:
                role = "self"
                kinds.add(key_kind)
                if first.mask is not None and not first.mask_sources:
                    raise Obstacle(f"make their own mask over the tokens, in {where}")
            elif key_kind == "IMAGE" and query_kind is None and has_side:
                role = "side"
            elif key_kind != "TEXT" and keys[0] == keys[1]:
                role = "local"  # Every rank has all of these keys.
            else:
                raise Obstacle(f"attend to only some of their tokens, or to more, in {where}")
            roles.setdefault(first.layer, set()).add(role)
        if mixed := [layer for layer, own in roles.items() if len(own) > 1]:
            raise Obstacle(f"have self-attention and another kind in {mixed[0] or 'one forward'}")
        own, side = ([path for path in roles if role in roles[path]] for role in ("self", "side"))
        for outer in (*own, *side):
            if any(path != outer and f".{path}".startswith(f".{outer}.".replace("..", "."))
                   for path in roles):  # fmt: skip
                raise Obstacle(f"have one attention within another, in {outer or 'their forward'}")
        return own, side, kinds == {"IMAGE", "JOINT"}

    def _key_mask_kind(self, name: str, attention: AttentionCall) -> str | None:
        """Return the kind that a mask of keys covers, or None for a mask that stays whole."""
        first, second = self._arguments[name]
        assert attention.mask is not None
        if not isinstance(first, Tensor):
            raise Obstacle(f"build a mask from {name}, which is no tensor")
        kind = self._kind_of((first.shape[-1], second.shape[-1]))
        covers_all = first.shape[-1] == attention.key[1]
        is_by_key = first.numel() == len(first) * first.shape[-1] and attention.mask.shape[2] == 1
        if kind and is_by_key and first.is_floating_point():
            return kind
        if not covers_all:
            raise Obstacle(f"build a mask from {name}, in a way that a split cannot follow")
        return None

    def _followed(
        self, name: str, positions: dict[int, str], with_longer_text: WithLongerText
    ) -> Followed | None:
        """Say how an argument follows the tokens. Remove the `positions` that it accounts for."""
        first, second = self._arguments[name]
        if not nested.tensors(first):
            spans = first if isinstance(first, list) else [[first]]
            edges = [e for span in spans if isinstance(span, list | tuple) for e in span[:2]]
            kinds = [positions[edge] for edge in edges if type(edge) is int and edge in positions]
            for edge in edges if kinds else ():
                positions.pop(edge, None)
            return Followed("boundaries", kinds[0]) if kinds else None
        found = set()
        for one, other in zip(nested.tensors(first), nested.tensors(second), strict=True):
            found.add(self._tensor_followed(name, one.shape, other.shape, with_longer_text))
        if len(found) > 1:
            raise Obstacle(f"take tensors in {name} that follow the tokens in different ways")
        return found.pop()

    def _tensor_followed(
        self, name: str, first: Size, second: Size, with_longer_text: WithLongerText
    ) -> Followed | None:
        axes = growing_axes(first, second)
        if len(axes) == 1:
            lengths = (first[axes[0]], second[axes[0]])
            if kind := self._kind_of(lengths):
                return Followed("along", kind, axes[0])
            if self._is_padded_in_front(lengths):
                return Followed("along_last", axis=axes[0])
        if len(first) == 4 and axes in ([], [1]) and self._is_stretched(first[1]):
            return Followed("per_frame")
        if axes and "SIDE" not in self._kinds.values():
            raise Obstacle(f"take {name}, which grows with the latent but not as the tokens do")
        text = self._lengths.get("TEXT", (-1, -1))[0]
        if axes or text not in first:
            return None
        # The text is as long at both sizes, so only a longer one tells its axis from a width.
        axes = [
            axis for axis, length in enumerate(first) if length == text and axis < len(first) - 1
        ]
        if longer := with_longer_text(self.call):
            stream = next(name for name, kind in self._kinds.items() if kind == "TEXT")
            if longer[stream].shape[1] != text:
                axes = growing_axes(first, nested.tensors(longer[name])[0].shape)
        return Followed("along", "TEXT", axes[0]) if axes else None

    def _is_padded_in_front(self, lengths: Lengths) -> bool:
        """Whether the block pads the tokens' axis of something so long up to the image's length."""
        lacking = self._lengths["IMAGE"][0] - lengths[0]
        return lacking == self._lengths["IMAGE"][1] - lengths[1] and any(
            first.name == "pad" and list(first.arguments[1]) == [0, 0, lacking, 0]
            for first, _ in self._operators()
        )

    def _is_stretched(self, rows: int) -> bool:
        """Whether the block repeats each of so many rows, until it has one for each token."""
        return rows > 1 and any(
            first.name == "repeat_interleave"
            and first.given[0][1:2] == (rows,)
            and growing_axes(first.made[0], second.made[0]) == [1]
            for first, second in self._operators()
        )

    def _operators(self) -> Iterator[tuple[Operator, Operator]]:
        return zip(self.call.trace.operators, self.other.trace.operators, strict=True)

    def _is_text_first(self) -> bool:
        """Look at how the block joins its streams."""
        if "JOINT" not in self._lengths:
            return True
        for first, second in self._operators():
            if first.name in ("cat", "concat") and len(first.given) == 2:
                for axis in growing_axes(first.made[0], second.made[0]):
                    if self._kind_of((first.made[0][axis], second.made[0][axis])) == "JOINT":
                        leading = (first.given[0][axis], second.given[0][axis])
                        return leading == self._lengths["TEXT"]
        return True


def _tokens(first: Size, second: Size) -> Lengths:
    return first[1], second[1]


def _token_axes(first: Size, second: Size) -> list[int]:
    """The axes must be consecutive, with nothing beside them but the channels and a batch."""
    axes = growing_axes(first, second)
    are_consecutive = axes == list(range(axes[0], axes[-1] + 1))
    if not are_consecutive or axes[-1] == len(first) - 1 or len(first) - len(axes) > 2:
        raise Obstacle(f"take a stream of shape {tuple(first)}, which is no sequence of tokens")
    return axes
