"""The LoRAs that a worker keeps on its device for the GGUF weights of one model."""

from collections.abc import Collection, Iterable
from functools import partial

import torch

from ...overrides import Overrides
from ..formats import format_of
from ..lora import LoraPatch, failing_loudly, restored
from ..rank_weights import RankWeight
from .lora import LorasAtUse
from .lora_shards import cut_patches
from .weight import values_of


def takes_loras_at_use(weight: RankWeight) -> bool:
    return format_of(weight.mapped).takes_loras_at_use


class RankLoras:
    """Gives layers their LoRAs, and takes them away. It lives as long as its `WorkerModel`.

    They stay on the device while a block is streamed, and a change of LoRA moves no weight.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._installed: dict[RankWeight, LorasAtUse] = {}

    @property
    def nbytes(self) -> int:
        return sum(loras.nbytes for loras in self._installed.values())

    def prepared(self, weight: RankWeight, travelled: Iterable[LoraPatch]) -> LorasAtUse:
        """Bring the patches for this rank's shard of `weight` to the device."""
        row = list(map(restored, travelled))
        if weight.spec:
            whole = format_of(weight.mapped).moved(weight.mapped, self._device, torch.float32)
            row = cut_patches(weight.name, row, values_of(whole), weight.spec)
        shard = weight.cut(weight.mapped.to("meta"))
        watching = partial(failing_loudly, weight.name)
        return LorasAtUse(weight.key, row, shard, self._device, watching)

    def install(self, weight: RankWeight, travelled: Collection[LoraPatch]) -> None:
        self.remove(weight)
        if travelled:
            loras = self.prepared(weight, travelled)
            loras.check(weight.dtype, self._device)
            self._installed[weight] = loras
            vars(weight.ref[0])["weight_function"] = [loras]

    def remove(self, weight: RankWeight) -> int:
        """Return the bytes that this frees."""
        if weight not in self._installed:
            return 0
        del vars(weight.ref[0])["weight_function"]
        return self._installed.pop(weight).nbytes

    def keep_only(self, keys: Collection[str]) -> None:
        for weight in [weight for weight in self._installed if weight.key not in keys]:
            self.remove(weight)

    def without_those_of_shards(self) -> Overrides:
        """Until the result is undone, a weight that is cut has the file's values."""
        overrides = Overrides()
        for weight in self._installed:
            if weight.spec:
                overrides.set(weight.ref[0], "weight_function", [])
        return overrides
