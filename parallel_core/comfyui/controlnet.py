"""A UNet's ControlNets in a worker, which runs them within the denoiser's call.

ComfyUI does not tell which file a ControlNet came from. So the host describes it, and sends its
weights.
"""

import sys
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import Any

import comfy.cldm.cldm
import comfy.controlnet
import comfy.model_detection
import comfy.ops
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from ..layers.tensor.shard_spec import ShardSpec
from ..nested import CONTROLS, Inputs
from ..offload.packing import WeightRef
from ..overrides import Overrides

Config = dict[str, Any]
CutsFor = Callable[[nn.Module], Mapping[WeightRef, ShardSpec]]


def config_of(network: Any, cast: torch.dtype | None) -> Config:
    """What `build` needs to make the same network. It is empty if that cannot be done."""
    if type(network) is not comfy.cldm.cldm.ControlNet:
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


def build(config: Config) -> Any:
    """With no weights yet."""
    operations = comfy.ops.pick_operations(config["dtype"], config["cast"])
    with torch.device("meta"), Overrides() as overrides:
        if paging := sys.modules.get("comfy.memory_management"):
            overrides.set(paging, "aimdo_enabled", False)  # or linears would have no parameters
        return comfy.cldm.cldm.ControlNet(**config, operations=operations).eval()


def _structure(network: nn.Module) -> list[Any]:
    layers = [
        (
            name,
            type(layer).__name__,
            [getattr(layer, key, None) for key in ("heads", "attn_precision")],
        )
        for name, layer in network.named_modules()
    ]
    return [*layers, *((name, w.shape) for name, w in network.named_parameters())]


class _Control:
    """What depends on the hint alone is computed once, and whole, before the call."""

    def __init__(self, config: Config, cuts_for: CutsFor, device: torch.device) -> None:
        self.network = network = build(config)
        self._cuts, self._device = cuts_for(network), device
        self._features = WeakTensorKeyDictionary()  # by hint, and then by a union's types
        self._in_call = False
        block, merge = network.input_hint_block.forward, network.union_controlnet_merge
        network.input_hint_block.forward = lambda h, *a: h if self._in_call else block(h, *a)
        network.union_controlnet_merge = lambda h, *a: h[0] if self._in_call else merge(h, *a)
        if embedding := network.control_add_embedding:  # it uploads, as no CUDA graph could
            embed = embedding.forward
            kept = cache(lambda types, *where: embed(list(types), *where))
            embedding.forward = lambda types, *where: kept(tuple(types), *where)

    def fill(self, weights: dict[str, Tensor]) -> None:
        for name, weight in weights.items():
            path, _, attribute = name.rpartition(".")
            slot = (self.network.get_submodule(path), attribute)
            share = self._cuts[slot].take(weight) if slot in self._cuts else weight
            share = share.to(self._device, getattr(*slot).dtype)  # a paged one has the file's
            setattr(*slot, nn.Parameter(share, requires_grad=False))

    def features(self, hint: Tensor, types: list[int]) -> Tensor:
        network, known = self.network, self._features.setdefault(hint, {})
        if network.control_add_embedding:
            network.control_add_embedding(types, hint.dtype, hint.device)
        if tuple(types) not in known:
            if types and network.control_add_embedding:
                known[tuple(types)] = network.union_controlnet_merge(hint[None], types, None, None)
            else:
                known[tuple(types)] = network.input_hint_block(hint, None, None)
        return known[tuple(types)]

    def run(self, earlier: Any, number: int, strength: float, **arguments: Any) -> Any:
        """Its residuals, added to the `earlier` ones as ComfyUI does it."""
        merger = comfy.controlnet.ControlBase()
        merger.strength, self._in_call = strength, True
        try:
            return merger.control_merge(self.network(**arguments), earlier, None)
        finally:
            self._in_call = False


class Controls:
    def __init__(self, device: torch.device, cuts_for: CutsFor) -> None:
        self._device, self._cuts_for = device, cuts_for
        self._open: dict[Hashable, _Control] = {}

    @property
    def networks(self) -> list[nn.Module]:
        return [control.network for control in self._open.values()]

    @property
    def nbytes(self) -> int:
        return sum(w.nbytes for net in self.networks for w in net.parameters() if not w.is_meta)

    def keep(self, configs: Mapping[int, Config]) -> None:
        """Hold these, by number, and no others. The new ones are to be filled."""
        self._open = {
            number: self._open.get(number) or _Control(config, self._cuts_for, self._device)
            for number, config in configs.items()
        }

    def fill(self, number: int, weights: dict[str, Tensor]) -> None:
        self._open[number].fill(weights)

    def with_features(self, inputs: Inputs) -> Inputs:
        """Each hint gives way to its features, which have the latent's size."""
        entries = []
        for entry in inputs.get(CONTROLS, ()):
            types = entry.get("control_type", [])
            features = self._open[entry["number"]].features(entry["hint"], types)
            entries.append(entry | {"hint": features})
        return inputs | {CONTROLS: entries} if entries else inputs

    def with_residuals(self, inputs: Inputs) -> Inputs:
        """The denoiser's own arguments."""
        inputs = dict(inputs)
        for entry in inputs.pop(CONTROLS, ()):
            inputs["control"] = self._open[entry["number"]].run(inputs["control"], **entry)
        return inputs
