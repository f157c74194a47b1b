"""Pickles nodes' model patches and attention overrides for the workers, or refuses them."""

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType
from weakref import WeakSet

import cloudpickle
import comfy.cli_args
import folder_paths
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from torch import nn

from ...parallel_core import nested
from ...parallel_core.foreign_code import file_of_module
from ...parallel_core.runtime.patch_serializer import (
    PatchSerializer,
    Reference,
    SerializedPatches,
    try_pickling,
)
from ...parallel_core.runtime.withheld import Withheld
from . import node_names, refusals
from .comfy_types import Options

# It returns what stands for a part in the pickle, or None. It may raise `CannotTravel`.
Refer = Callable[[object], Reference | None]

# No model patch may take a layer of a host's denoiser along, since the copy would lack its LoRAs.
_HOST_LAYERS: WeakSet[nn.Module] = WeakSet()


def register_host_layers(base_model: BaseModel) -> None:
    """From now on, refuse any model patch that refers to a layer of this model."""
    _HOST_LAYERS.update([base_model, *base_model.diffusion_model.modules()])


def serialize_patches(
    serializer: PatchSerializer, entries: dict[str, Options], refer: Refer = lambda _: None
) -> SerializedPatches:
    """Pickle options that hold code. `entries` has them by kind, as "override" or "patches"."""
    with nodes_by_value():
        try:
            return serializer.serialize(entries, partial(_inspect, refer))
        except Exception as error:
            # Try each part by itself, so that the error names the right node.
            for kind, values in entries.items():
                for leaf in nested.leaves(values):
                    _check_serializable(refer, kind, leaf)
            raise error


def withholding_unfit(options: Options, refer: Refer) -> Options:
    """Return `options` with a `Withheld` for each value that cannot travel."""

    def travelling(name: str, value: object) -> object:
        try:
            try_pickling(value, partial(_inspect, refer, "patches"))
        except Exception:  # An object's own code takes part in pickling, and may raise anything.
            return Withheld(name, type(value).__name__, callable(value))
        return value

    with nodes_by_value():
        return {name: travelling(name, value) for name, value in options.items()}


def _inspect(refer: Refer, kind: str, part: object) -> Reference | None:
    if (reference := refer(part)) is None:
        check_part(kind, part)
    return reference


def _check_serializable(refer: Refer, kind: str, value: object) -> None:
    try:
        try_pickling(value, partial(_inspect, refer, kind))
    except Exception as error:
        reason = str(error) if isinstance(error, CannotTravel) else f"cannot be pickled ({error})"
        if kind == "override":
            refusals.refuse(
                f"the attention override of {node_names.node_of(value)}, which {reason}"
            )
        refusals.refuse_model_patches([value], reason)


class CannotTravel(Exception):
    """A copy of this object would not act as the original does. The message says why."""


def check_part(kind: str, part: object) -> None:
    """The serializer calls this for each object that it pickles."""
    if isinstance(part, ModelPatcher):
        raise CannotTravel("holds a model of its own, and does not list it for ComfyUI to load")
    if type(part).__module__.startswith("comfy_aimdo"):  # Its objects hold the host's addresses.
        raise CannotTravel(
            "has weights that ComfyUI pages, unless it runs with --disable-dynamic-vram"
        )
    if isinstance(part, nn.Module) and part in _HOST_LAYERS:
        raise CannotTravel("holds layers of the model itself")
    # cloudpickle would give each function its own copy of a variable that two of them share.
    if kind == "patches" and isinstance(part, FunctionType) and _assigns_nonlocal(part.__code__):
        raise CannotTravel("keeps state in its node's variables")


@lru_cache(maxsize=1024)
def _assigns_nonlocal(code: CodeType) -> bool:
    instructions = dis.get_instructions(code)
    return any(i.opname == "STORE_DEREF" and i.argval in code.co_freevars for i in instructions)


@contextmanager
def nodes_by_value() -> Iterator[None]:
    """Pickle the code of packs and of ComfyUI's extra nodes, whose modules no worker can import."""
    extras = Path(comfy.cli_args.__file__).resolve().parents[1] / "comfy_extras"
    folders = (*folder_paths.get_folder_paths("custom_nodes"), str(extras))
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = {
        module
        for module in list(sys.modules.values())
        if file_of_module(module).startswith(folders)
        and module.__name__ in sys.modules
        and module.__name__ not in registered
    }
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in {module.__name__: module for module in modules}.values():
            cloudpickle.unregister_pickle_by_value(module)
