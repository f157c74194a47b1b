"""Lets ComfyUI build a denoiser without memory for the weights that its file will replace.

Each layer makes a `torch.empty` weight. On Linux that costs nothing until it is written, but
Windows charges it to the commit limit, so a model would count in full before it has been read.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import cast

import comfy.ops
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

_SCRATCH_BYTES = 32 << 20


class Placeholders:
    """Weights that all share one small piece of memory, until they are replaced.

    One instance serves one load, in the host or in a worker. The placeholders are not on the meta
    device, because ComfyUI moves a model before it loads its weights.
    """

    def __init__(self) -> None:
        self._scratch = torch.empty(_SCRATCH_BYTES, dtype=torch.uint8, device="cpu")

    @contextmanager
    def building(self) -> Iterator[None]:
        """Within this, each weight matrix that a layer registers becomes a placeholder."""
        # Torch's annotation leaves out that the hook may return a replacement.
        hook = cast(Callable[..., None], self._placeholder_for)
        with register_module_parameter_registration_hook(hook):
            yield

    def fill_missing(self, model: nn.Module, replaced: Collection[str]) -> None:
        """Give each weight that is not about to be `replaced` memory of its own."""
        for name, weight in self._remaining(model).items():
            if name not in replaced:
                weight.data = weight.new_zeros(weight.shape)

    def check_replaced(self, model: nn.Module) -> None:
        if name := next(iter(self._remaining(model)), None):
            raise ValueError(
                f"ComfyUI loads {name} by copying it, so it cannot stay a view of the file. "
                "Update this pack, or use this model without Distri's nodes."
            )

    def _remaining(self, model: nn.Module) -> dict[str, Tensor]:
        plain = ((n, w) for n, w in model.named_parameters() if type(w) is nn.Parameter)
        address = self._scratch.data_ptr()
        return {name: weight for name, weight in plain if weight.data_ptr() == address}

    def _placeholder_for(self, layer: nn.Module, name: str, weight: Tensor) -> Tensor | None:
        # Only ComfyUI's own layers are known to leave their weights uninitialised.
        is_empty = isinstance(layer, comfy.ops.CastWeightBiasOp) and name == "weight"
        is_matrix = weight.ndim > 1 and weight.numel() and weight.is_contiguous()
        if not (is_empty and is_matrix and weight.is_cpu):
            return None
        # The rows of a large weight overlap. Torch would not initialise one with strides of 0.
        strides = weight.stride() if weight.nbytes <= _SCRATCH_BYTES else (1,) * weight.ndim
        shared = self._scratch.view(weight.dtype).as_strided(weight.shape, strides)
        return nn.Parameter(shared, weight.requires_grad)
