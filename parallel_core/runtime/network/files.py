"""Finds the host's model among another machine's own files."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from .identity import model_digest

_SUBFOLDERS = {
    "checkpoints": ("checkpoints",),
    "diffusion_models": ("diffusion_models", "unet"),
    "diffusers": ("diffusers",),
}


class ModelFolders:
    """The folders in which an agent looks for models. Each is laid out as ComfyUI's `models`."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = roots

    def find(self, kind: str, name: str, digest: str, on_progress: Callable[[], None]) -> Path:
        """The host's `name` is only compared with those that are there, and never opened."""
        found = list(self._named(kind, name))
        for path in found:
            if model_digest(path, on_progress) == digest:
                return path
        if found:
            raise ValueError(
                f"{found[0]} on this worker's machine differs from ComfyUI's {name}. Copy "
                "ComfyUI's there."
            )
        folders = " or ".join(str(root / kind) for root in self._roots)
        raise ValueError(f"This worker's machine has no {name}. Copy it into {folders} there.")

    def _named(self, kind: str, name: str) -> Iterator[Path]:
        for top in (root / folder for root in self._roots for folder in _SUBFOLDERS[kind]):
            for folder, subfolders, files in os.walk(top, followlinks=True):
                if name in (subfolders if kind == "diffusers" else files):
                    yield Path(folder, name)
