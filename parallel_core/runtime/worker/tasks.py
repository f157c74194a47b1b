"""What a worker does between runs. Each method takes the group of the ranks that do it too."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING, Any

import torch

from ...comm.group import Group
from ...hardware.gpus import free_on_card
from ...hardware.memory import return_freed_ram, returning_large_blocks
from ...planning.probe import measure_link, measure_speed

if TYPE_CHECKING:
    from ...comfyui.vae import Decoder


class AuxTasks:
    def __init__(self, device: torch.device, advance: Callable[..., None]) -> None:
        self._device, self._advance = device, advance
        self._decoders: dict[Hashable, Decoder] = {}  # only the last

    def room(self, _: Group) -> tuple[int, int]:
        """What is free on a GPU, and what this worker holds there."""
        if self._device.type != "cuda":
            return 0, 0
        return free_on_card(self._device), torch.cuda.memory_reserved()

    def measure(self, group: Group, dtype: torch.dtype) -> tuple[Any, Any]:
        speed = astuple(measure_speed(self._device, dtype, group))
        link = astuple(measure_link(self._device, group)) if group.size > 1 else None
        self._free()
        return speed, link

    def has_decoder(self, _: Group, name: Hashable) -> bool:
        return name in self._decoders

    def open_decoder(self, _: Group, name: Hashable, **parts: Any) -> None:
        from ...comfyui.vae import Decoder

        self._decoders.clear()
        self._decoders[name] = Decoder(**parts, advance=self._advance)

    def decode(self, group: Group, latent: torch.Tensor, heights: Sequence[int]) -> torch.Tensor:
        (decoder,) = self._decoders.values()
        with returning_large_blocks():
            band = decoder.decode(latent, heights, group, self._device)
        self._free()
        return band

    def _free(self) -> None:
        torch.cuda.empty_cache()
        return_freed_ram()
