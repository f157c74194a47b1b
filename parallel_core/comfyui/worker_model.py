"""A rank's copy of a model: mapped from its file, then patched and cut one layer at a time."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch
from torch import Tensor, nn

from ..hardware.copies import Pins, copies_for
from ..hardware.shared_memory import attach
from ..layers.tensor.shard_spec import ShardSpec
from ..nested import Inputs
from ..offload.packing import Packing, WeightRef, bind
from ..offload.residency import OffloadBuffer, eviction_order
from ..offload.streaming import Streamed, Streamer, pin_blocks
from . import loader as comfy_loader
from . import quantised
from .controlnet import Controls
from .lora import Patches, failing_loudly, restored
from .source import Source

_PREFIX = "diffusion_model."

Cuts = Mapping[WeightRef, ShardSpec]


class WorkerModel:
    def __init__(
        self,
        source: Source,
        device: torch.device,
        cuts_for: Callable[[nn.Module], Cuts],
        on_weight: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_weight = on_weight
        loaded = comfy_loader.load(source)
        self._base_model = loaded.patcher.model
        self._denoiser = self._base_model.diffusion_model
        self.network = comfy_loader.network_of(self._denoiser)
        self._device, self._dtypes = device, loaded.dtypes
        # The file stays the master copy, so a LoRA needs no backup and unloading copies nothing.
        self._mapped = comfy_loader.tensors_of(self._denoiser)
        self._slots = {name: self._locate(name) for name in self._mapped}
        cuts = cuts_for(self.network)
        self._cuts = {name: cuts[slot] for name, slot in self._slots.items() if slot in cuts}
        for name, cut in self._cuts.items():
            quantised.check_cut(name, self._mapped[name], cut)
        self._unpatched: set[str] = set()  # on the device, as the file has them
        self.nbytes = sum(map(self._placed_size, self._mapped))  # of this rank's share
        self._placed = False
        self._evicted: set[WeightRef] = set()  # since then, to make room for another model
        self.streamer: Streamer | None = None
        self._offered: Sequence[nn.Module] = ()
        self._packings: dict[nn.Module, Packing] = {}
        self._buffer: tuple[OffloadBuffer, Tensor] | None = None
        self._streamed: dict[WeightRef, Streamed] = {}
        self._fills = False  # whether this rank writes what it streams, for all that share it
        self._pins = Pins()
        self.controls = Controls(device, cuts_for)

    @property
    def placed_bytes(self) -> int:
        resident = (self._slots[name] for name in self._on_device())
        weights = sum(quantised.stored(getattr(*slot)).nbytes for slot in resident)
        weights += self.controls.nbytes
        return weights + (self.streamer.slot_bytes if self.streamer else 0) if self._placed else 0

    def forward(self, inputs: Inputs) -> Any:
        seam = getattr(self._denoiser, comfy_loader.seam_of(self._denoiser))
        return seam(**self.controls.with_residuals(inputs))

    def offer(self, blocks: Sequence[nn.Module]) -> list[int]:
        """Name the blocks that may stream, as they run. Returns their bytes, as they would go."""
        self._offered = blocks
        names = {slot: name for name, slot in self._slots.items()}
        for block in (block for block in blocks if block not in self._packings):
            slots = [(part, name) for part in block.modules() for name in part._parameters]
            templates = {slot: self._template(names[slot]) for slot in slots if slot in names}
            self._packings[block] = Packing(templates)
        return [self._packings[blocks[index]].nbytes for index in eviction_order(len(blocks))]

    def stream(self, buffer: OffloadBuffer | None, count: int, fill: bool, pinned: int = 0) -> None:
        """Take `count` of the offered blocks off the device, to stream them from `buffer`.

        Other models have `pinned` bytes of RAM already.
        """
        self._stop_streaming()
        self._fills = fill
        if buffer is None:
            return
        if self._buffer is None or self._buffer[0] != buffer:
            self._buffer = (buffer, attach(buffer["address"], buffer["size"]))
        memory, blocks = self._buffer[1], {}
        for index in eviction_order(len(self._offered))[:count]:
            packing = self._packings[self._offered[index]]
            blocks[index] = Streamed(self._offered[index], packing, memory[: packing.nbytes])
            memory = memory[packing.nbytes :]
            self._streamed |= dict.fromkeys(packing, blocks[index])
            bind(blocks[index].at_home)
        self._unpatched -= {name for name, slot in self._slots.items() if slot in self._streamed}
        if self._device.type == "cuda" and buffer["in_ram"]:
            # ComfyUI's limit, which allows none under --disable-pinned-memory.
            most = getattr(comfy.model_management, "MAX_PINNED_MEMORY", math.inf)
            pin_blocks(self._pins, blocks.values(), max(most - pinned, 0) / buffer["count"])
        in_order = [blocks[index] for index in sorted(blocks)]
        self.streamer = Streamer(in_order, self._device, copies_for(self._device))

    def drop_streamed(self) -> None:
        """Let go of the host memory."""
        self._stop_streaming()
        self._pins.clear()
        self._buffer = None

    def place(self, patched_keys: Collection[str] = ()) -> None:
        """Put in its place all that is not there yet, but for what `patch` is about to bring."""
        wanted = self._mapped.keys() - {key.removeprefix(_PREFIX) for key in patched_keys}
        self._placed, self._evicted = True, set()
        for name, weight in self._mapped.items():
            if name not in wanted or name in self._unpatched:
                continue
            if self._slots[name] not in self._streamed:
                self._set(name, self._converted(name, self._share(name, weight), self._device))
                self._unpatched.add(name)
            elif self._fills:
                # Through the device only to change its dtype, which the CPU is slow at.
                device = weight.device if weight.dtype == self._dtype(name) else self._device
                self._send_home(name, self._converted(name, self._share(name, weight), device))

    def patch(self, patches: Patches) -> None:
        """Patch each whole weight and cut it afterwards, which is right for every adapter."""
        # A stock patcher, so that the adapters, their rounding and new scales are ComfyUI's own.
        patcher = comfy.model_patcher.ModelPatcher(self._base_model, self._device, self._device)
        patcher.patches = {key: list(map(restored, row)) for key, row in patches.items()}
        patcher.backup = dict.fromkeys(patches)  # keys that are present are not backed up
        for key in patches:
            name = key.removeprefix(_PREFIX)
            streams = self._slots[name] in self._streamed
            if streams and not self._fills:
                continue
            self._unpatched.discard(name)
            self._set(name, self._converted(name, self._mapped[name], self._device))
            with failing_loudly(name):
                patcher.patch_weight_to_device(key, self._device)
            share = self._share(name, getattr(*self._slots[name]))
            (self._send_home if streams else self._set)(name, share)

    def evict(self, nbytes: float) -> list[str]:
        """Give up weights of that size, the last placed first. Returns ComfyUI's keys for them.

        `place` and `patch` bring them back.
        """
        keys = []
        for name in reversed(self._on_device() if self._placed else []):
            if nbytes <= 0:
                break
            nbytes -= quantised.stored(getattr(*self._slots[name])).nbytes
            self._set(name, self._mapped[name])
            self._unpatched.discard(name)
            self._evicted.add(self._slots[name])
            keys.append(_PREFIX + name)
        return keys

    def release(self) -> None:
        self._stop_streaming()
        self.controls.keep({})
        self._placed, self._unpatched = False, set()
        for name, tensor in self._mapped.items():
            self._set(name, tensor)

    def _on_device(self) -> list[str]:
        elsewhere = self._evicted | self._streamed.keys()
        return [name for name, slot in self._slots.items() if slot not in elsewhere]

    def _stop_streaming(self) -> None:
        if self.streamer:
            self.streamer.close()
        streamed, self.streamer, self._streamed = self._streamed, None, {}
        for name, slot in self._slots.items():
            if slot in streamed:
                self._set(name, self._mapped[name])

    def _send_home(self, name: str, weight: Tensor) -> None:
        slot = self._slots[name]
        block = self._streamed[slot]
        block.packing.store(slot, weight, block.home)
        bind({slot: block.at_home[slot]})

    def _template(self, name: str) -> Tensor:
        meta = torch.device("meta")
        return self._converted(name, self._share(name, self._mapped[name].to(meta)), meta)

    def _share(self, name: str, weight: Tensor) -> Tensor:
        cut = self._cuts.get(name)
        if cut is None:
            return weight
        if weight.shape != self._mapped[name].shape or weight.shape[cut.dim] != cut.whole:
            raise ValueError(
                f"Tensor parallel cannot split {name}: the file or a LoRA gives it the unexpected "
                f"shape {tuple(weight.shape)}. Use another split."
            )
        return quantised.take(weight, cut)

    def _placed_size(self, name: str) -> int:
        size = quantised.placed_bytes(self._mapped[name], self._dtype(name))
        cut = self._cuts.get(name)
        return size * cut.length // cut.whole if cut else size

    def _dtype(self, name: str) -> torch.dtype:
        return self._dtypes.get(name, self._mapped[name].dtype)

    def _converted(self, name: str, tensor: Tensor, device: torch.device) -> Tensor:
        self._on_weight()
        tensor = quantised.moved(tensor, device, self._dtype(name))
        if tensor.ndim == 4 and comfy.model_management.force_channels_last():
            return tensor.contiguous(memory_format=torch.channels_last)
        return tensor

    def _locate(self, name: str) -> WeightRef:
        owner, _, attribute = name.rpartition(".")
        return self._denoiser.get_submodule(owner), attribute

    def _set(self, name: str, tensor: Tensor) -> None:
        if isinstance(self._mapped[name], nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        setattr(*self._slots[name], tensor)
