"""Takes one prompt through ComfyUI as far as the denoiser, to see the arguments that it gets."""

from comfy.model_base import BaseModel
from torch import Tensor

from .. import nested
from ..nested import Inputs
from ..overrides import Overrides
from .loader import seam_of


class _Captured(Exception):
    """Ends a call as it enters the denoiser, and carries its positional and named arguments."""


def arguments_of(model: BaseModel, x: Tensor, sigma: Tensor, conditioning: Inputs) -> Inputs:
    """Return the denoiser's arguments by name, which are empty if ComfyUI never calls it.

    No ControlNet, wrapper or model patch runs, so no other node learns of this call.
    """

    def capture(*args: object, **kwargs: object) -> None:
        raise _Captured(args, kwargs)

    denoiser, seam = model.diffusion_model, seam_of(model.diffusion_model)
    with Overrides() as overrides:
        overrides.set(denoiser, seam, capture)
        try:
            model._apply_model(x, sigma, transformer_options={}, **conditioning)
        except _Captured as captured:
            return nested.name_arguments(nested.signature_of(denoiser, seam), *captured.args)
    return {}
