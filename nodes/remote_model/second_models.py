"""Hands the workers the networks that model patches hold, such as Z-Image's ControlNet.

A patch lists them in its `models()`, for ComfyUI to load. They go to the workers instead, as
ControlNets do: once, before a run, counted in their memory. The patch's pickle only refers to them.
"""

import copyreg
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ...parallel_core.comfyui.second_model import SECOND_MODEL, own_attributes, settings_of
from ...parallel_core.layers.model_patches import model_patches_in
from ...parallel_core.runtime.job import ControlNetSpec, controlnet_numbers
from ...parallel_core.runtime.messages import is_plain_tensor
from ...parallel_core.runtime.patch_serializer import Reference
from .comfy_types import Options
from .patch_pickling import CannotTravel, check_part, nodes_by_value

_CHANGES = ("patches", "object_patches", "weight_wrapper_patches", "hook_patches", "injections")


@dataclass(frozen=True)
class _Description:
    """A network as the workers have it. Equal ones need not travel again."""

    config: dict[str, Any]
    addresses: list[int]  # A tensor that is replaced, or that ComfyUI moves, gets another.
    settings: list[tuple[str, object]]
    number: int = field(default_factory=lambda: next(controlnet_numbers), compare=False)


_descriptions: WeakKeyDictionary[nn.Module, _Description] = WeakKeyDictionary()
_obstacles: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()


def _patchers_in(model_options: Options) -> list[ModelPatcher]:
    """Return the second models of all model patches, each once."""
    patches = (patch for *_, patch in model_patches_in(model_options) if hasattr(patch, "models"))
    return list(dict.fromkeys(patcher for patch in patches for patcher in patch.models()))


def specs_of(model_options: Options) -> tuple[ControlNetSpec, ...]:
    """Describe those that can travel. The first call refuses any other, by its node's name."""
    specs = []
    for network in dict.fromkeys(patcher.model for patcher in _patchers_in(model_options)):
        try:
            specs.append(_spec_of(network))
        except CannotTravel as reason:
            _obstacles[network] = str(reason)
        except Exception as error:  # A class's own code takes part in pickling.
            _obstacles[network] = f"holds a second model that cannot be pickled ({error})"
    return tuple(specs)


class SecondModelReferences:
    """Stands in for the parts of a run's second models, as its model patches are pickled."""

    def __init__(self, specs: Sequence[ControlNetSpec]) -> None:
        numbers = {spec.number for spec in specs}
        self._placed = {net: own for net, own in _descriptions.items() if own.number in numbers}
        self._layers = {
            layer: (SECOND_MODEL, own.number, path)
            for network, own in self._placed.items()
            for path, layer in network.named_modules()
        }

    def __call__(self, part: object) -> Reference | None:
        if isinstance(part, nn.Module):
            return self._layers.get(part)
        if not isinstance(part, ModelPatcher):
            return None
        if (placed := self._placed.get(part.model)) is None:
            if obstacle := _obstacles.get(part.model):
                raise CannotTravel(obstacle)
            return None
        if any(getattr(part, changes) for changes in _CHANGES):
            raise CannotTravel("holds a second model with LoRAs or patches of its own")
        if settings_of(part.model) != placed.settings:
            raise CannotTravel("holds a second model that changes during the run")
        return (SECOND_MODEL, placed.number, None)


def _spec_of(network: nn.Module) -> ControlNetSpec:
    pickler = _NetworkPickler(stream := io.BytesIO(), network)
    with nodes_by_value():
        pickler.dump(network)
    config = {"class": SECOND_MODEL, "pickle": stream.getvalue(), "tensors": pickler.forms}
    addresses = [tensor.data_ptr() for tensor in pickler.tensors.values()]
    if (new := _Description(config, addresses, settings_of(network))) != _descriptions.get(network):
        _descriptions[network] = new
    _obstacles.pop(network, None)
    nbytes = sum(
        pickler.tensors[name].numel() * dtype.itemsize
        for name, (dtype, _, stays_in_ram) in pickler.forms.items()
        if not stays_in_ram
    )
    number = _descriptions[network].number
    return ControlNetSpec(number, config, pickler.tensors, nbytes, is_second_model=True)


class _NetworkPickler(cloudpickle.Pickler):
    """Pickles a network without its tensors, and without ComfyUI's notes on loading it.

    Attributes:
        tensors: The tensors that were left out, by the names that stand for them.
        forms: For each of those: its dtype on a device, whether it is a parameter, and whether it
            stays in RAM.
    """

    def __init__(self, stream: io.BytesIO, network: nn.Module) -> None:
        super().__init__(stream)
        self.tensors: dict[str, Tensor] = {}
        self.forms: dict[str, tuple[torch.dtype, bool, bool]] = {}
        self._names: dict[int, str] = {}
        # Under dynamic VRAM a weight has its file's dtype, and its layer notes the one to use.
        self._dtypes = {
            id(weight): getattr(layer, f"{name}_comfy_model_dtype", None) or weight.dtype
            for layer in network.modules()
            for name, weight in (layer._parameters | layer._buffers).items()
            if weight is not None
        }

    def persistent_id(self, part: object) -> str | None:
        if isinstance(part, torch.device) and part.type != "cpu":
            return "device"
        if not isinstance(part, Tensor):
            check_part("patches", part)
            return None
        if not is_plain_tensor(part):
            raise CannotTravel(f"holds a second model with {type(part).__name__} weights")
        name = self._names.setdefault(id(part), str(len(self._names)))
        self.tensors[name] = part
        stays_in_ram = id(part) not in self._dtypes and part.is_cpu
        dtype = self._dtypes.get(id(part), part.dtype)
        self.forms[name] = (dtype, isinstance(part, nn.Parameter), stays_in_ram)
        return name

    def reducer_override(self, part: object) -> object:
        if isinstance(part, nn.Module):
            return copyreg.__newobj__, (type(part),), own_attributes(part)  # type: ignore[attr-defined]
        return super().reducer_override(part)
