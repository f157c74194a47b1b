"""A tensor that stands for a block's result until something needs its values."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ... import nested

# A model may ask for these between its blocks without having them run. A dtype is not among them,
# as a block may return another than it took.
_KNOWN_EARLY = {"shape", "size", "ndim", "dim", "device"}


class Deferred(Tensor):
    """What a queued block returns. Any operator on it gets the real result in its place.

    It has no memory of its own, so code that goes round torch's operators fails, and reads nothing.

    Attributes:
        pieces: Each micro-batch's part of the result, once the queue has run.
    """

    pieces: list[Tensor | None]
    _like: Tensor
    _join: Callable[[list[Tensor | None]], Tensor | None]

    @classmethod
    def like(
        cls,
        stream: Tensor,
        pieces: list[Tensor | None],
        join: Callable[[list[Tensor | None]], Tensor | None],
    ) -> "Deferred":
        """The result has the shape of `stream`. `join` must first run what fills `pieces`."""
        deferred = torch.empty(0, device="meta").as_subclass(cls)
        deferred._like = stream._like if isinstance(stream, Deferred) else _without_values(stream)
        deferred.pieces, deferred._join = pieces, join
        return deferred

    @property
    def is_joined(self) -> bool:
        """If it is, the model may have written into the joined tensor, and `pieces` are void."""
        return "joined" in vars(self)

    @cached_property
    def joined(self) -> Tensor | None:
        joined, self.pieces = self._join(self.pieces), []
        return joined

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _KNOWN_EARLY and not args[0].is_joined:
            return func(args[0]._like, *args[1:], **kwargs or {})
        real_args, real_kwargs = resolved([args, kwargs or {}])
        return func(*real_args, **real_kwargs)


def resolved(value: object) -> Any:
    """Return `value` with the real result in place of each `Deferred`."""
    return nested.map_tensors(lambda t: t.joined if isinstance(t, Deferred) else t, value)


def _without_values(stream: Tensor) -> Tensor:
    """A tensor of the same shape and device, which does not keep the stream's memory."""
    return stream.new_empty(()).expand(stream.shape)
