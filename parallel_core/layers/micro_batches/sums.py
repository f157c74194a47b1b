"""The sums of tensor parallel, each travelling while the other micro-batches compute."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from torch import Tensor, nn

from ... import coroutines
from ...comm.group import Group
from ...overrides import Overrides


class OverlappedSums:
    """Sums the rows of one rank's network. It keeps nothing between calls."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._holds_back = False
        self._held: Callable[[], object] | None = None  # This starts a sum that is held back.

    def let_modulation_pass(self, overrides: Overrides, columns: Sequence[nn.Module]) -> None:
        """Hold the last micro-batch's sum back until the first reaches one of the `columns`.

        On its way there the first may gather the next block's modulation. Behind a large sum on
        the same link, that small message would stop all compute until the sum had arrived.
        """
        self._holds_back = True
        for layer in columns:
            overrides.set(layer, "forward", partial(self._after_held_sum, layer.forward))

    def all_reduce(self, part: Tensor) -> Tensor:
        coroutine = coroutines.current()
        if coroutine is None:
            return self._group.all_reduce(part)
        self._start_held_sum()
        start = cache(partial(self._group.start_all_reduce, part))
        if self._holds_back and coroutine.is_last:
            self._held = start
        else:
            start()
        try:
            coroutines.give_way()
        finally:
            if self._held is start:
                self._held = None
        return start().wait()

    def _start_held_sum(self) -> None:
        if self._held:
            self._held()

    def _after_held_sum(
        self, forward: Callable[..., Tensor], *args: object, **kwargs: object
    ) -> Tensor:
        self._start_held_sum()
        return forward(*args, **kwargs)
