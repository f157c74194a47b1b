"""Runs a GGUF model in ComfyUI's own process, with its weights quantised under LoRAs too."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.utils
from comfy.hooks import HookGroup
from comfy.model_patcher import ModelPatcher
from torch import nn

from ...overrides import Overrides
from .lora import LorasAtUse
from .weight import GGUFWeight


class _HookLoras(LorasAtUse):
    """Those of the hooks that are in force. They come after the model's own."""


class GGUFPatcher(ModelPatcher):
    """A stock patcher, except that a GGUF weight gets its LoRAs at each use.

    ComfyUI's own would replace each such weight by its patched values, which a small card cannot
    hold. Its dynamic one would keep the values of all weights.
    """

    def load(self, *args: Any, **kwargs: Any) -> None:
        with self._loras_as_wrappers():
            super().load(*args, **kwargs)

    def partially_unload(self, *args: Any, **kwargs: Any) -> int:
        with self._loras_as_wrappers():
            return super().partially_unload(*args, **kwargs)

    def unpatch_model(self, device_to: object = None, unpatch_weights: bool = True) -> None:
        super().unpatch_model(device_to, unpatch_weights)
        if unpatch_weights:
            self._remove(LorasAtUse)

    def patch_hooks(self, hooks: HookGroup | None) -> None:
        super().patch_hooks(hooks)
        layers = self._quantised_layers()
        for key, row in (self.get_combined_hook_patches(hooks) if hooks else {}).items():
            if layer := layers.get(key):
                loras = _HookLoras(key, row, layer.weight, layer.weight.device)
                layer.weight_function = [*layer.weight_function, loras]

    def patch_hook_weight_to_device(self, *, key: str, **kwargs: Any) -> None:
        if not isinstance(comfy.utils.get_attr(self.model, key), GGUFWeight):
            super().patch_hook_weight_to_device(key=key, **kwargs)

    def unpatch_hooks(self, *args: Any, **kwargs: Any) -> None:
        super().unpatch_hooks(*args, **kwargs)
        self._remove(_HookLoras)

    @contextmanager
    def _loras_as_wrappers(self) -> Iterator[None]:
        """Show ComfyUI those LoRAs as weight wrappers, which it installs, moves and counts."""
        layers = self._quantised_layers()
        merged = {key: row for key, row in self.patches.items() if key not in layers}
        wrappers = dict(self.weight_wrapper_patches)
        for key in self.patches.keys() & layers.keys():
            loras = LorasAtUse(key, self.patches[key], layers[key].weight, self.offload_device)
            wrappers[key] = [loras, *wrappers.get(key, ())]
        with Overrides() as overrides:
            if len(merged) < len(self.patches):
                overrides.set(self, "patches", merged)
                overrides.set(self, "weight_wrapper_patches", wrappers)
            yield

    def _remove(self, kind: type) -> None:
        for layer in self._quantised_layers().values():
            layer.weight_function = [f for f in layer.weight_function if not isinstance(f, kind)]

    def _quantised_layers(self) -> dict[str, Any]:
        """Return the layers that have a GGUF weight, by that weight's key."""
        model: nn.Module = self.model
        return {
            f"{path}.weight": layer
            for path, layer in model.named_modules()
            if isinstance(layer._parameters.get("weight"), GGUFWeight)
        }
