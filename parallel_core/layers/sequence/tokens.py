"""Which tokens of a transformer each rank holds.

Image and text are both shared out, so each token has one owner and enters the softmax once.
"""

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import Enum, auto
from itertools import product
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ... import nested
from ...plan import Parts, split
from ..attention import Kernel

Output = TypeVar("Output")


class Kind(Enum):
    """What a stream of tokens holds."""

    IMAGE = auto()  # This includes reference images, and whatever else is in the same stream.
    TEXT = auto()
    JOINT = auto()  # Image and text are in one sequence.
    SIDE = auto()  # A short stream, such as audio, that every rank holds and computes whole.


IMAGE, TEXT, JOINT, SIDE = Kind


class RangeMask(NamedTuple):
    """The mask of some consecutive queries, for a model that avoids one mask over all of them."""

    queries: range
    mask: Tensor | None  # It broadcasts to `[B, 1, len(queries), all keys]`.


def check_token_count(family: str, tokens: int, degree: int) -> None:
    if tokens < degree:
        raise ValueError(
            f"{family} makes {tokens} tokens of this latent, too few for {degree} ranks. "
            f"Use a degree of at most {tokens}, a larger latent, or tensor parallel."
        )


def check_micro_batch_count(family: str, fewest_tokens: int, count: int) -> None:
    if fewest_tokens < count:
        raise ValueError(
            f"micro_batches is {count}, but {family} leaves a rank only {fewest_tokens} tokens of "
            f"this latent. Use at most {fewest_tokens}, or a larger latent."
        )


class Tokens:
    """The tokens of one pass through a stack of blocks, as one of their owners sees them.

    The owners are the ranks, or else all ranks' micro-batches. Few forwards accept an empty stream.
    So an owner that is left without text holds a stand-in, a copy of the first text token, which
    takes no part in attention.

    Attributes:
        text_of_rank: How many text tokens the model's own forward sees on this rank.
    """

    def __init__(self, image: int, text: int, text_first: bool, parts: Parts, rank: int) -> None:
        self.lengths = {IMAGE: image, TEXT: text, JOINT: image + text}
        self.text_first = text_first
        self._share_out(split(image, parts), split(text, parts), rank)
        self.text_of_rank = len(self._text)

    def _share_out(self, images: list[range], texts: list[range], owner: int) -> None:
        self._images, self._texts, self._owner = images, texts, owner
        self.image = images[owner]
        self.image_counts = [len(span) for span in images]
        self.stand_ins = int(self.lengths[TEXT] > 0 and not texts[owner])
        self._text = range(1) if self.stand_ins else texts[owner]

    def micro_batches(self, count: int, family: str) -> list["Tokens"]:
        """Divide every rank's tokens again, and return the views of this rank's micro-batches."""
        check_micro_batch_count(family, min(self.image_counts), count)
        images, texts = (
            [span[part.start : part.stop] for span in spans for part in split(len(span), count)]
            for spans in (self._images, self._texts)
        )
        views = [copy.copy(self) for _ in range(count)]
        for index, view in enumerate(views):
            view._share_out(images, texts, self._owner * count + index)
        return views

    def within_rank(self, count: int) -> list["Tokens"]:
        """Return the same micro-batches, as if the tokens that this rank holds were all."""
        sizes = len(self.image), len(self._text)
        return [Tokens(*sizes, self.text_first, count, index) for index in range(count)]

    def without_stand_in(self, held: Tensor, kind: Kind) -> Tensor:
        """Of the `[B, tokens, channels]` that are held here, return those that are owned."""
        count = sum(map(len, self.owned(kind)[self._owner]))
        return held[:, held.shape[1] - count :] if self.text_first else held[:, :count]

    def owned(self, kind: Kind) -> list[list[range]]:
        """Return, for each rank, the positions of its tokens in the whole stream."""
        return [self._spans(kind, *pair) for pair in zip(self._images, self._texts, strict=True)]

    def held(self, kind: Kind) -> list[range]:
        """Return the positions of this rank's tokens, including a stand-in."""
        return self._spans(kind, self.image, self._text)

    def cut(self, whole: Tensor, kind: Kind, dim: int) -> Tensor:
        """Return the entries of `whole`, along `dim`, for the tokens that this rank holds."""
        if whole.shape[dim] != self.lengths[kind]:
            raise ValueError(
                f"A block got a tensor of shape {tuple(whole.shape)}, where its policy expects "
                f"{self.lengths[kind]} tokens along axis {dim}. Use tensor parallel."
            )
        return select(whole, dim, self.held(kind))

    def position(self, kind: Kind, whole: int) -> int:
        """Return where a boundary in the whole stream falls in this rank's part."""
        return sum(min(max(whole - span.start, 0), len(span)) for span in self.held(kind))

    def _spans(self, kind: Kind, image: range, text: range) -> list[range]:
        if kind is not JOINT:
            return [image if kind is IMAGE else text]
        first, second, leading = (text, image, TEXT) if self.text_first else (image, text, IMAGE)
        start = self.lengths[leading]
        return [span for span in (first, range(start + second.start, start + second.stop)) if span]


def select(tensor: Tensor, dim: int, spans: Iterable[range]) -> Tensor:
    """Join some spans of `tensor` into a copy, so that the whole tensor can be freed.

    `index_select` would upload its indices, which a CUDA graph cannot hold.
    """
    return torch.cat([tensor.narrow(dim, span.start, len(span)) for span in spans], dim)


def _view_of(tensor: Tensor, dim: int, spans: Sequence[range]) -> Tensor:
    """As `select`, but one span takes no copy."""
    if len(spans) == 1:
        return tensor.narrow(dim, spans[0].start, len(spans[0]))
    return select(tensor, dim, spans)


def _coalesced(spans: Iterable[range]) -> list[range]:
    """Join each span to the one before, if it begins where that one ends."""
    joined: list[range] = []
    for span in spans:
        start = joined.pop().start if joined and joined[-1].stop == span.start else span.start
        joined.append(range(start, span.stop))
    return joined


class TokenLayout:
    """Which rank owns each token of one attention, and the mask between any two ranges of ranks.

    Tokens that have been gathered lie by rank, which is not the unsplit model's order if there is
    text. A layout lasts for one pass through a stack, whose layers all share it. Under
    micro-batches, each of those counts as a rank here.
    """

    def __init__(
        self,
        spans: Sequence[Sequence[range]],
        mask: Tensor | None,
        range_masks: Sequence[RangeMask] = (),
    ) -> None:
        """`range_masks` stand in for `mask`. They need ranks that each own one span, in order."""
        self._range_masks = range_masks
        self.counts = [sum(map(len, own)) for own in spans]
        self._spans, self._whole_mask = spans, mask
        self._masks: dict[Hashable, Tensor] = {}  # Every layer asks for the same masks.
        if mask is not None and mask.shape[3] != sum(self.counts):
            raise ValueError(
                f"An attention mask of shape {tuple(mask.shape)} does not cover the "
                f"{sum(self.counts)} tokens of this call. Leave it out, or use tensor parallel."
            )

    def count(self, ranks: range) -> int:
        return sum(self.counts[ranks.start : ranks.stop])

    def merged(self, count: int) -> "TokenLayout":
        """Return the layout in which each `count` consecutive owners are one."""
        starts = range(0, len(self._spans), count)
        spans = [self._spans_in_order(range(start, start + count)) for start in starts]
        return TokenLayout(spans, self._whole_mask, self._range_masks)

    def within(self, ranks: range) -> "TokenLayout":
        """Return the layout of some owners' tokens, as if there were no others and no mask."""
        spans = self._spans_in_order(ranks)

        def moved(span: range) -> range:
            start = sum(len(other) for other in spans if other.start < span.start)
            return range(start, start + len(span))

        return TokenLayout([list(map(moved, self._spans[rank])) for rank in ranks], None)

    def _spans_in_order(self, ranks: range) -> list[range]:
        return sorted((span for rank in ranks for span in self._spans[rank]), key=lambda s: s.start)

    def mask(
        self, queries: Sequence[int], keys: Sequence[int], heads: range | None = None
    ) -> Tensor | None:
        """Return the mask between the tokens of some ranks and those of others."""
        if self._whole_mask is None:
            return None
        queries, keys = tuple(queries), tuple(keys)
        if (queries, keys) not in self._masks:
            mask = self._whole_mask
            mask = self.by_rank(mask, 2, queries) if mask.shape[2] > 1 else mask
            self._masks[queries, keys] = self.by_rank(mask, 3, keys)
        mask = self._masks[queries, keys]
        return mask[:, heads.start : heads.stop] if heads and mask.shape[1] > 1 else mask

    def with_range_masks(
        self,
        kernel: Callable[[Tensor, Tensor, Tensor, Tensor | None], Output],
        queries: Sequence[int],
        keys: Sequence[int],
    ) -> Callable[[Tensor, Tensor, Tensor, Tensor | None], Output]:
        """Wrap a `kernel` between some ranks and others, to run it once for each range mask."""
        if not self._range_masks:
            return kernel
        held, key_spans = (
            _coalesced(span for rank in ranks for span in self._spans[rank])
            for ranks in (queries, keys)
        )

        def by_range(query: Tensor, key: Tensor, value: Tensor, _: Tensor | None) -> Output:
            outputs, done = [], 0
            for own, (span, mask) in product(held, self._range_masks):
                start, stop = max(span.start, own.start), min(span.stop, own.stop)
                if start >= stop:
                    continue
                if mask is not None:
                    if mask.shape[2] > 1:
                        mask = mask.narrow(2, start - span.start, stop - start)
                    mask = _view_of(mask, 3, key_spans)
                outputs.append(kernel(query.narrow(1, done, stop - start), key, value, mask))
                done += stop - start
            columns = zip(*map(nested.tensors, outputs), strict=True)
            joined = (torch.cat(column, 1) for column in columns)
            return nested.unflatten(nested.tree_spec(outputs[0]), joined)

        return by_range

    def with_keys_in_order(self, kernel: Kernel) -> Kernel:
        """Wrap `kernel`, so that it gets all ranks' keys in the order of the unsplit model."""

        def ordered(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
            mask = None if mask is None else self.in_order(mask, 3)
            return kernel(query, self.in_order(key, 1), self.in_order(value, 1), mask)

        return ordered

    def by_rank(self, in_order: Tensor, dim: int, ranks: Sequence[int]) -> Tensor:
        """From tokens in the unsplit model's order, take those of `ranks`, rank by rank."""
        return select(in_order, dim, (span for rank in ranks for span in self._spans[rank]))

    def in_order(self, by_rank: Tensor, dim: int) -> Tensor:
        """Put all ranks' tokens into the order of the unsplit model."""
        spans = [span for own in self._spans for span in own]
        pieces = zip(spans, by_rank.split([len(span) for span in spans], dim), strict=True)
        return torch.cat([piece for _, piece in sorted(pieces, key=lambda p: p[0].start)], dim)
