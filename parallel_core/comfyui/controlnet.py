"""A model's ControlNets in a worker, which runs them within the denoiser's call.

ComfyUI does not tell which file a ControlNet came from. So the host describes it, as
`controlnet_config.py` says, and sends its weights.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import comfy.controlnet
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from ..layers.tensor.shard_spec import ShardSpec
from ..nested import CONTROLNET, CONTROLNETS, Inputs, Residuals
from ..offload.packing import WeightRef
from ..overrides import Overrides
from .controlnet_config import RECIPES, UNET, Config, build
from .on_demand import loading_on_use
from .second_model import SECOND_MODEL, SecondModel

# Given a network, it returns the shards that this rank keeps of its weights.
SpecsFor = Callable[[nn.Module], Mapping[WeightRef, ShardSpec]]

# These entries stand beside a ControlNet's own arguments, and are not for its forward.
_ABOUT_THE_NETWORK = ("number", "strength", "structure", CONTROLNET)
# A proof's made-up weights repeat so many values. It is a prime, so that no two rows are alike.
_MADE_UP_VALUES = 1_000_003


class _WorkerControlNet:
    """One ControlNet in a worker, with this rank's shard of its weights.

    It lives until the host no longer asks to keep it. The layers that read only the hint run
    unsplit and before the call, once for each hint, and their features take the hint's place.
    """

    def __init__(self, config: Config, specs_for: SpecsFor, device: torch.device) -> None:
        self.network: Any = build(config)
        self._specs, self._device = specs_for(self.network), device
        self._whole_shapes = {ref: getattr(*ref).shape for ref in self._specs}
        # The features are kept by hint, and then by a union ControlNet's types.
        self._features = WeakTensorKeyDictionary()

    def fill(self, weights: dict[str, Tensor]) -> None:
        for name, weight in weights.items():
            path, _, attribute = name.rpartition(".")
            ref = (self.network.get_submodule(path), attribute)
            shard = self._specs[ref].take(weight) if ref in self._specs else weight
            # Under dynamic VRAM the host's weight still has the file's dtype.
            shard = shard.to(self._device, getattr(*ref).dtype)
            setattr(*ref, nn.Parameter(shard, requires_grad=False))

    def made_up_weights(self, whole: bool) -> dict[WeightRef, Callable[[], Tensor]]:
        """Return a loader for each weight that is cut, of seeded values, `whole` or as a shard."""

        def load(ref: WeightRef, dtype: torch.dtype, seed: int) -> Tensor:
            weight = _made_up(ref[1], self._whole_shapes[ref], seed, self._device)
            return (weight if whole else self._specs[ref].take(weight)).to(dtype)

        seeds = {layer: seed for seed, layer in enumerate(self.network.modules())}
        # A row's bias stays as it is, since the first rank has it whole, and runs the reference.
        cut = (ref for ref, spec in self._specs.items() if not spec.zeroed)
        return {ref: partial(load, ref, getattr(*ref).dtype, seeds[ref[0]]) for ref in cut}

    def features(self, arguments: Inputs) -> Tensor:
        """Return what stands for the hint within the call."""
        raise NotImplementedError

    def residuals(self, arguments: Inputs) -> Residuals:
        """Run the network, with its features as the hint."""
        raise NotImplementedError


class _UNetControlNet(_WorkerControlNet):
    """A UNet's ControlNet. Its features have the latent's size, and are cut into bands."""

    def __init__(self, config: Config, specs_for: SpecsFor, device: torch.device) -> None:
        super().__init__(config, specs_for, device)
        network, self._in_call = self.network, False
        block, merge = network.input_hint_block.forward, network.union_controlnet_merge
        network.input_hint_block.forward = lambda h, *a: h if self._in_call else block(h, *a)
        network.union_controlnet_merge = lambda h, *a: h[0] if self._in_call else merge(h, *a)
        if embedding := network.control_add_embedding:
            # This layer copies from the CPU, which no CUDA graph can, so its results are cached.
            embed = embedding.forward
            kept = cache(lambda types, *where: embed(list(types), *where))
            embedding.forward = lambda types, *where: kept(tuple(types), *where)

    def features(self, arguments: Inputs) -> Tensor:
        hint, types = arguments["hint"], arguments.get("control_type", [])
        network, known = self.network, self._features.setdefault(hint, {})
        if network.control_add_embedding:
            network.control_add_embedding(types, hint.dtype, hint.device)  # This fills its cache.
        if tuple(types) not in known:
            if types and network.control_add_embedding:
                known[tuple(types)] = network.union_controlnet_merge(hint[None], types, None, None)
            else:
                known[tuple(types)] = network.input_hint_block(hint, None, None)
        return known[tuple(types)]

    def residuals(self, arguments: Inputs) -> Residuals:
        with Overrides() as overrides:
            overrides.set(self, "_in_call", True)
            return self.network(**arguments)


class _HintEncoded(Exception):
    """Ends a forward at the layer that encodes the hint. Its argument is that layer's result."""


class _TransformerControlNet(_WorkerControlNet):
    """A transformer's ControlNet. Most take a latent as their hint, which needs no encoding."""

    def __init__(
        self, config: Config, specs_for: SpecsFor, device: torch.device, denoiser: nn.Module
    ) -> None:
        super().__init__(config, specs_for, device)
        self._recipe, self._denoiser = RECIPES[config["class"]], denoiser
        self._encoded: Tensor | None = None  # These are the features of the call in progress.
        self._hint_layer = self._recipe.hint_layer(self.network)
        if self._hint_layer:
            layer = self.network.get_submodule(self._hint_layer)
            layer.forward = partial(self._encode, layer.forward)

    def features(self, arguments: Inputs) -> Tensor:
        # The denoiser's LoRAs may have changed. This copies in place, so graphs stay valid.
        for own, source in self._recipe.copied_layers(self.network).items():
            weights = self._denoiser.get_submodule(source).state_dict()
            self.network.get_submodule(own).load_state_dict(weights, strict=False)
        hint = arguments["hint"]
        if not self._hint_layer:
            return hint
        if hint not in self._features:
            self._encoded = None
            try:
                self.network(**arguments)
            except _HintEncoded as encoded:
                self._features[hint] = encoded.args[0]
        return self._features[hint]

    def residuals(self, arguments: Inputs) -> Residuals:
        self._encoded = arguments["hint"] if self._hint_layer else None
        if name := self._recipe.denoiser_argument:
            arguments = arguments | {name: self._denoiser}
        return self.network(**arguments)

    def _encode(self, forward: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
        if self._encoded is None:
            raise _HintEncoded(forward(pixels))
        return self._encoded


class ControlNets:
    """The ControlNets of one model in a worker, by the numbers that the host gave them.

    It lives as long as its `WorkerModel`. The host says before each run which ones to `keep`.

    Attributes:
        second_models: Those that a model patch holds and runs. No split enters them.
    """

    def __init__(self, denoiser: nn.Module, device: torch.device, specs_for: SpecsFor) -> None:
        self._denoiser, self._device, self._specs_for = denoiser, device, specs_for
        self._open: dict[int, _WorkerControlNet] = {}
        self.second_models: dict[int, SecondModel] = {}

    @property
    def networks(self) -> dict[int, nn.Module]:
        return {number: controlnet.network for number, controlnet in self._open.items()}

    @property
    def nbytes(self) -> int:
        weights = (weight for network in self.networks.values() for weight in network.parameters())
        whole = sum(model.nbytes for model in self.second_models.values())
        return whole + sum(weight.nbytes for weight in weights if not weight.is_meta)

    def keep(self, configs: Mapping[int, Config]) -> None:
        """Hold these ControlNets and no others. New ones have no weights until `fill`."""
        self.second_models = {
            number: self.second_models.get(number) or SecondModel(config, self._device)
            for number, config in configs.items()
            if config["class"] == SECOND_MODEL
        }
        self._open = {
            number: self._open.get(number) or self._new(config)
            for number, config in configs.items()
            if number not in self.second_models
        }

    def fill(self, number: int, weights: dict[str, Tensor]) -> None:
        (self._open.get(number) or self.second_models[number]).fill(weights)

    def for_proof(self, whole: bool) -> AbstractContextManager[None]:
        """Within this, each weight that is cut has made-up values, `whole` or as its shard.

        A worker has no file from which to take the whole weights. Any values serve to compare a
        split with the whole network, as long as both sides have the same.
        """
        each = (controlnet.made_up_weights(whole) for controlnet in self._open.values())
        return loading_on_use({ref: load for loaders in each for ref, load in loaders.items()})

    def with_features(self, inputs: Inputs) -> Inputs:
        """Replace each hint in `inputs` by its features. This comes before the split call."""
        entries = [
            entry | {"hint": self._open[entry["number"]].features(_own_arguments(entry))}
            for entry in inputs.get(CONTROLNETS, ())
        ]
        return inputs | {CONTROLNETS: entries} if entries else inputs

    def forward(self, denoise: Callable[..., object], inputs: Inputs) -> object:
        """Run the ControlNets that `inputs` list, and then `denoise`; or one ControlNet alone."""
        if CONTROLNET in inputs:
            return self._run(inputs, None)
        inputs = dict(inputs)
        for entry in inputs.pop(CONTROLNETS, ()):
            inputs["control"] = self._run(entry, inputs["control"])
        return denoise(**inputs)

    def _run(self, entry: Inputs, earlier: Residuals | None) -> Residuals:
        """Return one network's residuals, added to the `earlier` ones as ComfyUI does it."""
        merger = comfy.controlnet.ControlBase()
        merger.strength = entry["strength"]
        residuals = self._open[entry["number"]].residuals(_own_arguments(entry))
        return merger.control_merge(residuals, earlier, None)

    def _new(self, config: Config) -> _WorkerControlNet:
        if config["class"] == UNET:
            return _UNetControlNet(config, self._specs_for, self._device)
        return _TransformerControlNet(config, self._specs_for, self._device, self._denoiser)


def _own_arguments(entry: Inputs) -> Inputs:
    return {name: value for name, value in entry.items() if name not in _ABOUT_THE_NETWORK}


@cache
def _random_values() -> Tensor:
    """They are drawn on the CPU, since unlike GPUs draw unlike values from one seed."""
    return torch.randn(_MADE_UP_VALUES, generator=torch.Generator().manual_seed(0))


def _made_up(name: str, shape: torch.Size, seed: int, device: torch.device) -> Tensor:
    """Return a weight that keeps its input's scale, or a small bias."""
    values = _random_values().roll(seed * 1009).to(device)
    values = values.repeat(math.ceil(shape.numel() / len(values)))[: shape.numel()].view(shape)
    if len(shape) > 1:
        return values.mul_(shape[1:].numel() ** -0.5)
    return values / 10 + (name != "bias")
