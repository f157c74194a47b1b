"""The weights that one rank holds of a denoiser, each whole or as a shard."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from ..layers.tensor.shard_spec import ShardSpec
from ..offload.packing import WeightRef
from . import loader
from .formats import format_of

KEY_PREFIX = "diffusion_model."  # ComfyUI's key for a weight is this and the weight's name.


@dataclass(frozen=True, eq=False)
class RankWeight:
    """A parameter or buffer that this rank holds, whole or as a shard.

    Attributes:
        name: Its path within the denoiser.
        ref: The layer and the attribute under which the model finds it.
        mapped: The whole weight, as a view of the file.
        dtype: The dtype that it takes on a device.
        spec: The shard that this rank keeps, or None if it keeps all.
    """

    name: str
    ref: WeightRef
    mapped: Tensor
    dtype: torch.dtype
    spec: ShardSpec | None

    @property
    def key(self) -> str:
        """ComfyUI's name for it, as in a LoRA's patches."""
        return KEY_PREFIX + self.name

    @property
    def current(self) -> Tensor:
        """The tensor that the layer has now."""
        return getattr(*self.ref)

    @cached_property
    def shard_bytes(self) -> int:
        return format_of(self.mapped).placed_bytes(self.mapped, self.dtype, self.spec)

    def cut(self, whole: Tensor) -> Tensor:
        """Return this rank's shard of `whole`, which is this weight with or without LoRAs."""
        if self.spec is None:
            return whole
        if whole.shape != self.mapped.shape or whole.shape[self.spec.dim] != self.spec.whole:
            raise ValueError(
                f"Tensor parallel cannot split {self.name}: the file or a LoRA gives it the "
                f"unexpected shape {tuple(whole.shape)}. Use another split."
            )
        return format_of(whole).take(whole, self.spec)

    def assign(self, tensor: Tensor) -> None:
        if isinstance(self.mapped, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        setattr(*self.ref, tensor)

    def unload(self) -> None:
        """Give the layer the view of the file again, which frees whatever it had."""
        self.assign(self.mapped)


def weights_of_rank(
    denoiser: nn.Module, dtypes: Mapping[str, torch.dtype], specs: Mapping[WeightRef, ShardSpec]
) -> dict[str, RankWeight]:
    """Decide which weights this rank holds, and which shard of each. Nothing else decides that.

    A weight that is not in the result is never placed, streamed or counted.
    """
    weights = {}
    for name, mapped in loader.tensors_of(denoiser).items():
        path, _, attribute = name.rpartition(".")
        ref = (denoiser.get_submodule(path), attribute)
        if spec := specs.get(ref):
            format_of(mapped).check_cut(name, mapped, spec)
        weights[name] = RankWeight(name, ref, mapped, dtypes.get(name, mapped.dtype), spec)
    return weights
