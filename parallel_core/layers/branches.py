"""Decides which calls may use stale data, and whose."""

import math
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from .exchange import History, Signature, Turn

# Histories outlive their run, because CUDA graphs hold their addresses. Spare ones are bounded
# by their latents' size, on which all ranks agree. This much is about 1 GB for SDXL.
_SPARE_LATENT_VALUES = 160_000


class Place(NamedTuple):
    """Where a call stands in a sampling run."""

    run: int
    step: int
    time: float  # sigma or timestep; a step can have several
    branch: Hashable  # what tells cond from uncond


class Branches:
    """Gives a call the history of the same branch, in the same run, at most one step old.

    It depends on the sequence of calls alone, so all ranks decide alike without talking.
    """

    def __init__(self, warmup_steps: int) -> None:
        self._warmup_steps = warmup_steps
        self._previous: Place | None = None
        self._repeats: Counter[Hashable] = Counter()
        self._live: dict[Hashable, tuple[History, Place]] = {}
        self._spare: list[History] = []

    def turn(self, place: Place, shape: tuple[int, ...], dtype: Hashable = None) -> Turn:
        """The latent's shape and dtype fix the layout of a history."""
        signature = (shape, dtype)
        if self._previous is None or place[:3] != self._previous[:3]:
            self._repeats.clear()
        self._previous = place
        # Tiles and two-call samplers evaluate one branch several times at one time.
        self._repeats[place.branch, signature] += 1
        repeat = self._repeats[place.branch, signature]
        key = (place.branch, signature, repeat)
        # At a run's first step, a repeat may as well be the start of another run.
        restarted = place.step == 0 and repeat > 1

        for other, (history, last) in list(self._live.items()):
            if restarted or last.run != place.run or not 0 <= place.step - last.step <= 1:
                self._spare.append(history)
                del self._live[other]
        if restarted or place.step < self._warmup_steps:
            return Turn()
        known = key in self._live
        history = self._live[key][0] if known else self._claim(signature)
        self._live[key] = (history, place)
        return Turn(history, stale=known and place.step > self._warmup_steps)

    def _claim(self, signature: Signature) -> History:
        for history in self._spare:
            if history.signature == signature:
                self._spare.remove(history)
                return history
        while sum(math.prod(spare.signature[0]) for spare in self._spare) > _SPARE_LATENT_VALUES:
            self._spare.pop(0).retired = True
        return History(signature)
