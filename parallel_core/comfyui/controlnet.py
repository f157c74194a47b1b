"""A UNet's ControlNets in a worker, which runs them within the denoiser's call.

ComfyUI does not tell which file a ControlNet came from. So the host describes it, and sends its
weights.
"""

import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import comfy.controlnet
import comfy.model_detection
import comfy.ops
import torch
from comfy.cldm.cldm import ControlNet
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from ..layers.tensor.shard_spec import ShardSpec
from ..nested import CONTROLNETS, Inputs
from ..offload.packing import WeightRef
from ..overrides import Overrides

Config = dict[str, Any]  # These are the arguments of ComfyUI's `ControlNet`.
# ComfyUI lists the residuals by the part of the UNet that they are added to.
Residuals = dict[str, list[Tensor | None]]
# Given a network, it returns the shards that this rank keeps of its weights.
SpecsFor = Callable[[nn.Module], Mapping[WeightRef, ShardSpec]]


def config_of(network: ControlNet, cast: torch.dtype | None) -> Config:
    """In the host, return what `build` needs to make the same network, or {} if it cannot."""
    if type(network) is not ControlNet:
        return {}
    weights = network.state_dict()
    config = comfy.model_detection.detect_unet_config(weights, "") or {}
    config |= {name: getattr(network, name) for name in ("num_heads", "num_head_channels", "dtype")}
    config["hint_channels"] = weights["input_hint_block.0.weight"].shape[1]
    config["union_controlnet_num_control_type"] = getattr(network, "num_control_type", None)
    config["cast"] = cast
    try:
        return config if _structure(build(config)) == _structure(network) else {}
    except (TypeError, IndexError, AssertionError):
        return {}


def build(config: Config) -> ControlNet:
    """Build the network on the meta device."""
    operations = comfy.ops.pick_operations(config["dtype"], config["cast"])
    with torch.device("meta"), Overrides() as overrides:
        if paging := sys.modules.get("comfy.memory_management"):
            overrides.set(paging, "aimdo_enabled", False)  # Otherwise linears have no parameters.
        return ControlNet(**config, operations=operations).eval()


def _structure(network: nn.Module) -> list[object]:
    """Return all that must be equal for two networks to compute alike with equal weights."""
    layers = [
        (
            name,
            type(layer).__name__,
            [getattr(layer, key, None) for key in ("heads", "attn_precision")],
        )
        for name, layer in network.named_modules()
    ]
    # A dict has no order to compare. Under dynamic VRAM a linear's weights are in the file's order.
    return [*layers, {name: weight.shape for name, weight in network.named_parameters()}]


class _WorkerControlNet:
    """One ControlNet in a worker, with this rank's shard of its weights.

    It lives until the host no longer asks to keep it. The layers that read only the hint run
    unsplit and before the call, once for each hint. Within the call they pass their input on.
    """

    def __init__(self, config: Config, specs_for: SpecsFor, device: torch.device) -> None:
        self.network = network = build(config)
        self._specs, self._device = specs_for(network), device
        # The features are kept by hint, and then by a union ControlNet's types.
        self._features = WeakTensorKeyDictionary()
        self._in_call = False
        block, merge = network.input_hint_block.forward, network.union_controlnet_merge
        network.input_hint_block.forward = lambda h, *a: h if self._in_call else block(h, *a)
        network.union_controlnet_merge = lambda h, *a: h[0] if self._in_call else merge(h, *a)
        if embedding := network.control_add_embedding:
            # This layer copies from the CPU, which no CUDA graph can, so its results are cached.
            embed = embedding.forward
            kept = cache(lambda types, *where: embed(list(types), *where))
            embedding.forward = lambda types, *where: kept(tuple(types), *where)

    def fill(self, weights: dict[str, Tensor]) -> None:
        for name, weight in weights.items():
            path, _, attribute = name.rpartition(".")
            ref = (self.network.get_submodule(path), attribute)
            shard = self._specs[ref].take(weight) if ref in self._specs else weight
            # Under dynamic VRAM the host's weight still has the file's dtype.
            shard = shard.to(self._device, getattr(*ref).dtype)
            setattr(*ref, nn.Parameter(shard, requires_grad=False))

    def features(self, hint: Tensor, types: list[int]) -> Tensor:
        """Return the hint's features, which have the latent's size."""
        network, known = self.network, self._features.setdefault(hint, {})
        if network.control_add_embedding:
            network.control_add_embedding(types, hint.dtype, hint.device)  # This fills its cache.
        if tuple(types) not in known:
            if types and network.control_add_embedding:
                known[tuple(types)] = network.union_controlnet_merge(hint[None], types, None, None)
            else:
                known[tuple(types)] = network.input_hint_block(hint, None, None)
        return known[tuple(types)]

    def run(
        self, earlier: Residuals | None, number: int, strength: float, **arguments: object
    ) -> Residuals:
        """Return this network's residuals, added to the `earlier` ones as ComfyUI does it."""
        merger = comfy.controlnet.ControlBase()
        merger.strength, self._in_call = strength, True
        try:
            return merger.control_merge(self.network(**arguments), earlier, None)
        finally:
            self._in_call = False


class ControlNets:
    """The ControlNets of one model in a worker, by the numbers that the host gave them.

    It lives as long as its `WorkerModel`. The host says before each run which ones to `keep`.
    """

    def __init__(self, device: torch.device, specs_for: SpecsFor) -> None:
        self._device, self._specs_for = device, specs_for
        self._open: dict[int, _WorkerControlNet] = {}

    @property
    def networks(self) -> list[nn.Module]:
        return [controlnet.network for controlnet in self._open.values()]

    @property
    def nbytes(self) -> int:
        return sum(w.nbytes for net in self.networks for w in net.parameters() if not w.is_meta)

    def keep(self, configs: Mapping[int, Config]) -> None:
        """Hold these ControlNets and no others. New ones have no weights until `fill`."""
        self._open = {
            number: self._open.get(number)
            or _WorkerControlNet(config, self._specs_for, self._device)
            for number, config in configs.items()
        }

    def fill(self, number: int, weights: dict[str, Tensor]) -> None:
        self._open[number].fill(weights)

    def with_features(self, inputs: Inputs) -> Inputs:
        """Replace each hint in `inputs` by its features. This comes before the split call."""
        entries = []
        for entry in inputs.get(CONTROLNETS, ()):
            types = entry.get("control_type", [])
            features = self._open[entry["number"]].features(entry["hint"], types)
            entries.append(entry | {"hint": features})
        return inputs | {CONTROLNETS: entries} if entries else inputs

    def with_residuals(self, inputs: Inputs) -> Inputs:
        """Run the ControlNets, and return the denoiser's own arguments with their residuals."""
        inputs = dict(inputs)
        for entry in inputs.pop(CONTROLNETS, ()):
            inputs["control"] = self._open[entry["number"]].run(inputs["control"], **entry)
        return inputs
