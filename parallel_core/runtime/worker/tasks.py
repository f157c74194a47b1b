"""What a worker does besides sampling: measuring, VAE decoding, and the command's functions."""

import importlib
import logging
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from ...comm.group import Group
from ...hardware.gpus import free_on_card
from ...hardware.memory import return_freed_ram, returning_large_blocks
from ...planning.measure import measure_link, measure_speed
from ..payloads import GpuMemory, Measurement

if TYPE_CHECKING:
    from ...comfyui.vae import Decoder


class VaeDecoding:
    """Keeps the last VAE that a worker was sent, in RAM, until another takes its place."""

    def __init__(self, device: torch.device, advance: Callable[..., None]) -> None:
        self._device, self._advance = device, advance
        self._name: Hashable = None
        self._decoder: Decoder | None = None

    def has(self, name: Hashable) -> bool:
        return self._decoder is not None and name == self._name

    def open(
        self,
        name: Hashable,
        weights: dict[str, Tensor],
        metadata: dict[str, str],
        dtype: torch.dtype,
        outline: str,
    ) -> bool:
        from ...comfyui import vae  # It imports ComfyUI, which `start` has set up by now.

        self._decoder = None  # The old one goes first, so that two are never in RAM at once.
        model = vae.rebuilt(weights, metadata, dtype)
        if vae.outline_of(model) == outline:
            self._name, self._decoder = name, vae.Decoder(model, dtype, self._advance)
        return self.has(name)

    def decode(
        self, latent: Tensor, heights: Sequence[int], seed: int, group: Group
    ) -> Tensor | None:
        assert self._decoder
        with returning_large_blocks():
            band = self._decoder.decode(latent, heights, seed, group, self._device)
        _return_memory()
        return band


def gpu_memory(device: torch.device) -> GpuMemory:
    if device.type != "cuda":
        return GpuMemory(free=0, reserved=0)
    return GpuMemory(free=free_on_card(device), reserved=torch.cuda.memory_reserved())


def measure(device: torch.device, dtype: torch.dtype, group: Group) -> Measurement:
    speed = asdict(measure_speed(device, dtype, group))
    link = asdict(measure_link(device, group)) if group.size > 1 else None
    _return_memory()
    return Measurement(speed=speed, link=link)


def run_function(
    device: torch.device, module: str, name: str, arguments: Mapping[str, object]
) -> object:
    """Call a function as a `torchrun` script would. Only rank 0 prints, so progress shows once."""
    logging.root.handlers.clear()  # Warnings go to the console, and not to the host's log.
    if dist.get_rank() > 0:
        sys.stdout = sys.stderr = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
    with torch.inference_mode(False):
        result = getattr(importlib.import_module(module), name)(str(device), **arguments)
    sys.stdout.flush()
    return result


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """A task may have other ranks than the last plan, and so another part of the CPU's threads."""
    earlier = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(earlier)


def _return_memory() -> None:
    torch.cuda.empty_cache()
    return_freed_ram()
