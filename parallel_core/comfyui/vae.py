"""A worker's copy of a VAE, built by ComfyUI from the host's weights."""

from collections.abc import Callable, Sequence

import comfy.sd
import torch
from torch import Tensor

from ..comm.group import Group
from ..layers.patch.vae import in_bands
from ..policies.policy import is_block


class Decoder:
    """A VAE's decoder, of which each rank runs one band.

    It lives in a worker until the host sends another VAE. Its weights wait in RAM, so between
    decodes it holds nothing on a GPU.
    """

    def __init__(
        self,
        weights: dict[str, Tensor],
        dtype: torch.dtype,
        outline: str,
        advance: Callable[..., None],
    ) -> None:
        """`outline` is `str()` of the host's decoder. Each block calls `advance` before it runs."""
        vae = comfy.sd.VAE(sd=weights, device=torch.device("cpu"), dtype=dtype)
        self._model = vae.first_stage_model
        self._dtype = dtype
        if str(getattr(self._model, "decoder", None)) != outline:
            raise ValueError(
                "ComfyUI builds another decoder from this VAE's weights than its loader did. "
                "Load it with Load VAE, or use the stock VAE Decode."
            )
        self._model.encoder = None
        for layer in self._model.modules():
            if is_block(layer):
                layer.register_forward_pre_hook(advance)

    def decode(
        self, latent: Tensor, heights: Sequence[int], group: Group, device: torch.device
    ) -> Tensor:
        """Return this rank's band of the picture. `heights` are the latent rows of each rank."""
        band = latent.split(list(heights), -2)[group.rank].to(device, self._dtype)
        self._model.to(device)
        try:
            with in_bands(self._model.decoder, group, heights, device):
                return self._model.decode(band).cpu()
        finally:
            self._model.cpu()
