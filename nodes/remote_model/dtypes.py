"""One compute dtype for all workers, whatever their cards."""

from collections.abc import Callable, Sequence
from typing import Any

import comfy.model_management
import torch

from ...parallel_core.comfyui.setup import compute_dtype
from ...parallel_core.hardware.devices import RemoteDevice
from ...parallel_core.hardware.gpus import describing_hidden

Fallback = Callable[[torch.dtype, torch.device, Any], torch.dtype | None]


def common_cast(
    model: Any,
    devices: Sequence[str],
    host: torch.device,
    fallback: Fallback = comfy.model_management.unet_manual_cast,
) -> torch.dtype | None:
    """What all must compute in, if one of them cannot use what ComfyUI chose for its own device."""
    chosen = compute_dtype(model)
    supported = model.model_config.supported_inference_dtypes
    remote = [device for device in devices if isinstance(device, RemoteDevice)]
    devices = [device for device in devices if device not in remote]
    others = [torch.device(device) for device in set(devices) - {str(host)}]
    with describing_hidden():
        asked = {fallback(chosen, device, supported) or chosen for device in others} - {chosen}
    if chosen == torch.bfloat16 and not all(device.has_bf16 for device in remote):
        asked.add(torch.float16 if torch.float16 in supported else torch.float32)
    if not asked:
        return None
    cast = asked.pop()
    with describing_hidden():
        suits_all = all(fallback(cast, torch.device(d), supported) in (None, cast) for d in devices)
    return cast if suits_all and not asked else torch.float32
