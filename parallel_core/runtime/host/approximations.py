"""Counts the steps of a run in which the workers have really left the exact computation."""

from collections.abc import Sequence

from ...engine.reports import CallStats


class Approximations:
    """An approximate plan may make none: a cache may never skip, or a run end in its warm-up."""

    def __init__(self) -> None:
        self._skipped: set[int] = set()  # Each set has the steps with at least one such call.
        self._computed: set[int] = set()
        self._stale: set[int] = set()
        self._compressed: set[int] = set()

    @property
    def skipped(self) -> frozenset[int]:
        return frozenset(self._skipped)

    def add(self, step: int, ranks: Sequence[CallStats]) -> None:
        for stats in ranks:
            (self._skipped if stats["skipped"] else self._computed).add(step)
            if stats["stale"]:
                self._stale.add(step)
            if stats["compressed"]:
                self._compressed.add(step)

    def sentences(self, steps: int) -> list[str]:
        """`steps` is the number that the run has made."""
        of_all = f"of {steps} step{'' if steps == 1 else 's'}"
        # A step has several calls if its prompts go one by one, or its sampler asks twice.
        whole, partly = len(self._skipped - self._computed), len(self._skipped & self._computed)
        sentences = []
        if whole:
            more = f", and a part of {partly} more" if partly else ""
            sentences.append(f"The feature cache skipped {whole} {of_all}{more}.")
        elif partly:
            sentences.append(f"The feature cache skipped a part of {partly} {of_all}.")
        if self._stale:
            sentences.append(
                f"In {len(self._stale)} {of_all}, each card saw the rest of the picture as it was "
                "a step earlier."
            )
        if self._compressed:
            sentences.append(
                f"In {len(self._compressed)} {of_all}, the cards sent each other compressed values."
            )
        return sentences
