"""Finds out what a step will ask of the denoiser, before ComfyUI batches its prompts."""

from collections.abc import Sequence
from typing import Any

import comfy.samplers

from ...parallel_core.comfyui.loader import seam_of
from ...parallel_core.nested import Inputs
from ...parallel_core.overrides import Overrides


class _Seen(Exception):
    pass


def first_call(
    model: Any, conds: Sequence[Any], x: Any, sigma: Any
) -> tuple[tuple[Any, Inputs], int] | None:
    """The denoiser's arguments for the largest prompt of a step, and the number of prompts.

    No ControlNet, wrapper or patch runs, so nothing else learns of this call.
    """
    each = (comfy.samplers.get_area_and_mult(c, x, sigma) for row in conds for c in row or ())
    if not (parts := [part for part in each if part]):
        return None
    part = max(parts, key=lambda part: part.input_x.numel())

    def spy(*args: Any, **kwargs: Any) -> None:
        raise _Seen(args, kwargs)

    with Overrides() as overrides:
        overrides.set(model.diffusion_model, seam_of(model.diffusion_model), spy)
        try:
            named = comfy.samplers.cond_cat([part.conditioning])
            model._apply_model(part.input_x, sigma, transformer_options={}, **named)
        except _Seen as seen:
            return seen.args, len(parts)
    return None
