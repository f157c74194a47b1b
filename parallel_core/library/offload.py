"""Offload for a model that belongs to a script, which may move it or change it at any time."""

import mmap
import weakref
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ..engine.model_plan import ModelPlan
from ..hardware.copies import Pins, copies_for
from ..offload.packing import Packing, WeightRef
from ..offload.residency import WeightSizes, eviction_order
from ..offload.streaming import Streamed, Streamer, pin_blocks, warn_of_unpinned
from ..overrides import Overrides
from ..policies.diffusers_parts import diffusers_hooks
from . import foreign_hooks
from .world import device_of


def check(model: nn.Module, model_plan: ModelPlan) -> None:
    blocks = _candidates(model, model_plan)
    kinds = {type(weight) for block in blocks for weight in block.parameters()} - {nn.Parameter}
    hooked = [name for block in blocks for name in diffusers_hooks(block.modules())]
    if other := foreign_hooks.layer_offload(model.modules()):
        reason = f"diffusers' {other} does so already"
    elif hooked:
        reason = f"they have diffusers' hook {hooked[0]}"
    elif kinds:
        reason = f"they have quantised weights ({kinds.pop().__name__})"
    elif not blocks:
        reason = "it has no layers with Block in the name of their class"
    else:
        return
    raise ValueError(
        f"Offload cannot stream the blocks of {model_plan.family}: {reason}. "
        "Leave resident_percent out."
    )


class Offload:
    """Owns the host buffers and the `Streamer` of one rank's model, for as long as its plan.

    The parameters stay the same objects. Only their data moves, into each block's host buffer.
    """

    def __init__(self, model: nn.Module, resident_percent: int) -> None:
        self._model, self._percent = model, resident_percent
        self._blocks: dict[nn.Module, Streamed] = {}
        self._device = device_of(model)
        self._overrides, self._pins = Overrides(), Pins()
        self.streamer: Streamer | None = None
        # Memory must not be freed while it is pinned.
        weakref.finalize(self, self._pins.clear).atexit = False

    def is_current(self) -> bool:
        return self._device == device_of(self._model) and all(
            map(_is_in_host_buffer, self._blocks.values())
        )

    @torch.inference_mode(False)  # The script may write to the weights later, outside that mode.
    def start(self, model_plan: ModelPlan) -> None:
        """Begin to stream. This must come before the engine wraps the blocks."""
        self._device = device = device_of(self._model)
        chosen = self._choose(_candidates(self._model, model_plan))
        self._pins.clear()
        earlier, self._blocks = self._blocks, {}
        for module in chosen:
            # Blocks move one at a time, or RAM would hold all of them twice.
            block = earlier.pop(module, None)
            self._blocks[module] = (
                block if block and _is_in_host_buffer(block) else _moved_to_host(module)
            )
            self._overrides.set(module, "_apply", partial(_apply_on_host, module))
        if earlier:
            self._bring_back()
        if blocks := list(self._blocks.values()):
            lacks_pins = device.type == "cuda" and not pin_blocks(self._pins, blocks)
            copies = copies_for(device)
            self.streamer = Streamer(blocks, device, copies)
            if lacks_pins:
                warn_of_unpinned(self.streamer)

    def stop(self) -> None:
        """Stop streaming, and leave the weights where they are."""
        if self.streamer:
            self.streamer.close()
        self.streamer = None
        self._overrides.undo()

    def close(self) -> None:
        self.stop()
        self._pins.clear()
        self._bring_back()
        self._blocks = {}

    def _choose(self, blocks: Sequence[nn.Module]) -> list[nn.Module]:
        order = eviction_order(len(blocks))
        sizes = [sum(weight.nbytes for weight in blocks[index].parameters()) for index in order]
        count = WeightSizes(sum(sizes), sizes).count_for(self._percent)
        return [blocks[index] for index in sorted(order[:count])]

    def _bring_back(self) -> None:
        """Blocks that no longer stream join the rest of the model."""
        nn.Module.to(self._model, device_of(self._model))


def _candidates(model: nn.Module, model_plan: ModelPlan) -> list[nn.Module]:
    """The blocks that may stream. The first parameter stays, as it tells the model's device."""
    first = next(model.parameters(), None)
    return [b for b in model_plan.streamable() if next(b.parameters(), first) is not first]


def _weights(block: nn.Module) -> dict[WeightRef, Tensor]:
    return {
        (part, name): weight
        for part in block.modules()
        for name, weight in part._parameters.items()
        if weight is not None
    }


def _moved_to_host(module: nn.Module) -> Streamed:
    weights = _weights(module)
    packing = Packing({ref: torch.empty_like(w, device="meta") for ref, w in weights.items()})
    # A mapping starts on a page, and memory is pinned by the page.
    host_buffer = torch.frombuffer(mmap.mmap(-1, packing.nbytes), dtype=torch.uint8)
    block = Streamed(module, packing, host_buffer)
    for ref, view in block.host_weights.items():
        weights[ref].data = view.copy_(weights[ref].detach())
    block.host_weights = weights
    return block


def _is_in_host_buffer(block: Streamed) -> bool:
    """False after a cast, a new LoRA, or whatever else has replaced a weight."""
    weights, address = _weights(block.module), block.host_buffer.untyped_storage().data_ptr()
    return weights.keys() == block.host_weights.keys() and all(
        weight is block.host_weights[ref] and weight.untyped_storage().data_ptr() == address
        for ref, weight in weights.items()
    )


def _apply_on_host(
    block: nn.Module, convert: Callable[[Tensor], Tensor], *a: bool, **k: bool
) -> nn.Module:
    """`to`, `cuda` and `half` all end here. Weights take the new dtype, and not the device."""

    def on_host(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter):
            return convert(tensor)
        return tensor.to(convert(tensor.new_empty(0)).dtype)

    return type(block)._apply(block, on_host, *a, **k)
