"""Turns the host's views of a model's file into weights that ComfyUI can run, and back."""

from collections.abc import Iterable, Mapping
from weakref import WeakValueDictionary

import torch
from comfy.model_patcher import wipe_lowvram_weight
from torch import Tensor, nn

from ...parallel_core.comfyui.formats import format_of, stored_bytes, stored_values
from ...parallel_core.comfyui.gguf.weight import GGUFWeight
from ...parallel_core.comfyui.loader import tensors_of
from ...parallel_core.comfyui.rank_weights import KEY_PREFIX

_CPU = torch.device("cpu")


class HostWeights:
    """The weights of the host's denoiser. It lives as long as the model, and holds that weakly.

    Real weights are what a stock loader leaves in RAM, and ComfyUI's patcher then moves and patches
    them. Those that have the file's dtype still share the file's memory, which is read-only.

    Attributes:
        are_real: Whether the layers have real weights now.
        nbytes: Their size.
        layers: The denoiser's layers by their paths, before any object patch.
    """

    def __init__(self, denoiser: nn.Module, dtypes: Mapping[str, torch.dtype]) -> None:
        self.are_real, self.nbytes = False, 0
        self.layers = WeakValueDictionary(denoiser.named_modules())
        self._dtypes = dtypes
        # The keys of these three are the weights' names in the denoiser.
        self._as_loaded = WeakValueDictionary(tensors_of(denoiser))
        self._views: dict[str, Tensor] = {}
        self._shared_addresses: dict[str, int] = {}

    def make_real(self, in_place_of_file: Mapping[str, Tensor] | None = None) -> None:
        """Give each layer tensors of its own, since moving a layer changes those in place.

        If the file no longer has the model's values, `in_place_of_file` has them by ComfyUI's keys.
        """
        self.are_real, self.nbytes = True, 0
        for path, layer in self.layers.items():
            own = [*layer.named_parameters(path, False), *layer.named_buffers(path, False)]
            for name, view in own:
                values = (in_place_of_file or {}).get(KEY_PREFIX + name, view)
                self._views[name] = view
                self._shared_addresses[name] = stored_values(values).data_ptr()
                weight = format_of(values).moved(values, _CPU, self._dtypes.get(name, view.dtype))
                self._assign(name, weight)
                self.nbytes += stored_bytes(weight)

    def restore_views(self) -> None:
        """Drop the real weights, wherever they are. Nothing is copied back from a GPU."""
        for name, view in self._views.items():
            # A node that had replaced a weight for the length of a run has put the first one back.
            if getattr(*self._place_of(name)) is not self._as_loaded.get(name):
                setattr(*self._place_of(name), view)
        for layer in self.layers.values():
            wipe_lowvram_weight(layer)
            layer.__dict__.pop("comfy_force_cast_weights", None)
        self.are_real, self._views = False, {}

    def is_mapped(self, key: str) -> bool:
        """Whether the real weight with that key of ComfyUI's still lies in the file's memory."""
        name = key.removeprefix(KEY_PREFIX)
        if name not in self._views:
            return False
        weight = getattr(*self._place_of(name))
        return stored_values(weight).data_ptr() == self._shared_addresses[name]

    def make_writable(self, keys: Iterable[str] | None = None) -> None:
        """Copy these real weights, or all, out of the file's memory. A write there would crash."""
        for key in filter(self.is_mapped, self._views if keys is None else keys):
            name = key.removeprefix(KEY_PREFIX)
            weight = getattr(*self._place_of(name))
            if not isinstance(weight, GGUFWeight):  # That gets its LoRAs at each use.
                self._assign(name, weight.clone())

    def _place_of(self, name: str) -> tuple[nn.Module, str]:
        path, _, attribute = name.rpartition(".")
        return self.layers[path], attribute

    def _assign(self, name: str, weight: Tensor) -> None:
        if isinstance(self._views[name], nn.Parameter):
            weight = nn.Parameter(weight, requires_grad=False)
        setattr(*self._place_of(name), weight)
