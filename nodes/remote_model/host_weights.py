"""Turns the host's views of a model's file into weights that ComfyUI can run, and back."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from weakref import WeakValueDictionary

import torch
from comfy.model_patcher import wipe_lowvram_weight
from torch import Tensor, nn

from ...parallel_core.comfyui.formats import format_of, stored_bytes, stored_values
from ...parallel_core.comfyui.rank_weights import KEY_PREFIX

_CPU = torch.device("cpu")


class HostWeights:
    """The weights of the host's denoiser. It lives as long as the model, and holds that weakly.

    Real weights are what a stock loader leaves in RAM, and ComfyUI's patcher then moves and patches
    them. Those that have the file's dtype still share the file's memory, which is read-only.

    Attributes:
        are_real: Whether the layers have real weights now.
        nbytes: Their size.
    """

    def __init__(self, denoiser: nn.Module, dtypes: Mapping[str, torch.dtype]) -> None:
        self.are_real, self.nbytes = False, 0
        # An object patch may later take a layer's place, so the layers are listed now.
        self._layers = WeakValueDictionary(denoiser.named_modules())
        self._dtypes = dtypes
        self._views: dict[str, Tensor] = {}  # The keys are the weights' names in the denoiser.

    def make_real(self) -> None:
        """Give each layer tensors of its own, since moving a layer changes those in place."""
        self.are_real, self.nbytes = True, 0
        for path, layer in self._layers.items():
            own = [*layer.named_parameters(path, False), *layer.named_buffers(path, False)]
            for name, view in own:
                self._views[name] = view
                weight = format_of(view).moved(view, _CPU, self._dtypes.get(name, view.dtype))
                self._assign(name, weight)
                self.nbytes += stored_bytes(weight)

    def restore_views(self) -> None:
        """Drop the real weights, wherever they are. Nothing is copied back from a GPU."""
        for name, view in self._views.items():
            setattr(*self._place_of(name), view)
        for layer in self._layers.values():
            wipe_lowvram_weight(layer)
            vars(layer).pop("comfy_force_cast_weights", None)
        self.are_real, self._views = False, {}

    def is_mapped(self, key: str) -> bool:
        """Whether the real weight with that key of ComfyUI's still lies in the file's memory."""
        name = key.removeprefix(KEY_PREFIX)
        if name not in self._views:
            return False
        weight, view = getattr(*self._place_of(name)), self._views[name]
        return stored_values(weight).data_ptr() == stored_values(view).data_ptr()

    def make_writable(self, keys: Iterable[str] | None = None) -> None:
        """Copy these real weights, or all, out of the file's memory. A write there would crash."""
        for key in filter(self.is_mapped, self._views if keys is None else keys):
            name = key.removeprefix(KEY_PREFIX)
            self._assign(name, getattr(*self._place_of(name)).clone())

    @contextmanager
    def standing_in_for(self, stock: nn.Module) -> Iterator[None]:
        """Within this, each layer of `stock`, a denoiser of the same file, is one of these.

        A patch from a node before ours may hold a layer of the stock loader's model, which is not
        loaded and has no LoRAs.
        """
        pairs = [(theirs, self._layers.get(path)) for path, theirs in stock.named_modules()]
        earlier = [(theirs, type(theirs), vars(theirs)) for theirs, _ in pairs]
        for theirs, ours in pairs:
            if ours is not None:
                theirs.__class__, theirs.__dict__ = type(ours), vars(ours)
        try:
            yield
        finally:
            for theirs, cls, attributes in earlier:
                theirs.__class__, theirs.__dict__ = cls, attributes

    def _place_of(self, name: str) -> tuple[nn.Module, str]:
        path, _, attribute = name.rpartition(".")
        return self._layers[path], attribute

    def _assign(self, name: str, weight: Tensor) -> None:
        if isinstance(self._views[name], nn.Parameter):
            weight = nn.Parameter(weight, requires_grad=False)
        setattr(*self._place_of(name), weight)
