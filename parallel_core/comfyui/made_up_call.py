"""Makes up a call of a model from its file alone, for a command that has no workflow to go by."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product

import comfy.samplers
import torch
from comfy.model_base import BaseModel
from torch import nn

from ..inference.recorder import record
from ..layers.tensor.sharding import width_of
from ..nested import Inputs
from ..planning.meta import RealIndices, is_linear, meta_inputs
from ..policies.policy import block_lists
from .denoiser_arguments import arguments_of
from .inference import own_forward, without_code
from .setup import compute_dtype

# The latent's last axes, by their number. Most models have a table of positions that holds these.
_SIDES = {1: (256,), 2: (64, 96), 3: (5, 64, 96)}
_TEXT_TOKENS = 77


def made_up_call(model: BaseModel) -> Inputs | None:
    """Return the denoiser's arguments for a plain prompt, or None if it needs more than that.

    No file states the widths of the text and of its pooled vector, so they are found by trial.
    """
    denoiser, widths = model.diffusion_model, list(dict.fromkeys(_input_widths(model)))
    for pooled, text in product(widths, widths):
        with suppress(Exception):  # A wrong width may fail in any way.
            inputs = without_code(_call(model, text, pooled))
            with RealIndices():
                recording = record(denoiser, own_forward(denoiser), meta_inputs(inputs))
            if recording.failure is None:
                return inputs
    return None


def _input_widths(model: BaseModel) -> Iterator[int]:
    """Yield the widths that the linears outside the blocks read."""
    denoiser: nn.Module = model.diffusion_model
    inside = {layer for _, members in block_lists(denoiser) for layer in members.modules()}
    for layer in denoiser.modules():
        if is_linear(layer) and layer not in inside:
            yield width_of(layer, 1)


@torch.inference_mode()
def _call(model: BaseModel, text_width: int, pooled_width: int) -> Inputs:
    latent_format, dtype = model.latent_format, compute_dtype(model)
    sides = _SIDES[latent_format.latent_dimensions]
    noise = torch.zeros(1, latent_format.latent_channels, *sides)
    conds = model.extra_conds(
        cross_attn=torch.ones(1, _TEXT_TOKENS, text_width, dtype=dtype),
        pooled_output=torch.ones(1, pooled_width, dtype=dtype),
        noise=noise,
        latent_image=noise,
        device="cpu",
    )
    ready = {name: cond.process_cond(batch_size=1, area=None) for name, cond in conds.items()}
    conditioning = comfy.samplers.cond_cat([ready])
    return arguments_of(model, noise, torch.full((1,), 0.5), conditioning)
