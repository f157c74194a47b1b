"""Names a model so that the host and every worker build the same one."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Source:
    kind: str  # the model folder: checkpoints, diffusion_models or diffusers
    path: str
    dtype: torch.dtype | None = None  # of the weights; None leaves it to ComfyUI
    fast_fp8: bool = False
    # ComfyUI chooses dtypes by device. The host does so once, and workers follow.
    settled: bool = False
    cast: torch.dtype | None = None  # what weights are cast to in each layer, if anything
