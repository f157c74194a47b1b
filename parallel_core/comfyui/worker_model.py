"""A worker's copy of a model: which weights it holds, where they are cut, and how LoRAs get in.

Every worker maps the model's file itself, and the host sends no weight of it. On its way from the
file to the device a weight takes these steps, one weight at a time:

1. `rank_weights.py` says that this rank holds it, and which shard of it. The `ShardSpec` comes
   from the policy, through `layers/tensor/sharding.py`.
2. If it has a LoRA, `WorkerModel.apply_loras` applies that to the whole weight, on this worker's
   device and with ComfyUI's own code. The host only sends the LoRA.
3. `RankWeight.cut` copies the shard out of it. Only the shard is kept.
4. The shard stays on the device, or goes to the host buffer from which its block is streamed.

A GGUF weight skips the second step. It stays quantised, and gets its LoRAs at each use.
The file is never written, so a LoRA needs no backup, and unloading copies nothing.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import comfy.model_management
import comfy.model_patcher
import torch
from torch import Tensor, nn

from ..hardware.copies import Pins, copies_for
from ..hardware.shared_memory import attach
from ..nested import Inputs
from ..offload.packing import Packing, WeightRef, bind
from ..offload.residency import OffloadBuffer, eviction_order
from ..offload.streaming import Streamed, Streamer, pin_blocks, warn_of_unpinned
from ..policies import inferred
from . import input_objects, loader
from .controlnet import ControlNets, SpecsFor
from .formats import format_of, is_quantised, stored_bytes
from .gguf.rank_loras import RankLoras, takes_loras_at_use
from .lora import Patches, failing_loudly, restored
from .on_demand import loading_on_use
from .outside_forward import casting_weights, run_method
from .rank_weights import KEY_PREFIX, RankWeight, weights_of_rank
from .source import Source

_META = torch.device("meta")


class WorkerModel:
    """One rank's weights of one model, and where each of them is.

    It lives in a worker, from the request that opens the model to the one that closes it, and so
    outlasts runs, plans with the same shards, and changes of LoRA. To load it, the worker calls
    `declare_streamable`, `stream`, `place` and `apply_loras`, in that order.

    Attributes:
        network: The module that a policy applies to.
        shard_bytes: The size of all of this rank's weights, wherever they are.
        streamer: What streams the offloaded blocks, if there are any.
        controlnets: The ControlNets that run within this model's calls.
        loras_at_use: The LoRAs of its GGUF weights.
    """

    def __init__(
        self,
        source: Source,
        device: torch.device,
        specs_for: SpecsFor,
        on_weight: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_weight` is called for each weight that moves, to show the host some progress."""
        self._device, self._on_weight = device, on_weight
        loaded = loader.load(source)
        self._base_model = loaded.patcher.model
        self._denoiser = self._base_model.diffusion_model
        self.network = loader.network_of(self._denoiser)
        inferred.attach(self.network, source.inferred)
        self._weights = weights_of_rank(self._denoiser, loaded.dtypes, specs_for(self.network))
        self.shard_bytes = sum(weight.shard_bytes for weight in self._weights.values())
        self.controlnets = ControlNets(self._denoiser, device, specs_for)
        self.loras_at_use = RankLoras(device)

        self._is_placed = False
        self._unpatched: set[RankWeight] = set()  # These are on the device, without a LoRA.
        self._with_lora: set[str] = set()  # These are the names of the weights that have a LoRA.
        self._evicted: set[WeightRef] = set()  # These have left the device since `place`.

        self.streamer: Streamer | None = None
        self._streamable: Sequence[nn.Module] = ()
        self._packings: dict[nn.Module, Packing] = {}
        self._streamed: dict[WeightRef, Streamed] = {}  # This maps a weight to its block.
        self._host_buffer: tuple[OffloadBuffer, Tensor] | None = None
        self._fills_buffer = False
        self._pins = Pins()

    @property
    def denoiser(self) -> nn.Module:
        return self._denoiser

    @property
    def weights(self) -> Collection[RankWeight]:
        return self._weights.values()

    @property
    def placed_bytes(self) -> int:
        """What this model has on the device: weights, LoRAs, ControlNets and offload's buffers."""
        if not self._is_placed:
            return 0
        weights = sum(stored_bytes(weight.current) for weight in self._resident())
        buffers = self.streamer.buffer_bytes if self.streamer else 0
        return weights + self.loras_at_use.nbytes + self.controlnets.nbytes + buffers

    def forward(self, inputs: Inputs) -> object:
        """Run the ControlNets that `inputs` name, and then the denoiser."""
        seam = getattr(self._denoiser, loader.seam_of(self._denoiser))
        return self.controlnets.forward(seam, input_objects.restored(inputs))

    def call_method(self, path: str, args: list[object], kwargs: Inputs) -> object:
        """Run one of the denoiser's methods that the host calls outside the forward."""
        with casting_weights(self._denoiser):
            return run_method(self._denoiser, path, args, kwargs)

    @contextmanager
    def for_proof(self, whole: bool) -> Iterator[None]:
        """Within this, each weight that is cut has the file's values, `whole` or as its shard.

        The whole weights come to the device one layer at a time. A LoRA would have to be applied
        to each, so neither side of a proof has the LoRAs of the weights that are cut.
        """

        def load(weight: RankWeight) -> Tensor:
            values = weight.mapped if whole else weight.cut(weight.mapped)
            return self._moved(weight, values, self._device)

        cut = (weight for weight in self._weights.values() if weight.spec)
        loaders = {w.ref: partial(load, w) for w in cut if whole or w.name in self._with_lora}
        with (
            self.streamer.unrecorded() if self.streamer else nullcontext(),
            loading_on_use(loaders),
            self.loras_at_use.without_those_of_shards(),
            self.controlnets.for_proof(whole),
        ):
            yield

    def declare_streamable(self, blocks: Sequence[nn.Module]) -> list[int]:
        """Note the blocks that offload may stream, given in the order in which they run.

        Return their sizes in `eviction_order`, which is the order in which they leave the device.
        """
        self._streamable = blocks
        by_ref = {weight.ref: weight for weight in self._weights.values()}
        for block in blocks:
            if block not in self._packings:
                refs = [(layer, name) for layer in block.modules() for name in layer._parameters]
                templates = {ref: self._template(by_ref[ref]) for ref in refs if ref in by_ref}
                self._packings[block] = Packing(templates)
        return [self._packings[blocks[index]].nbytes for index in eviction_order(len(blocks))]

    def stream(self, buffer: OffloadBuffer | None, count: int, fill: bool, pinned: int = 0) -> None:
        """Take `count` of the streamable blocks off the device, to stream them from `buffer`.

        Ranks with equal shards share one buffer, and only the one that is told to `fill` it
        writes there. Other models have `pinned` bytes of RAM already.
        """
        self._stop_streaming()
        self._fills_buffer = fill
        if buffer is None:
            return
        if self._host_buffer is None or self._host_buffer[0] != buffer:
            self._host_buffer = (buffer, attach(buffer["address"], buffer["size"]))
        unused, blocks = self._host_buffer[1], {}
        for index in eviction_order(len(self._streamable))[:count]:
            module = self._streamable[index]
            packing = self._packings[module]
            block = blocks[index] = Streamed(module, packing, unused[: packing.nbytes])
            unused = unused[packing.nbytes :]
            self._streamed |= dict.fromkeys(packing, block)
            bind(block.host_weights)
        self._unpatched = {weight for weight in self._unpatched if not self._is_streamed(weight)}
        lacks_pins = False
        if self._device.type == "cuda" and buffer["in_ram"]:
            # ComfyUI's limit holds here too. It allows nothing under --disable-pinned-memory.
            limit = getattr(comfy.model_management, "MAX_PINNED_MEMORY", math.inf)
            most_bytes = max(limit - pinned, 0) / buffer["count"]
            lacks_pins = not pin_blocks(self._pins, blocks.values(), most_bytes)
        in_order = [blocks[index] for index in sorted(blocks)]
        self.streamer = Streamer(in_order, self._device, copies_for(self._device))
        if lacks_pins:
            warn_of_unpinned(self.streamer)

    def drop_streamed(self) -> None:
        """Stop streaming, and let go of the host buffer."""
        self._stop_streaming()
        self._pins.clear()
        self._host_buffer = None

    def place(self, lora_keys: Collection[str] = ()) -> None:
        """Load the shard of every weight that has no LoRA, unless it is on the device already.

        `lora_keys` name the other weights, which `apply_loras` loads afterwards.
        """
        named = (self._weights[key.removeprefix(KEY_PREFIX)] for key in lora_keys)
        self._with_lora = {weight.name for weight in named if not takes_loras_at_use(weight)}
        self.loras_at_use.keep_only(set(lora_keys))
        self._is_placed, self._evicted = True, set()
        for weight in self._weights.values():
            if weight.name in self._with_lora or weight in self._unpatched:
                continue
            if not self._is_streamed(weight):
                weight.assign(self._moved(weight, weight.cut(weight.mapped), self._device))
                self._unpatched.add(weight)
            elif self._fills_buffer:
                # It passes through the device only to change its dtype, which a CPU is slow at.
                keeps_dtype = weight.mapped.dtype == weight.dtype
                device = weight.mapped.device if keeps_dtype else self._device
                self._offload(weight, self._moved(weight, weight.cut(weight.mapped), device))

    def apply_loras(self, lora_patches: Patches) -> None:
        """Load these weights whole, apply their LoRAs, and only then cut them.

        That order is right for every kind of adapter, and costs the memory of one whole weight.
        """
        # With a stock patcher, the adapters, their rounding and new scales are ComfyUI's own.
        patcher = comfy.model_patcher.ModelPatcher(self._base_model, self._device, self._device)
        patcher.backup = dict.fromkeys(lora_patches)  # It makes no backup of keys that are here.
        for key, row in lora_patches.items():
            weight = self._weights[key.removeprefix(KEY_PREFIX)]
            if takes_loras_at_use(weight):
                self._on_weight()
                self.loras_at_use.install(weight, row)
                continue
            if self._is_streamed(weight) and not self._fills_buffer:
                continue
            patcher.patches[key] = list(map(restored, row))
            self._unpatched.discard(weight)
            weight.assign(self._moved(weight, weight.mapped, self._device))
            with failing_loudly(weight.name):
                patcher.patch_weight_to_device(key, self._device)
            shard = weight.cut(weight.current)
            if self._is_streamed(weight):
                self._offload(weight, shard)
            else:
                weight.assign(shard)

    def load_weight(self, weight: RankWeight, lora_patches: Patches) -> None:
        """Load one weight of a model that is not placed, with any LoRAs that merge into it."""
        if weight.key in lora_patches and not takes_loras_at_use(weight):
            self.apply_loras({weight.key: lora_patches[weight.key]})
        else:
            weight.assign(self._moved(weight, weight.cut(weight.mapped), self._device))

    def evict(self, nbytes: float) -> list[str]:
        """Free at least `nbytes` for another model, beginning with the weights placed last.

        Return ComfyUI's keys of those weights. `place` and `apply_loras` bring them back.
        """
        if not self._is_placed:
            return []
        keys = []
        for weight in reversed(self._resident()):
            if nbytes <= 0:
                break
            nbytes -= stored_bytes(weight.current) + self.loras_at_use.remove(weight)
            weight.unload()
            self._unpatched.discard(weight)
            self._evicted.add(weight.ref)
            keys.append(weight.key)
        return keys

    def release(self) -> None:
        """Free all that this model has on the device. Its file stays mapped."""
        self._stop_streaming()
        self.controlnets.keep({})
        self.loras_at_use.keep_only(())
        self._is_placed, self._unpatched = False, set()
        for weight in self._weights.values():
            weight.unload()

    def _is_streamed(self, weight: RankWeight) -> bool:
        return weight.ref in self._streamed

    def _resident(self) -> list[RankWeight]:
        elsewhere = self._evicted | self._streamed.keys()
        return [weight for weight in self._weights.values() if weight.ref not in elsewhere]

    def _stop_streaming(self) -> None:
        if self.streamer:
            self.streamer.close()
        streamed, self.streamer, self._streamed = self._streamed, None, {}
        for weight in self._weights.values():
            if weight.ref in streamed:
                weight.unload()

    def _offload(self, weight: RankWeight, shard: Tensor) -> None:
        """Write `shard` into the host buffer, and point the layer at it there."""
        block = self._streamed[weight.ref]
        block.packing.write(weight.ref, shard, block.host_buffer)
        bind({weight.ref: block.host_weights[weight.ref]})

    def _template(self, weight: RankWeight) -> Tensor:
        """Return a meta tensor with the shape and format that the shard has on a device."""
        return self._moved(weight, weight.cut(weight.mapped.to(_META)), _META)

    def _moved(self, weight: RankWeight, tensor: Tensor, device: torch.device) -> Tensor:
        """Return `tensor` on `device`, in the dtype and memory format that `weight` takes."""
        self._on_weight()
        tensor = format_of(tensor).moved(tensor, device, weight.dtype)
        is_convolution = tensor.ndim == 4 and not is_quantised(tensor)
        if is_convolution and comfy.model_management.force_channels_last():
            return tensor.contiguous(memory_format=torch.channels_last)
        return tensor
