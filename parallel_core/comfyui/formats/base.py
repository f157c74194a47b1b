"""What the pack must know of the format in which a weight is stored."""

import torch
from torch import Tensor, nn

from ...layers.tensor.shard_spec import ShardSpec
from ...offload.packing import stored_tensors


class WeightFormat:
    """How a weight is recognised, sized, moved and cut. This class serves plain tensors.

    A quantised weight is a tensor subclass with the shape of its values. It names the tensors that
    it consists of through torch's `__tensor_flatten__`, the largest first. Its size and its place
    in offload's buffers follow from those, so a format need not say more about either.
    """

    takes_loras_at_use = False  # Otherwise a LoRA is merged into the weight as that is loaded.

    def recognises(self, weight: Tensor) -> bool:
        return True

    def name(self, weight: Tensor) -> str:
        """Return the format's name, for messages and for the key of a proof's verdict."""
        return str(weight.dtype).removeprefix("torch.")

    def moved(self, weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Return the weight on `device`, converted to `dtype` as the stock loader would have."""
        return weight.to(device).to(dtype)

    def dequantises_in(self, layer: nn.Module) -> bool:
        """Whether `layer` dequantises such a weight at each use, which takes time and memory."""
        return False

    def dequantised(self, weight: Tensor) -> Tensor:
        """Return the values as such a layer makes them. It must work on the meta device."""
        return weight

    def input_group(self, weight: Tensor) -> int:
        """Return how many input channels a shard should keep together, if the layer allows that."""
        return 1

    def obstacle(self, weight: Tensor, spec: ShardSpec) -> str | None:
        """Return why the format does not allow the shard that `spec` describes, if it does not."""
        return None

    def take(self, weight: Tensor, spec: ShardSpec) -> Tensor:
        """Copy a shard out of the weight, in the same format. It must work on the meta device."""
        return spec.take(weight)

    def placed_bytes(
        self, weight: Tensor, dtype: torch.dtype, spec: ShardSpec | None = None
    ) -> int:
        """Return the size of the weight, or of its shard, once it has been `moved` to `dtype`."""
        if is_quantised(weight):
            return stored_bytes(self.take(weight.to("meta"), spec) if spec else weight)
        size = weight.numel() * dtype.itemsize
        return size * spec.length // spec.whole if spec else size

    def check_cut(self, name: str, weight: Tensor, spec: ShardSpec) -> None:
        """Raise ValueError if the shard cannot be taken from the weight that is called `name`."""
        if obstacle := self.obstacle(weight, spec):
            raise ValueError(
                f"Tensor parallel cannot split {name}: it is stored as {self.name(weight)}, "
                f"{obstacle}. Use an fp8, GGUF or 16-bit file of this model, or another split."
            )


def is_quantised(weight: Tensor) -> bool:
    """Whether the weight is more than one plain tensor. Unscaled fp8 is not."""
    return "" not in stored_tensors(weight)


def stored_bytes(weight: Tensor) -> int:
    """Return the memory that a weight takes now, with its scales."""
    return sum(tensor.nbytes for tensor in stored_tensors(weight).values())


def stored_values(weight: Tensor) -> Tensor:
    """Return the plain tensor that holds a weight's values, without its scales."""
    return next(iter(stored_tensors(weight).values()))
