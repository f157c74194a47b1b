"""Keeps a cache's history by frame, for context windows that move from step to step. Approximate.

A window that has moved never ran before, but each of its frames did, in one or two other windows.
So before a call its `FeatureCache` is filled from its frames' histories, and afterwards it is
emptied into them. The passes through the model, and so their CUDA graphs, are the usual ones.

A rank's part of a window is a range of its tokens, and as the window moves, a frame's tokens
change ranks. So each rank keeps the same positions of every frame, and an all-gather of one
tensor goes each way. A computed call has hundreds of such transfers.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..comm.mesh import Mesh
from ..layers.branch_state import Signature, StepInfo
from ..plan import Parts, split
from .predictor import REFERENCE, SIGNAL, FeatureCache, lagrange_coefficients

log = logging.getLogger("distri")


@dataclass
class _Frame:
    """One frame's history under one prompt. Its tensors are `[B, this rank's positions, width]`.

    Windows overlap, so several calls at one sigma may have this frame. They all read the history
    of earlier sigmas, and what they leave is averaged in `new` until the sigma changes.
    """

    step: int
    computed: list[float] = field(default_factory=list)  # As in `FeatureCache`.
    skipped: int = 0
    drift: list[float] = field(default_factory=list)
    kept: dict[Hashable, list[Tensor]] = field(default_factory=dict)  # The newest come first.
    new: dict[Hashable, tuple[Tensor, float]] = field(default_factory=dict)  # With their weights.
    # For each call at this sigma: its drift if it was skipped, and otherwise None.
    outcomes: list[list[float] | None] = field(default_factory=list)

    def add(self, name: Hashable, tensor: Tensor, weight: float) -> None:
        if name not in self.new:
            self.new[name] = (tensor.clone(), weight)
        else:
            mean, total = self.new[name]
            self.new[name] = (mean.lerp_(tensor, weight / (total + weight)), total + weight)

    def end_sigma(self, step: int, position: float, order: int) -> None:
        for name, (tensor, _) in self.new.items():
            self.kept[name] = [tensor, *self.kept.get(name, [])[:order]]
        if None in self.outcomes:
            self.computed, self.skipped, self.drift = [position, *self.computed[:order]], 0, []
        else:
            self.skipped, self.drift = self.skipped + 1, _largest(filter(None, self.outcomes))
        self.step, self.new, self.outcomes = step, {}, []

    def predict(self, name: Hashable, position: float) -> Tensor:
        terms = zip(self.kept[name], lagrange_coefficients(self.computed, position), strict=True)
        total = torch.stack([feature.float() * factor for feature, factor in terms]).sum(0)
        dtype = self.kept[name][0].dtype
        return total.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


@dataclass(frozen=True)
class _Window:
    """One call's cache, and the histories that it is filled from."""

    cache: FeatureCache
    key: Hashable  # This is the same for all windows that share frames.
    # For the video and then each side stream: each position's frame, and its weight there.
    streams: list[list[tuple[_Frame, float]]]
    tokens_per_frame: int


class FrameHistories:
    """The histories of a run's frames on one rank, and one cache for each shape of window.

    A rank's `Decider` has one. The caches last from run to run, as CUDA graphs hold their buffers.
    """

    def __init__(
        self,
        mesh: Mesh,
        ratios: Parts,
        order: int,
        count_tokens: Callable[[Sequence[int]], int],
        is_signal_by_token: bool,
    ) -> None:
        """`ratios` divide the tokens among the ranks. `count_tokens` takes a latent's shape."""
        self._mesh, self._ratios, self._order = mesh, ratios, order
        self._count_tokens, self._is_signal_by_token = count_tokens, is_signal_by_token
        self._caches: dict[Signature, FeatureCache] = {}
        self._used: set[Signature] = set()  # These have had a call in this run.
        self._last: StepInfo | None = None
        self._window: _Window | None = None  # This is the last call's, until its cache is emptied.
        self._frames: dict[Hashable, _Frame] = {}
        self._repeats: Counter[Hashable] = Counter()
        # A signal that is not by token, as a time embedding, is the same in every window.
        self._signals: dict[Hashable, Tensor] = {}
        self._new_signals: dict[Hashable, Tensor] = {}
        self._has_given_up = False

    def cache_for(self, step_info: StepInfo, signature: Signature) -> FeatureCache | None:
        """Return a cache with this window's history, or None if that cannot be kept by frame.

        All ranks must call this before each call, since it also stores what the last one left.
        """
        self._advance(step_info)
        if not step_info.frames or self._has_given_up:
            return None
        shape = signature[0][0]
        one_frame = (*shape[:2], 1, *shape[3:])
        # Tiles and two-call samplers evaluate one window several times at one sigma.
        self._repeats[step_info.branch, signature] += 1
        key = (step_info.prompts, one_frame, self._repeats[step_info.branch, signature])
        streams = [
            [
                (self._frames.setdefault((key, stream, frame), _Frame(step_info.step)), weight)
                for frame, weight in positions
            ]
            for stream, positions in enumerate(step_info.frames)
        ]
        if signature not in self._caches:
            self._caches[signature] = FeatureCache(signature, order=0)
        cache = self._caches[signature]
        self._window = window = _Window(cache, key, streams, self._count_tokens(one_frame))
        cache.restart()
        # Only a computed call makes the cache's buffers. So that every run goes alike, the first
        # call of each shape is computed even if an earlier run has made them.
        if signature in self._used:
            self._fill(window)
        self._used.add(signature)
        return cache

    def predict(self, position: float) -> None:
        """Put each frame's predicted features into the cache of a call that will be skipped."""
        window = self._window
        assert window
        for name in window.cache.newest():
            frames = window.streams[_stream_of(name)]
            predicted = [frame.predict(name, position) for frame, _ in frames]
            window.cache.record(name, self._as_tokens(window, name, predicted))

    def _advance(self, step_info: StepInfo) -> None:
        last, window, self._last, self._window = self._last, self._window, step_info, None
        if last is None or last.run != step_info.run:
            self._begin_run()
            return
        if window:
            self._empty(window)
        if (last.step, last.time) == (step_info.step, step_info.time):
            return
        self._repeats.clear()
        self._signals, self._new_signals = self._signals | self._new_signals, {}
        for key, frame in list(self._frames.items()):
            if frame.outcomes:
                frame.end_sigma(last.step, last.step + last.between, self._order)
            if not 0 <= step_info.step - frame.step <= 1:
                del self._frames[key]

    def _begin_run(self) -> None:
        for signature in self._caches.keys() - self._used:
            self._caches.pop(signature).retired = True
        self._used, self._frames, self._repeats = set(), {}, Counter()
        self._signals, self._new_signals, self._has_given_up = {}, {}, False

    def _fill(self, window: _Window) -> None:
        """Give the cache what the decision needs. It stays empty if any frame lacks a history."""
        cache, frames = window.cache, [frame for row in window.streams for frame, _ in row]
        if not all(frame.computed for frame in frames):
            return
        for name, buffer in cache.compared().items():
            if self._is_by_token(name):
                earlier = [frame.kept[name][0] for frame, _ in window.streams[0]]
                buffer.copy_(self._as_tokens(window, name, earlier))
            elif self._signals[window.key].shape == buffer.shape:
                buffer.copy_(self._signals[window.key])
            else:
                return
        # The frame that has waited longest decides for the window.
        cache.computed = [min(frame.computed[0] for frame in frames)]
        cache.skipped = max(frame.skipped for frame in frames)
        cache.drift = _largest(frame.drift for frame in frames if frame.drift)

    def _empty(self, window: _Window) -> None:
        """Store what the window's call has left in its cache."""
        cache, tensors = window.cache, window.cache.compared()
        if cache.skipped:
            tensors.pop(REFERENCE, None)  # It is still that of the last computed calls.
        else:
            tensors |= cache.newest()
        if SIGNAL in tensors and not self._is_signal_by_token:
            self._new_signals[window.key] = tensors.pop(SIGNAL).clone()
        are_frames = all(self._holds_only_frames(window, *entry) for entry in tensors.items())
        if not self._mesh.cpu_group.all_true(are_frames):
            self._has_given_up, self._frames = True, {}
            warn_not_by_frame("this model has tokens beside those of the window's frames")
            return
        for name, tensor in tensors.items():
            positions = window.streams[_stream_of(name)]
            parts = self._as_frames(window, name, tensor)
            for (frame, weight), part in zip(positions, parts, strict=True):
                if weight:
                    frame.add(name, part, weight)
        for frame, weight in (position for row in window.streams for position in row):
            if weight:
                frame.outcomes.append(cache.drift if cache.skipped else None)

    def _is_by_token(self, name: Hashable) -> bool:
        return name != SIGNAL or self._is_signal_by_token

    def _holds_only_frames(self, window: _Window, name: Hashable, tensor: Tensor) -> bool:
        if stream := _stream_of(name):
            return stream < len(window.streams) and tensor.shape[1] == len(window.streams[stream])
        return tensor.shape[1] == len(self._tokens(window)[self._mesh.tokens.rank])

    def _tokens(self, window: _Window) -> list[range]:
        """Each rank's tokens of the window."""
        return split(len(window.streams[0]) * window.tokens_per_frame, self._ratios)

    def _as_frames(self, window: _Window, name: Hashable, tokens: Tensor) -> Sequence[Tensor]:
        """Turn this rank's `[B, tokens, width]` into its positions of each frame."""
        if _stream_of(name):  # A side stream is whole on every rank, and has a token a frame.
            return tokens.split(1, 1)
        group = self._mesh.tokens
        whole = group.gather(tokens, 1, [len(span) for span in self._tokens(window)])
        own = split(window.tokens_per_frame, self._ratios)[group.rank]
        return [frame[:, own.start : own.stop] for frame in whole.split(window.tokens_per_frame, 1)]

    def _as_tokens(self, window: _Window, name: Hashable, frames: list[Tensor]) -> Tensor:
        """The inverse of `_as_frames`."""
        if _stream_of(name):
            return torch.cat(frames, 1)
        group = self._mesh.tokens
        sizes = [len(span) for span in split(window.tokens_per_frame, self._ratios)]
        own = self._tokens(window)[group.rank]
        return group.gather(torch.stack(frames, 1), 2, sizes).flatten(1, 2)[:, own.start : own.stop]


def warn_not_by_frame(reason: str) -> None:
    log.warning(
        "Distri: the cache can skip only those context windows that stay where they were, since "
        "%s. Use a static schedule for the windows.",
        reason,
    )


def _stream_of(name: Hashable) -> int:
    """A stack's features are named by its last block and their stream. All else is the video's."""
    return name[1] if isinstance(name, tuple) else 0


def _largest(drifts: Iterable[list[float]]) -> list[float]:
    """Return each sample's largest drift."""
    return [max(sample) for sample in zip(*drifts, strict=True)]
