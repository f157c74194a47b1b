"""Names a model so that the host and every worker build the same one."""

from dataclasses import dataclass
from pathlib import Path

import torch

Stamp = tuple[tuple[int, int], ...]  # This has the size and the time of each of a model's files.
RELOAD = "load the model anew: free ComfyUI's model and node cache, or restart it."


class OtherWeights(ValueError):
    """The file does not have the weights that ComfyUI has loaded, so nothing may run from it."""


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
        compute: The dtype that a node has chosen in place of `cast`, after the model was built.
        force_cast: Whether quantised layers dequantise their weights, and use no quantised kernel.
        stamp: The file as it was when the host opened it. Any other is refused.
    """

    kind: str
    path: str
    dtype: torch.dtype | None = None
    fast_fp8: bool = False
    settled: bool = False
    cast: torch.dtype | None = None
    inferred: str | None = None
    compute: torch.dtype | None = None
    force_cast: bool = False
    stamp: Stamp | None = None

    @property
    def has_changed(self) -> bool:
        """Whether the file has been rewritten, replaced or removed since the host opened it."""
        return self.stamp is not None and self.stamp != stamp_of(Path(self.path))

    def check_unchanged(self) -> None:
        if self.has_changed:
            raise OtherWeights(
                f"{Path(self.path).name} has changed on disk since ComfyUI loaded it, so the "
                f"workers would read other weights. To use the new file, {RELOAD}"
            )


def stamp_of(path: Path) -> Stamp:
    """Of a diffusers folder only the UNet counts, which is all that the workers read."""
    files = [path]
    if path.is_dir():
        files = sorted((path / "unet" if (path / "unet").is_dir() else path).iterdir())
    found = (file.stat() for file in files if file.is_file())
    return tuple((stat.st_size, stat.st_mtime_ns) for stat in found)
