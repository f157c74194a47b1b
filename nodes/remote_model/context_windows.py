"""Tells the workers' caches which frames a context window holds, if the windows move."""

from dataclasses import dataclass
from typing import Any

from ...parallel_core import nested
from ...parallel_core.caching.frames import warn_not_by_frame
from ...parallel_core.layers.branch_state import WindowFrames
from ...parallel_core.nested import Inputs
from ...parallel_core.plan import Plan
from .comfy_types import Options

# Under these schedules a window is the same at every step, and so keeps a cache of its own.
_STATIC_SCHEDULES = ("standard_static", "batched")
_FRAMES_AXIS = 2


@dataclass
class MovingWindows:
    """A run's context windows, where they move from step to step. It lives in the host."""

    # At each of these positions ComfyUI puts the video's frame of that number, in every window.
    retained: tuple[int, ...]
    _has_warned: bool = False

    @staticmethod
    def of(model_options: Options, plan: Plan) -> "MovingWindows | None":
        """Return None unless the run has such windows, and a cache that can follow them."""
        handler = model_options.get("context_handler")
        schedule = getattr(getattr(handler, "context_schedule", None), "name", None)
        if plan.cache == "none" or schedule in (None, *_STATIC_SCHEDULES):
            return None
        if getattr(handler, "dim", None) != _FRAMES_AXIS:
            warn_not_by_frame("they do not run along a video's frames")
        elif plan.cache == "taylorseer" and plan.cache_per_block:
            warn_not_by_frame("per_block is on")
        else:
            return MovingWindows(tuple(getattr(handler, "latent_retain_index_list", ())))
        return None

    def frames_in(self, inputs: Inputs) -> tuple[WindowFrames, ...]:
        """Return the frames of the call's video and then of its audio, or () if it is no window."""
        window = (inputs.get("transformer_options") or {}).get("context_window")
        if window is None:
            return ()
        video = list(_weighted_frames(window))
        # ComfyUI puts the frame before the window first, and throws its output away.
        if (anchor := getattr(window, "causal_anchor_index", None)) is not None:
            video.insert(0, (int(anchor), 0.0))
        for index in self.retained:
            if video[index][0] != index:
                video[index] = (index, 0.0)
        # LTX appends the guides that fall into the window. Negative numbers tell them from frames.
        video += [(-1 - int(guide), 1.0) for guide in getattr(window, "guide_frames_indices", ())]
        if len(video) != nested.tensors(inputs)[0].shape[_FRAMES_AXIS]:
            if not self._has_warned:
                warn_not_by_frame("a call has other frames than its window")
            self._has_warned = True
            return ()
        others = getattr(window, "modality_windows", None) or {}
        return (tuple(video), *map(_weighted_frames, others.values()))


def _weighted_frames(window: Any) -> WindowFrames:
    """Weigh a frame by its distance from the window's nearer end, as pyramid fusion does."""
    frames = window.index_list
    return tuple((int(f), float(min(i + 1, len(frames) - i))) for i, f in enumerate(frames))
