"""A worker's copy of a model: mapped from its file, and placed on the device with its LoRAs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch
from torch import nn

from ..nested import Inputs
from . import comfy_loader
from .source import Source

Patches = dict[str, list[tuple[Any, ...]]]  # ModelPatcher.patches


class ResidentModel:
    def __init__(self, source: Source, device: torch.device) -> None:
        loaded = comfy_loader.load(source)
        self.source = source
        self._base_model = loaded.patcher.model
        self._denoiser = self._base_model.diffusion_model
        self.network = comfy_loader.network_of(self._denoiser)
        self._device, self._dtypes = device, loaded.dtypes
        # The file stays the master copy, so a LoRA needs no backup and unloading copies nothing.
        self._mapped = comfy_loader.tensors_of(self._denoiser)
        self._patched: set[str] | None = None  # None while the weights are not on the device

    @property
    def nbytes(self) -> int:
        """The size of the weights once placed."""
        return sum(
            tensor.numel() * self._dtypes.get(name, tensor.dtype).itemsize
            for name, tensor in self._mapped.items()
        )

    @property
    def placed_bytes(self) -> int:
        return 0 if self._patched is None else self.nbytes

    def forward(self, inputs: Inputs) -> Any:
        return getattr(self._denoiser, comfy_loader.seam_of(self._denoiser))(**inputs)

    def place(self, patches: Patches) -> None:
        """Put the weights on the device. Only those that a patch changes are placed twice."""
        names = {key.removeprefix("diffusion_model.") for key in patches} & self._mapped.keys()
        outdated = self._mapped.keys() if self._patched is None else self._patched | names
        self._patched = None
        # A stock patcher, so that every adapter and its rounding are ComfyUI's own.
        patcher = comfy.model_patcher.ModelPatcher(self._base_model, self._device, self._device)
        patcher.patches = {key: list(map(_restore_merge, row)) for key, row in patches.items()}
        patcher.backup = dict.fromkeys(patches)  # keys that are present are not backed up
        for name in outdated:
            self._set(name, self._on_device(name))
            if name in names:
                with _failing_loudly(name):
                    patcher.patch_weight_to_device(f"diffusion_model.{name}", self._device)
        self._patched = names

    def release(self) -> None:
        self._patched = None
        for name, tensor in self._mapped.items():
            self._set(name, tensor)

    def _on_device(self, name: str) -> torch.Tensor:
        mapped = self._mapped[name]
        tensor = mapped.to(self._device, self._dtypes.get(name, mapped.dtype))
        if tensor.ndim == 4 and comfy.model_management.force_channels_last():
            return tensor.contiguous(memory_format=torch.channels_last)
        return tensor

    def _set(self, name: str, tensor: torch.Tensor) -> None:
        if isinstance(self._mapped[name], nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        owner, _, attribute = name.rpartition(".")
        setattr(self._denoiser.get_submodule(owner), attribute, tensor)


def portable(patches: Patches) -> Patches:
    """`patches` without the local functions that a merge carries, which cannot be pickled."""

    def strip(patch: tuple[Any, ...]) -> tuple[Any, ...]:
        strength, value, *rest = patch
        if isinstance(value, list):
            weight, convert = value[0]
            value = [convert(weight), *map(strip, value[1:])]
        return (strength, value, *rest)

    return {key: list(map(strip, row)) for key, row in patches.items()}


def _restore_merge(patch: tuple[Any, ...]) -> tuple[Any, ...]:
    strength, value, *rest = patch
    if isinstance(value, list):
        value = [(value[0], lambda weight, **_: weight), *map(_restore_merge, value[1:])]
    return (strength, value, *rest)


@contextmanager
def _failing_loudly(name: str) -> Iterator[None]:
    """ComfyUI only logs a patch that does not fit, and goes on without it."""
    complaints: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            complaints.append(record.getMessage())
        return True

    logging.root.addFilter(note)
    try:
        yield
    finally:
        logging.root.removeFilter(note)
    if complaints:
        raise ValueError(
            f"A LoRA or merge does not fit the layer {name} ({complaints[0]}). "
            "Use one that was made for this model."
        )
