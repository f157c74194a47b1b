"""A rank's copy of a model: mapped from its file, then patched and cut one layer at a time."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch
from torch import Tensor, nn

from ..layers.cuts import Cut
from ..nested import Inputs
from . import comfy_loader, quantised
from .patches import Patches, failing_loudly, restored
from .source import Source

_PREFIX = "diffusion_model."

Cuts = Mapping[tuple[nn.Module, str], Cut]


class ResidentModel:
    def __init__(
        self, source: Source, device: torch.device, cuts_for: Callable[[nn.Module], Cuts]
    ) -> None:
        loaded = comfy_loader.load(source)
        self._base_model = loaded.patcher.model
        self._denoiser = self._base_model.diffusion_model
        self.network = comfy_loader.network_of(self._denoiser)
        self._device, self._dtypes = device, loaded.dtypes
        # The file stays the master copy, so a LoRA needs no backup and unloading copies nothing.
        self._mapped = comfy_loader.tensors_of(self._denoiser)
        cuts = cuts_for(self.network)
        self._cuts = {name: cuts[at] for name in self._mapped if (at := self._locate(name)) in cuts}
        for name, cut in self._cuts.items():
            quantised.check_cut(name, self._mapped[name], cut)
        self._unpatched: set[str] = set()  # on the device, as the file has them
        self.nbytes = sum(map(self._placed_size, self._mapped))  # of this rank's share
        self._placed = False

    @property
    def placed_bytes(self) -> int:
        weights = comfy_loader.tensors_of(self._denoiser).values() if self._placed else ()
        return sum(quantised.stored(weight).nbytes for weight in weights)

    def forward(self, inputs: Inputs) -> Any:
        return getattr(self._denoiser, comfy_loader.seam_of(self._denoiser))(**inputs)

    def place(self, patched_keys: Collection[str] = ()) -> None:
        """Put on the device all that is not there yet, but for what `patch` is about to bring."""
        wanted = self._mapped.keys() - {key.removeprefix(_PREFIX) for key in patched_keys}
        self._placed = True
        for name in self._mapped:
            if name in wanted and name not in self._unpatched:
                self._set(name, self._on_device(name, self._share(name, self._mapped[name])))
                self._unpatched.add(name)

    def patch(self, patches: Patches) -> None:
        """Patch each whole weight and cut it afterwards, which is right for every adapter."""
        # A stock patcher, so that the adapters, their rounding and new scales are ComfyUI's own.
        patcher = comfy.model_patcher.ModelPatcher(self._base_model, self._device, self._device)
        patcher.patches = {key: list(map(restored, row)) for key, row in patches.items()}
        patcher.backup = dict.fromkeys(patches)  # keys that are present are not backed up
        for key in patches:
            name = key.removeprefix(_PREFIX)
            self._unpatched.discard(name)
            self._set(name, self._on_device(name, self._mapped[name]))
            with failing_loudly(name):
                patcher.patch_weight_to_device(key, self._device)
            self._set(name, self._share(name, getattr(*self._locate(name))))

    def release(self) -> None:
        self._placed, self._unpatched = False, set()
        for name, tensor in self._mapped.items():
            self._set(name, tensor)

    def _share(self, name: str, weight: Tensor) -> Tensor:
        cut = self._cuts.get(name)
        if cut is None:
            return weight
        if weight.shape != self._mapped[name].shape or weight.shape[cut.dim] != cut.whole:
            raise ValueError(
                f"Tensor parallel cannot split {name}: the file or a LoRA gives it the unexpected "
                f"shape {tuple(weight.shape)}. Use another split."
            )
        return quantised.take(weight, cut)

    def _placed_size(self, name: str) -> int:
        weight = self._mapped[name]
        data = quantised.stored(weight)
        size = weight.numel() * self._dtype(name).itemsize if data is weight else data.nbytes
        cut = self._cuts.get(name)
        return size * cut.length // cut.whole if cut else size

    def _dtype(self, name: str) -> torch.dtype:
        return self._dtypes.get(name, self._mapped[name].dtype)

    def _on_device(self, name: str, tensor: Tensor) -> Tensor:
        tensor = quantised.moved(tensor, self._device, self._dtype(name))
        if tensor.ndim == 4 and comfy.model_management.force_channels_last():
            return tensor.contiguous(memory_format=torch.channels_last)
        return tensor

    def _locate(self, name: str) -> tuple[nn.Module, str]:
        owner, _, attribute = name.rpartition(".")
        return self._denoiser.get_submodule(owner), attribute

    def _set(self, name: str, tensor: Tensor) -> None:
        if isinstance(self._mapped[name], nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        setattr(*self._locate(name), tensor)
