"""Parallel VAE Decode."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from weakref import WeakKeyDictionary

import comfy.model_management
import comfy.utils
import torch
from comfy.sd import VAE
from nodes import VAEDecode  # This is ComfyUI's own nodes.py.

from ..parallel_core.comfyui.vae import metadata_of, outline_of
from ..parallel_core.comfyui.vae_tiles import tiles_of
from ..parallel_core.hardware.devices import is_cpu, need_other_workers
from ..parallel_core.hardware.memory import gigabytes
from ..parallel_core.hardware.selection import choose_devices, name_of, parse_devices, visible_gpus
from ..parallel_core.plan import Plan, split
from ..parallel_core.policies.comfy_vae import decodes_in_tiles, unknown_part
from ..parallel_core.runtime.host.auxiliary import AuxWorkers
from .inputs import NODE_ID, check_degree, degree_input
from .remote_model import refusals
from .remote_model.comfy_types import Latent
from .remote_model.dtypes import common_vae_dtype
from .remote_model.host import HostServices, current_host
from .remote_model.model_code import runs_replaced_code

# The workers keep a decoder between prompts, and know it by the id that it gets here.
_vae_ids: WeakKeyDictionary[torch.nn.Module, int] = WeakKeyDictionary()
_new_ids = itertools.count()

log = logging.getLogger("distri")


@dataclass(frozen=True)
class _Division:
    """How the ranks divide the decode of one sample.

    Attributes:
        parts: What they divide, in words for the node.
        heights: The latent rows whose pixels each rank returns.
        sizes: The bytes that each rank needs beside the weights, by ComfyUI's estimate.
    """

    parts: str
    heights: list[int]
    sizes: list[float]


class _CannotSplit(Exception):
    """The decode is left to ComfyUI. The message says why, as a clause that follows "since"."""


class DistriVAEDecode:
    CATEGORY = "Distri"
    DESCRIPTION = (
        "Decodes a band of the picture on each card, in a share of the memory. Exact, with no "
        "seams. A VAE that cannot be split is decoded as VAE Decode does it."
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

        def decode_latent(latent: torch.Tensor) -> torch.Tensor:
            try:
                _check_vae(vae)
                chosen = _devices(host, listed, degree, vae.device)
                return _decode(host, vae, latent, chosen, node_id)
            except _CannotSplit as reason:
                log.warning("Distri: ComfyUI decodes this on one device, since %s", reason)
                host.show_plan([node_id], f"Not split, since {reason}")
            return vae.decode(latent)

        with host.session.status.noting_errors():
            listed, degree = parse_devices(devices), check_degree(degree)
            # The stock node still takes the video out of a nested latent, and reshapes its frames.
            return VAEDecode().decode(SimpleNamespace(decode=decode_latent), samples)


def _check_vae(vae: VAE) -> None:
    """Raise for a VAE that the workers could not rebuild from its weights, or split."""
    if not isinstance(vae, VAE) or type(vae).decode is not VAE.decode:
        raise _CannotSplit(f"this VAE is another pack's {type(vae).__name__}")
    vae.throw_exception_if_invalid()
    model = vae.first_stage_model
    if not decodes_in_tiles(model) and (part := unknown_part(model)):
        raise _CannotSplit(f"Parallel VAE Decode has no policy for {part}")
    replaced = "decode" in vars(vae) or vars(model).keys() & {"decode", "_decode_pixels"}
    patched = vae.patcher.patches or vae.patcher.object_patches
    # The convolutions' padding is in the outline. Some layers around them have a mode of their own.
    altered = any("padding_mode" not in change for change in refusals.alterations(model.decoder))
    if replaced or patched or altered or runs_replaced_code(model.decoder):
        raise _CannotSplit("a node has changed this VAE, as the workers' would not be")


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
            "Distri: Parallel VAE Decode has other devices than the sampler, so the workers of "
            "both start anew each time, which is slow. Give both the same devices"
        )
    return chosen


def _decode(
    host: HostServices,
    vae: VAE,
    latent: torch.Tensor,
    devices: tuple[str, ...],
    node_id: str | None,
) -> torch.Tensor:
    if vae.latent_dim == 2 and latent.ndim == 5:
        latent = latent[:, :, 0]
    _check_latent(vae, latent.shape)
    model, dtype = vae.first_stage_model, common_vae_dtype(vae, devices)
    divide = _by_tiles if decodes_in_tiles(model) else _by_bands
    division = divide(host, vae, latent[:1], devices, dtype)
    host.show_plan([node_id], f"{division.parts} on {', '.join(devices)}")
    needs = [size + comfy.model_management.module_size(model) for size in division.sizes]
    outline = outline_of(model)
    name = (_vae_ids.setdefault(model, next(_new_ids)), dtype, hash(outline))
    with (
        _explaining_out_of_memory(max(needs)),
        host.session.auxiliary(devices, "decoding", needs=needs) as workers,
    ):
        if workers.have_decoder(name) or workers.open_decoder(
            name, dict(model.state_dict()), metadata_of(model), dtype, outline
        ):
            return _pictures(workers, vae, latent, division.heights)
    raise _CannotSplit("ComfyUI builds another decoder from this VAE's weights than it now has")


def _pictures(
    workers: AuxWorkers, vae: VAE, latent: torch.Tensor, heights: list[int]
) -> torch.Tensor:
    """Decode one sample after another, and join each one's bands."""
    pixels_dtype = getattr(vae, "vae_output_dtype", lambda: torch.float32)()
    bar, pictures = comfy.utils.ProgressBar(len(latent)), None
    for index, sample in enumerate(latent.split(1)):
        # Stock draws a decoder's noise from torch's own generator, which each sampler seeds.
        bands = workers.decode(sample, heights, seed=(torch.initial_seed() + index) % 2**64)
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


def _check_latent(vae: VAE, shape: Sequence[int]) -> None:
    if len(shape) != vae.latent_dim + 2 or shape[1] != vae.latent_channels or 0 in shape:
        raise ValueError(
            f"This VAE takes {vae.latent_channels} channels of {vae.latent_dim} dimensions, and "
            f"the latent's shape is {tuple(shape)}. Use the VAE of the model that made it."
        )


def _by_bands(
    host: HostServices, vae: VAE, sample: torch.Tensor, devices: Sequence[str], dtype: torch.dtype
) -> _Division:
    """Give each rank a band. Unequal GPUs share by free memory, which limits a decode."""
    rows, degree = sample.shape[-2], len(devices)
    if rows < degree:
        raise ValueError(
            f"The latent has {rows} rows, too few for {degree} bands. Lower the degree."
        )
    ratios = [1.0] * degree
    if len(set(map(name_of, devices))) > 1:
        free_bytes = host.profiler.free_bytes(devices)
        ratios = [max(free_bytes[device], 1) for device in devices]
    heights = [len(band) for band in split(rows, ratios)]
    sizes = [vae.memory_used_decode(sample.shape, dtype) * height / rows for height in heights]
    return _Division(f"{degree} bands" if degree > 1 else "1 band", heights, sizes)


def _by_tiles(
    _: HostServices, vae: VAE, sample: torch.Tensor, devices: Sequence[str], dtype: torch.dtype
) -> _Division:
    """Let the ranks take the VAE's own tiles in turn. The first rank holds the whole picture."""
    tiles, others = tiles_of(vae.first_stage_model, sample.to("meta")), len(devices) - 1
    if len(tiles) == 1 or len({tile.shape for tile in tiles}) > 1:
        raise _CannotSplit("this VAE makes one tile of the picture, or unequal ones")
    whole, tile = (vae.memory_used_decode(part.shape, dtype) for part in (sample, tiles[0]))
    heights = [sample.shape[-2], *[0] * others]
    return _Division(f"{len(tiles)} tiles", heights, [whole, *[tile] * others])
