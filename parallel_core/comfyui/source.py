"""Names a model so that the host and every worker build the same one."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Source:
    """A model's file, and how to open it.

    Attributes:
        kind: ComfyUI's model folder: checkpoints, diffusion_models or diffusers.
        path: The file, or a diffusers folder.
        dtype: The dtype of the weights. None leaves the choice to ComfyUI.
        fast_fp8: Whether linears multiply in fp8.
        settled: Whether `dtype` and `cast` are final. ComfyUI chooses them by device, so the host
            chooses once, and the workers follow it.
        cast: The dtype to which each layer casts its weights, if it does.
        inferred: The model's inferred policy as JSON, if the job needs one.
    """

    kind: str
    path: str
    dtype: torch.dtype | None = None
    fast_fp8: bool = False
    settled: bool = False
    cast: torch.dtype | None = None
    inferred: str | None = None
