"""Runs the VAE that a model patch holds, whenever the workers' copy of that patch asks for it."""

import itertools
from weakref import WeakKeyDictionary

import comfy.model_management
import torch
from comfy.sd import VAE

from ...parallel_core.runtime.patch_serializer import Reference
from ...parallel_core.runtime.payloads import Question
from ...parallel_core.runtime.remote_vae import VaeOutline

_VALUES = (bool, int, float, str, type(None), torch.dtype)

_numbers: WeakKeyDictionary[VAE, int] = WeakKeyDictionary()
_next_number = itertools.count()


def reference_to(part: object) -> Reference | None:
    """If `part` is a VAE, return what stands for it in a pickle."""
    if not isinstance(part, VAE):
        return None
    if part not in _numbers:
        _numbers[part] = next(_next_number)
    members = {name: getattr(part, name) for name in dir(part) if not name.startswith("_")}
    values: dict[str, object] = {n: v for n, v in members.items() if isinstance(v, _VALUES)}
    methods = [n for n, v in members.items() if callable(v) and not isinstance(v, torch.nn.Module)]
    objects = sorted(members.keys() - {*values, *methods})
    return ("vae", *VaeOutline(_numbers[part], values, methods, objects))


def answer(question: Question) -> object:
    """Run the VAE, and then load again whatever ComfyUI has unloaded for it."""
    vae = next(vae for vae, number in _numbers.items() if number == question["vae"])
    loaded = comfy.model_management.loaded_models(only_currently_used=True)
    result = getattr(vae, question["method"])(*question["args"], **question["kwargs"])
    if isinstance(result, torch.Tensor):  # Telling its compression or its size loads nothing.
        comfy.model_management.load_models_gpu(loaded)
    return result
