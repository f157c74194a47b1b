"""Parallel VAE Decode."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from weakref import WeakKeyDictionary

import comfy.model_management
import comfy.utils
import torch
from comfy.sd import VAE
from nodes import VAEDecode  # This is ComfyUI's own nodes.py.

from ..parallel_core.hardware.devices import is_cpu, need_other_workers
from ..parallel_core.hardware.memory import gigabytes
from ..parallel_core.hardware.selection import choose_devices, name_of, parse_devices, visible_gpus
from ..parallel_core.plan import Plan, split
from ..parallel_core.policies.comfy_vae import unknown_part
from .remote_model import refusals
from .remote_model.comfy_types import Latent
from .remote_model.dtypes import common_vae_dtype
from .remote_model.host import HostServices, current_host
from .set_nodes import NODE_ID, check_degree, degree_input

_USE_STOCK = "Use the stock VAE Decode, or VAE Decode (Tiled)."
# The workers keep a decoder between prompts, and know it by the id that it gets here.
_vae_ids: WeakKeyDictionary[torch.nn.Module, int] = WeakKeyDictionary()
_new_ids = itertools.count()

log = logging.getLogger("distri")


class DistriVAEDecode:
    CATEGORY = "Distri"
    DESCRIPTION = (
        "Decodes a band of the picture on each card, in a share of the memory. Exact, with no "
        "seams. For the VAEs of SD, SDXL, SD3, Flux, HunyuanVideo 1 and Wan."
    )
    RETURN_TYPES = ("IMAGE",)
    OUTPUT_TOOLTIPS = ("The same as VAE Decode gives.",)
    FUNCTION = "decode"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, object]:
        devices = "auto takes the sampler's workers first. Or a list, such as: cuda:1, cuda:2"
        return {
            "required": {
                "samples": ("LATENT", {"tooltip": "The latent of an image or a video."}),
                "vae": ("VAE", {"tooltip": "From any of ComfyUI's loaders."}),
                "degree": degree_input("Bands that the picture is cut into, each with its worker."),
            },
            "optional": {"devices": ("STRING", {"default": "auto", "tooltip": devices})},
            **NODE_ID,
        }

    def decode(
        self,
        samples: Latent,
        vae: VAE,
        degree: int,
        devices: str = "auto",
        node_id: str | None = None,
    ) -> tuple[torch.Tensor]:
        host = current_host()
        with host.session.status.noting_errors():
            _check_vae(vae)
            chosen = _devices(host, parse_devices(devices), check_degree(degree), vae.device)
            bands = f"{degree} bands" if degree > 1 else f"{degree} band"
            host.comfy.show_plan([node_id], f"{bands} on {', '.join(chosen)}")
            # The stock node still unpacks the latent and reshapes a video's frames.
            in_bands = SimpleNamespace(decode=lambda latent: _decode(host, vae, latent, chosen))
            return VAEDecode().decode(in_bands, samples)


def _check_vae(vae: VAE) -> None:
    """Refuse a VAE that the workers could not rebuild from its weights, or cut into bands."""
    if not isinstance(vae, VAE) or type(vae).decode is not VAE.decode:
        raise ValueError(f"This VAE is another pack's {type(vae).__name__}. {_USE_STOCK}")
    vae.throw_exception_if_invalid()
    model = vae.first_stage_model
    if part := unknown_part(model):
        raise ValueError(f"Parallel VAE Decode has no policy for {part}. {_USE_STOCK}")
    replaced = "decode" in vars(vae) or "decode" in vars(model)
    patched = vae.patcher.patches or vae.patcher.object_patches
    # The convolutions' padding is checked above. Some layers around them have a mode of their own.
    altered = any("padding_mode" not in change for change in refusals.alterations(model.decoder))
    if replaced or patched or altered:
        raise ValueError(f"A node has changed this VAE, as the workers' would not be. {_USE_STOCK}")


def _devices(
    host: HostServices, listed: tuple[str, ...], degree: int, vae_device: torch.device
) -> tuple[str, ...]:
    """One device for each band. The sampler's workers come first, so that none need restart."""
    gpus, running = visible_gpus(), host.session.devices
    if not listed and vae_device.type == "cuda" and running and not is_cpu(running[0]):
        others = [f"cuda:{index}" for index in range(len(gpus)) if f"cuda:{index}" not in running]
        if len(running) + len(others) >= degree:
            listed = (*running, *others)
    chosen = choose_devices(
        listed, Plan(patch=degree, patch_mode="sync"), vae_device, gpus, host.joined_devices()
    )
    chosen = tuple(sorted(chosen, key=(*running, *chosen).index))
    if need_other_workers(running, chosen):
        log.warning(
            "Distri: decoding on other devices than the sampler's starts both anew each time"
        )
    return chosen


def _decode(
    host: HostServices, vae: VAE, latent: torch.Tensor, devices: tuple[str, ...]
) -> torch.Tensor:
    if vae.latent_dim == 2 and latent.ndim == 5:
        latent = latent[:, :, 0]
    _check_latent(vae, latent.shape, len(devices))
    model, dtype = vae.first_stage_model, common_vae_dtype(vae, devices)
    heights = _band_heights(host, latent.shape[-2], devices)
    unsplit_bytes = vae.memory_used_decode(latent.shape, dtype)
    needs = [
        unsplit_bytes * height / sum(heights) + comfy.model_management.module_size(model)
        for height in heights
    ]
    name = (_vae_ids.setdefault(model, next(_new_ids)), dtype)
    pixels_dtype = getattr(vae, "vae_output_dtype", lambda: torch.float32)()
    bar, pictures = comfy.utils.ProgressBar(len(latent)), None
    with (
        _explaining_out_of_memory(max(needs)),
        host.session.auxiliary(devices, "decoding", needs=needs) as workers,
    ):
        if not workers.have_decoder(name):
            weights, outline = dict(model.state_dict()), str(model.decoder)
            workers.open_decoder(name, weights, dtype, outline)
        for index, sample in enumerate(latent.split(1)):
            bands = workers.decode(sample, heights)
            if pictures is None:
                rows = sum(band.shape[-2] for band in bands)
                shape = (len(latent), *bands[0].shape[1:-2], rows, bands[0].shape[-1])
                pictures = torch.empty(shape, dtype=pixels_dtype)
            torch.cat(bands, -2, out=pictures[index : index + 1])
            bar.update(1)
    return vae.process_output(pictures).to(vae.output_device).movedim(1, -1)


@contextmanager
def _explaining_out_of_memory(needed: float) -> Iterator[None]:
    try:
        yield
    except torch.cuda.OutOfMemoryError as error:
        raise torch.cuda.OutOfMemoryError(
            f"The largest band needs about {gigabytes(needed)}, by ComfyUI's estimate. Raise the "
            f"degree, or use VAE Decode (Tiled); the latent is kept. {error}"
        ) from error


def _check_latent(vae: VAE, shape: Sequence[int], degree: int) -> None:
    if len(shape) != vae.latent_dim + 2 or shape[1] != vae.latent_channels or 0 in shape:
        raise ValueError(
            f"This VAE takes {vae.latent_channels} channels of {vae.latent_dim} dimensions, and "
            f"the latent's shape is {tuple(shape)}. Use the VAE of the model that made it."
        )
    if shape[-2] < degree:
        raise ValueError(
            f"The latent has {shape[-2]} rows, too few for {degree} bands. Lower the degree."
        )


def _band_heights(host: HostServices, rows: int, devices: Sequence[str]) -> list[int]:
    """The latent rows of each band. Unequal GPUs share by free memory, which limits a decode."""
    ratios = [1.0] * len(devices)
    if len(set(map(name_of, devices))) > 1:
        free_bytes = host.profiler.free_bytes(devices)
        ratios = [max(free_bytes[device], 1) for device in devices]
    return [len(band) for band in split(rows, ratios)]
