"""A worker's copy of a VAE, built by ComfyUI from the host's weights."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import comfy.sd
import torch
from torch import Tensor, nn

from ..comm.group import Group
from ..layers.patch.vae import in_bands
from ..policies.comfy_vae import SETTINGS, decodes_in_tiles
from ..policies.policy import is_block
from .vae_tiles import decode_in_tiles


def metadata_of(model: Any) -> dict[str, str]:
    """Return what ComfyUI needs besides the weights to build this VAE again, as LTX's files do."""
    config = getattr(model, "config", None)
    return {"config": json.dumps({"vae": config})} if isinstance(config, dict) else {}


def outline_of(model: Any) -> str:
    """Describe a VAE's decoder, so that the host's and a worker's can be compared."""
    decoder = getattr(model, "decoder", None)
    settings = [getattr(part, name, None) for part in (model, decoder) for name in SETTINGS]
    # A quantised layer prints like any other, and only its weight's class tells.
    classes = {type(w).__name__ for w in decoder.parameters()} if decoder is not None else set()
    return f"{decoder} {settings} {sorted(classes)}"


def rebuilt(weights: dict[str, Tensor], metadata: dict[str, str], dtype: torch.dtype) -> Any:
    """Return the VAE that ComfyUI builds from `weights`, or None if they do not fit it."""
    try:
        vae = comfy.sd.VAE(sd=weights, device=torch.device("cpu"), dtype=dtype, metadata=metadata)
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        return None
    return vae.first_stage_model


class Decoder:
    """A VAE's decoder, of which each rank runs one band, or some of the tiles.

    It lives in a worker until the host sends another VAE. Its weights wait in RAM, so between
    decodes it holds nothing on a GPU.
    """

    def __init__(self, model: Any, dtype: torch.dtype, advance: Callable[..., None]) -> None:
        """`model` is ComfyUI's `first_stage_model`. Each block calls `advance` before it runs."""
        self._model, self._dtype = model, dtype
        model.encoder = None
        for layer in model.modules():
            if is_block(layer):
                layer.register_forward_pre_hook(advance)

    def decode(
        self, latent: Tensor, heights: Sequence[int], seed: int, group: Group, device: torch.device
    ) -> Tensor | None:
        """Return this rank's band of the picture. `heights` are the latent rows of each rank.

        A VAE that decodes in tiles gives the first rank the whole picture, and the others None.
        `seed` is for the noise that some decoders add.
        """
        model = self._model
        in_ram = [(w, w.data) for w in model.parameters() if type(w) is nn.Parameter]
        try:
            model.to(device)
            if decodes_in_tiles(model):
                picture = decode_in_tiles(model, latent.to(device, self._dtype), group)
                return None if picture is None else picture.cpu()
            band = latent.split(list(heights), -2)[group.rank].to(device, self._dtype)
            torch.manual_seed(seed)
            with in_bands(model.decoder, group, heights, device):
                return model.decode(band).cpu()
        finally:
            for weight, values in in_ram:  # They have not changed, so they need no copy back.
                weight.data = values
            model.cpu()
