"""A second model in a worker: a network that a model patch holds, and runs within the denoiser.

ComfyUI does not tell which file it came from, and its class may be a pack's. So the host pickles it
without its tensors, and then sends those as it does a ControlNet's. It is whole on every rank.
"""

import io
import pickle
import re
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from ..overrides import Overrides

SECOND_MODEL = "second model"  # This is the "class" in its config, beside those of ControlNets.
LAYERS: WeakSet[nn.Module] = WeakSet()  # These are the layers of all second models in this worker.

# ComfyUI's patchers note on a layer how they load and page it, which is true only in their process.
_PATCHERS_NOTES = re.compile(
    r"_v(_.*)?|_pin.*|_prefetch|dynamic_(vbars|pins|patchers)|seed_key|device|.*lowvram.*"
    r"|(prev_)?comfy_cast_weights|comfy_patched_weights|current_weight_patches_uuid|model_.*_memory"
)


def own_attributes(layer: nn.Module) -> dict[str, object]:
    """Return the layer's state, as it would be if no patcher had ever loaded it."""
    return {name: v for name, v in vars(layer).items() if not _PATCHERS_NOTES.fullmatch(name)}


def settings_of(network: nn.Module) -> list[tuple[str, object]]:
    """Return the numbers and switches of all layers, which are quick to compare at each call."""
    return [
        (name, value)
        for layer in network.modules()
        for name, value in vars(layer).items()
        if type(value) in (bool, int, float, str) and not _PATCHERS_NOTES.fullmatch(name)
    ]


class SecondModel:
    """It lives until the host no longer asks to keep it, and so outlasts runs."""

    def __init__(self, config: dict[str, Any], device: torch.device) -> None:
        self._config, self._device = config, device
        self._tensors: dict[str, Tensor] = {}
        self._patcher: Any = None

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in self._tensors.values() if t.device.type == self._device.type)

    def fill(self, weights: dict[str, Tensor]) -> None:
        with torch.inference_mode(False):
            for name, weight in weights.items():
                dtype, is_parameter, stays_in_ram = self._config["tensors"][name]
                tensor = weight.to("cpu" if stays_in_ram else self._device, dtype)
                self._tensors[name] = nn.Parameter(tensor, False) if is_parameter else tensor

    def part(self, path: str | None) -> object:
        """Return the layer at `path`, or for None the patcher. All tensors must have come."""
        import comfy.model_patcher

        if self._patcher is None:
            network = _Unpickler(self._config["pickle"], self._tensors, self._device).load()
            LAYERS.update(network.modules())
            self._patcher = comfy.model_patcher.ModelPatcher(network, self._device, self._device)
        return self._patcher if path is None else self._patcher.model.get_submodule(path)


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: dict[str, Tensor], device: torch.device) -> None:
        super().__init__(io.BytesIO(pickled))
        self._parts = tensors | {"device": device}

    def persistent_load(self, name: str) -> object:
        return self._parts[name]


def keeping_models_loaded(model_patches: Iterable[Any], device: torch.device) -> Overrides:
    """A context in which a model patch may ask ComfyUI to load the run's models again.

    Patches do that after using the VAE. Nothing has been unloaded here, but they count on the
    other effect of loading, which is that ComfyUI moves each patch to the device.
    """
    import comfy.model_management

    def move_patches(*_: object, **__: object) -> None:
        for model_patch in model_patches:
            if hasattr(model_patch, "to"):
                model_patch.to(device)

    overrides = Overrides()
    overrides.set(comfy.model_management, "load_models_gpu", move_patches)
    return overrides
