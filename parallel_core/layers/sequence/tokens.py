"""Which tokens of a transformer each rank holds.

Image and text are both shared out, so each token has one owner and enters the softmax once.
"""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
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


class Tokens:
    """The tokens of one pass through a stack of blocks, as one rank sees them.

    Few forwards accept an empty stream. So a rank that is left without text holds a stand-in,
    a copy of the first text token, which takes no part in attention.
    """

    def __init__(self, image: int, text: int, text_first: bool, parts: Parts, rank: int) -> None:
        self.lengths = {IMAGE: image, TEXT: text, JOINT: image + text}
        self.text_first = text_first
        self._images, self._texts = split(image, parts), split(text, parts)
        self.image = self._images[rank]
        self.image_counts = [len(span) for span in self._images]
        self.stand_ins = int(text > 0 and not self._texts[rank])
        self._text = range(1) if self.stand_ins else self._texts[rank]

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


class TokenLayout:
    """Which rank owns each token of one attention, and the mask between any two ranges of ranks.

    Tokens that have been gathered lie by rank, which is not the unsplit model's order if there is
    text. A layout lasts for one pass through a stack, whose layers all share it.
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
        self._masks: dict[tuple[range, range], Tensor] = {}  # Every layer asks for the same masks.
        if mask is not None and mask.shape[3] != sum(self.counts):
            raise ValueError(
                f"An attention mask of shape {tuple(mask.shape)} does not cover the "
                f"{sum(self.counts)} tokens of this call. Leave it out, or use tensor parallel."
            )

    def count(self, ranks: range) -> int:
        return sum(self.counts[ranks.start : ranks.stop])

    def mask(self, queries: range, keys: range, heads: range | None = None) -> Tensor | None:
        """Return the mask between the tokens of two ranges of ranks."""
        if self._whole_mask is None:
            return None
        if (queries, keys) not in self._masks:
            mask = self._whole_mask
            mask = self.by_rank(mask, 2, queries) if mask.shape[2] > 1 else mask
            self._masks[queries, keys] = self.by_rank(mask, 3, keys)
        mask = self._masks[queries, keys]
        return mask[:, heads.start : heads.stop] if heads and mask.shape[1] > 1 else mask

    def with_range_masks(
        self,
        kernel: Callable[[Tensor, Tensor, Tensor, Tensor | None], Output],
        queries: range,
        keys: range,
    ) -> Callable[[Tensor, Tensor, Tensor, Tensor | None], Output]:
        """Wrap a `kernel` between two ranges of ranks, so that it runs once for each range mask."""
        if not self._range_masks:
            return kernel
        first, first_key = (self.count(range(ranks.start)) for ranks in (queries, keys))

        def by_range(query: Tensor, key: Tensor, value: Tensor, _: Tensor | None) -> Output:
            outputs = []
            for span, mask in self._range_masks:
                start, stop = max(span.start, first), min(span.stop, first + query.shape[1])
                if start >= stop:
                    continue
                if mask is not None:
                    mask = mask.narrow(3, first_key, key.shape[1])
                    if mask.shape[2] > 1:
                        mask = mask.narrow(2, start - span.start, stop - start)
                outputs.append(kernel(query[:, start - first : stop - first], key, value, mask))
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

    def by_rank(self, in_order: Tensor, dim: int, ranks: range) -> Tensor:
        """From tokens in the unsplit model's order, take those of `ranks`, rank by rank."""
        return select(in_order, dim, (span for rank in ranks for span in self._spans[rank]))

    def in_order(self, by_rank: Tensor, dim: int) -> Tensor:
        """Put all ranks' tokens into the order of the unsplit model."""
        spans = [span for own in self._spans for span in own]
        pieces = zip(spans, by_rank.split([len(span) for span in spans], dim), strict=True)
        return torch.cat([piece for _, piece in sorted(pieces, key=lambda p: p[0].start)], dim)
