"""Makes nodes' patches and attention overrides fit to travel to the workers, or refuses them."""

import dis
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakSet

import cloudpickle
import comfy.cli_args
import comfy.model_patcher
import folder_paths
from torch import nn

from ...parallel_core import nested
from ...parallel_core.runtime.patch_serializer import PatchSerializer, SerializedPatches
from . import refusals

# Of the denoisers in the host. A copy of one would lack its LoRAs.
_HOST_LAYERS: WeakSet[nn.Module] = WeakSet()


def note_layers(base_model: Any) -> None:
    _HOST_LAYERS.update([base_model, *base_model.diffusion_model.modules()])


def packed(serializer: PatchSerializer, entries: dict[str, dict[str, Any]]) -> SerializedPatches:
    """`entries` are for `transformer_options`, by kind."""
    with _nodes_by_value():
        try:
            return serializer.pack(entries, _inspect)
        except Exception as error:
            for kind, values in entries.items():  # one by one now, to name the right node
                for leaf in nested.leaves(values):
                    _check_travels(kind, leaf)
            raise error


def _check_travels(kind: str, value: Any) -> None:
    try:
        PatchSerializer().pack({kind: value}, _inspect)
    except Exception as error:
        reason = str(error) if isinstance(error, _Unfit) else f"cannot be pickled ({error})"
        if kind == "override":
            refusals.refuse(f"the attention override of {refusals.node_of(value)}, which {reason}")
        refusals.refuse_patches([value], reason)


class _Unfit(Exception):
    pass


def _inspect(kind: str, part: Any) -> None:
    if isinstance(part, comfy.model_patcher.ModelPatcher):
        raise _Unfit("runs a model of its own, which ComfyUI loads and unloads")
    if type(part).__module__.startswith("comfy_aimdo"):  # these hold the host's addresses
        raise _Unfit("has weights that ComfyUI pages, unless it runs with --disable-dynamic-vram")
    if isinstance(part, nn.Module) and part in _HOST_LAYERS:
        raise _Unfit("holds layers of the model itself")
    # cloudpickle would give each function its own copy of a variable that two of them share.
    if kind == "patches" and isinstance(part, FunctionType) and _assigns_outside(part.__code__):
        raise _Unfit("keeps state in its node's variables")


@lru_cache(maxsize=1024)
def _assigns_outside(code: CodeType) -> bool:
    steps = dis.get_instructions(code)
    return any(s.opname == "STORE_DEREF" and s.argval in code.co_freevars for s in steps)


@contextmanager
def _nodes_by_value() -> Iterator[None]:
    """ComfyUI imports its extra nodes and all packs under names that workers cannot import."""
    extras = Path(comfy.cli_args.__file__).resolve().parents[1] / "comfy_extras"
    folders = (*folder_paths.get_folder_paths("custom_nodes"), str(extras))
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = {
        module
        for module in list(sys.modules.values())
        # Not `getattr`, which would wake lazy modules.
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and file.startswith(folders)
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
