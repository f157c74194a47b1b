"""One compute dtype for all workers, whatever their cards."""

from collections.abc import Callable, Sequence
from typing import Any

import comfy.model_management
import torch

Fallback = Callable[[torch.dtype, torch.device, Any], torch.dtype | None]


def common_cast(
    model: Any,
    devices: Sequence[str],
    host: torch.device,
    fallback: Fallback = comfy.model_management.unet_manual_cast,
) -> torch.dtype | None:
    """What all must compute in, if one of them cannot use what ComfyUI chose for its own device."""
    chosen = model.manual_cast_dtype or model.get_dtype()
    supported = model.model_config.supported_inference_dtypes
    others = [torch.device(device) for device in set(devices) - {str(host)}]
    asked = {fallback(chosen, device, supported) or chosen for device in others} - {chosen}
    if not asked:
        return None
    cast = asked.pop()
    suits_all = all(fallback(cast, torch.device(d), supported) in (None, cast) for d in devices)
    return cast if suits_all and not asked else torch.float32
