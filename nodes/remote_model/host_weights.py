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
from .file_weights import sample_of

_CPU = torch.device("cpu")


class HostWeights:
    """The weights of the host's denoiser. It lives as long as the model, and holds that weakly.

    Real weights are what a stock loader leaves in RAM, and ComfyUI's patcher then moves and patches
    them. Those that have the file's dtype still share the file's memory, which is read-only.

    Attributes:
        are_real: Whether the layers have real weights now.
        are_borrowed: Whether those are another model's, and not the file's.
        nbytes: Their size.
        layers: The denoiser's layers by their paths, before any object patch.
    """

    def __init__(self, denoiser: nn.Module, dtypes: Mapping[str, torch.dtype]) -> None:
        self.are_real, self.are_borrowed, self.nbytes = False, False, 0
        self.layers = WeakValueDictionary(denoiser.named_modules())
        self._dtypes = dtypes
        # The keys of these four are the weights' names in the denoiser.
        self._as_loaded = WeakValueDictionary(tensors_of(denoiser))
        self._views: dict[str, Tensor] = {}
        self._shared_addresses: dict[str, int] = {}
        self._samples: dict[str, object] = {}

    def make_real(self, in_place_of_file: Mapping[str, Tensor] | None = None) -> None:
        """Give each layer tensors of its own, since moving a layer changes those in place.

        If the file no longer has the model's values, `in_place_of_file` has them by ComfyUI's keys.
        """
        self.are_real, self.are_borrowed, self.nbytes = True, in_place_of_file is not None, 0
        for path, layer in self.layers.items():
            own = [*layer.named_parameters(path, False), *layer.named_buffers(path, False)]
            unsaved = layer._non_persistent_buffers_set
            for name, view in own:
                self._views[name], values = view, view
                if in_place_of_file and name.rpartition(".")[2] not in unsaved:
                    if KEY_PREFIX + name not in in_place_of_file:  # A node has removed it.
                        setattr(*self._place_of(name), None)
                        continue
                    values = in_place_of_file[KEY_PREFIX + name]
                self._shared_addresses[name] = stored_values(values).data_ptr()
                weight = format_of(values).moved(values, _CPU, self._dtypes.get(name, view.dtype))
                self._assign(name, weight)
                self.nbytes += stored_bytes(weight)
                self._samples[name] = sample_of(weight)

    def restore_views(self, keeps_changes: bool) -> None:
        """Drop the real weights, which must have no LoRAs, wherever they are.

        With `keeps_changes`, those that a node has changed stay, in RAM, where the next check finds
        them. To tell those, the file must still be readable.
        """
        keeps_changes &= not self.are_borrowed
        for name, view in self._views.items():
            weight = getattr(*self._place_of(name))
            # A node that had replaced a weight for the length of a run has put the first one back.
            if weight is not None and weight is self._as_loaded.get(name):
                continue
            if not keeps_changes or sample_of(weight) == self._samples[name]:
                setattr(*self._place_of(name), view)
            elif weight is not None:
                self._assign(name, weight.to(_CPU))
        for layer in self.layers.values():
            wipe_lowvram_weight(layer)
            layer.__dict__.pop("comfy_force_cast_weights", None)
        self.are_real, self.are_borrowed, self._views, self._samples = False, False, {}, {}

    def has_moved_layers(self) -> bool:
        """Whether a node has given a layer with weights another path, or has taken it out."""
        now = dict(self.layers[""].named_modules())
        weighted = {name.rpartition(".")[0] for name in self._dtypes}
        return any(now.get(path) is not self.layers.get(path) for path in weighted)

    def is_mapped(self, key: str) -> bool:
        """Whether the real weight with that key of ComfyUI's still lies in the file's memory."""
        name = key.removeprefix(KEY_PREFIX)
        if name not in self._views:
            return False
        weight = getattr(*self._place_of(name))
        address = self._shared_addresses.get(name)
        return weight is not None and stored_values(weight).data_ptr() == address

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
