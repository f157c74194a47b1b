"""Chooses one compute dtype for all workers, whatever their devices.

ComfyUI or a node chooses a dtype for its own device. These functions ask ComfyUI's rules about
the others.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import comfy.model_management
import torch
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE

from ...parallel_core.comfyui.loader import pages_weights
from ...parallel_core.comfyui.setup import cast_at_use, compute_dtype
from ...parallel_core.comfyui.source import Source
from ...parallel_core.hardware.devices import RemoteDevice
from ...parallel_core.hardware.gpus import describing_hidden
from .auto_plan import Auto

# Gives the dtype that a device needs in place of the first argument, or None if that one will do.
Fallback = Callable[[torch.dtype, torch.device, Sequence[torch.dtype]], torch.dtype | None]

_CAST = "manual_cast_dtype"  # `set_model_compute_dtype` makes an object patch of this attribute.

log = logging.getLogger("distri")


def with_nodes_choice(source: Source, patcher: ModelPatcher) -> Source:
    """Return `source` with the compute dtype that nodes have set on `patcher`, if they have."""
    if _CAST in patcher.object_patches:
        chosen = patcher.object_patches[_CAST] or source.dtype
        source = replace(
            source, compute=None if chosen == (source.cast or source.dtype) else chosen
        )
    # ComfyUI's patcher for paged weights does not pass this on to the layers.
    is_paged = pages_weights() and patcher.load_device.type != "cpu"
    return replace(source, force_cast=bool(patcher.force_cast_weights) and not is_paged)


def take_over_compute_dtype(stock: ModelPatcher, ours: ModelPatcher) -> None:
    """Give `ours` the dtype that a node has set on the stock model itself, if one has."""
    own = stock.object_patches_backup.get(_CAST, stock.model.manual_cast_dtype)
    if own != stock.model.model_config.manual_cast_dtype:
        ours.object_patches.setdefault(_CAST, own)


def common_cast(
    model: BaseModel,
    devices: Sequence[str],
    host_device: torch.device,
    fallback: Fallback = comfy.model_management.unet_manual_cast,
) -> torch.dtype | None:
    """The dtype that all `devices` must compute in, or None if ComfyUI's choice suits them all."""
    chosen = compute_dtype(model)
    supported = model.model_config.supported_inference_dtypes
    remote = [device for device in devices if isinstance(device, RemoteDevice)]
    local = [device for device in devices if device not in remote]
    others = [torch.device(device) for device in set(local) - {str(host_device)}]
    with describing_hidden():
        needed = {fallback(chosen, device, supported) or chosen for device in others} - {chosen}
    if chosen == torch.bfloat16 and not all(device.has_bf16 for device in remote):
        needed.add(torch.float16 if torch.float16 in supported else torch.float32)
    if not needed:
        return None
    cast = needed.pop()
    with describing_hidden():
        suits_all = all(fallback(cast, torch.device(d), supported) in (None, cast) for d in local)
    return cast if suits_all and not needed else torch.float32


def apply_common_cast(
    model: BaseModel, source: Source, devices: Sequence[str], host_device: torch.device
) -> Source:
    """Return `source` with the cast that `devices` need, and set that cast on the host's model.

    The host's model computes nothing, but ComfyUI converts the denoiser's inputs by its cast.
    """
    model.manual_cast_dtype = source.compute or source.cast  # An earlier one was for other devices.
    if cast := common_cast(model, devices, host_device):
        log.info("Distri: all workers compute in %s, which each of their devices has", cast)
        model.manual_cast_dtype = cast
    if source.compute:
        cast_at_use(model)  # The planner traces these layers.
        return replace(source, compute=model.manual_cast_dtype)
    return replace(source, cast=model.manual_cast_dtype)


def without_devices_that_need_a_cast(
    auto: Auto, model: BaseModel, source: Source, host_device: torch.device
) -> Auto:
    """Keep Auto from devices that would make all workers compute in another dtype than stock."""
    model.manual_cast_dtype = source.compute or source.cast  # An earlier one was for other devices.
    able = [i for i, d in enumerate(auto.devices) if not common_cast(model, [d], host_device)]
    if not 0 < len(able) < len(auto.devices):
        return auto
    log.warning(
        "Distri: Auto leaves out the cards that lack this model's dtype. A Set node in its place "
        "uses them, in a dtype that all have"
    )
    shares = tuple(auto.shares[i] for i in able) if auto.shares else ()
    return replace(auto, devices=tuple(auto.devices[i] for i in able), shares=shares)


def common_vae_dtype(vae: VAE, devices: Sequence[str]) -> torch.dtype:
    """The VAE's own dtype, or fp32 if ComfyUI would choose another for one of `devices`."""
    remote = [device for device in devices if isinstance(device, RemoteDevice)]
    if vae.vae_dtype == torch.bfloat16 and not all(device.has_bf16 for device in remote):
        return torch.float32
    others = map(torch.device, set(devices) - {str(vae.device), *remote})
    with describing_hidden():
        chosen = {comfy.model_management.vae_dtype(d, vae.working_dtypes) for d in others}
    return vae.vae_dtype if chosen <= {vae.vae_dtype} else torch.float32
