"""Nodes that leave objects among a model's options and arguments, as samplers and caches do."""

import contextlib
import copy
import itertools
import threading

import torch

from .basics import node


class _Notes:
    def __init__(self, gain, guarded):
        self.gain = gain
        self.lock = threading.Lock() if guarded else None


def _before_each_call(model, change):
    """Return a clone whose calls get `change(conditioning, options, the call's number)`."""
    numbers = itertools.count()

    def wrapper(apply_model, call):
        conditioning = dict(call["c"])
        options = conditioning["transformer_options"] = dict(conditioning["transformer_options"])
        change(conditioning, options, next(numbers))
        return apply_model(call["input"], call["timestep"], **conditioning)

    model = model.clone()
    model.set_model_unet_function_wrapper(wrapper)
    return model


@node(("MODEL",), model="MODEL")
def SamplerNotes(model):
    """Like RES4LYF's samplers and TeaCache, leave things that only its own code would read."""

    def change(conditioning, options, number):
        options["sampler_notes"] = _Notes(number, guarded=False)
        options["sampler_guard"] = _Notes(number, guarded=True)
        options["sampler_model"] = model
        options["sampler_stage"] = number
        options["sampler_history"] = torch.zeros(number + 1)
        options["cache_device"] = torch.device("cpu")
        conditioning["sampler_handle"] = _Notes(number, guarded=True)

    return (_before_each_call(model, change),)


def _swallowing(options):
    with contextlib.suppress(Exception):
        return options["pack_notes"].gain
    return 1.0


_READERS = {
    "get": lambda options: options.get("pack_notes").gain,
    "copy": lambda options: getattr({**copy.copy(options)}["pack_notes"], "gain", 1.0),
    "search": lambda options: next((v.gain for v in options.values() if isinstance(v, _Notes)), 1),
    "swallow": _swallowing,
    "in": lambda options: 0.5 if "pack_notes" in options else 1.0,
}


@node(("MODEL",), model="MODEL", how="STRING", guarded="BOOLEAN", by="STRING")
def ReadNotes(model, how, guarded, by):
    """Scale the model's tokens by what a patch or an override reads from a changing object."""
    read = _READERS[how]

    def change(conditioning, options, number):
        gain = 0.4 + 0.2 * float(options["sigmas"].max())
        options["pack_notes"] = _Notes(gain, guarded)

    def in_a_blocks_place(args, extra):
        output = extra["original_block"](args)
        return output | {"img": output["img"] * read(args["transformer_options"])}

    def override(kernel, *args, **options):
        return kernel(*args, **options) * read(options["transformer_options"])

    model = _before_each_call(model, change)
    if by == "override":
        model.model_options["transformer_options"]["optimized_attention_override"] = override
    else:
        model.set_model_patch_replace(in_a_blocks_place, "dit", "double_block", 1)
    return (model,)


class _RopeSettings:
    def get(self, name, default):
        return 2.0 if name == "scale_x" else default


@node(("MODEL",), model="MODEL", where="STRING")
def ObjectForTheModel(model, where):
    """Give Wan an object that its own code reads."""

    def change(conditioning, options, number):
        if where == "option":
            options["rope_options"] = _RopeSettings()
        else:
            conditioning["reference_latent"] = _RopeSettings()

    return (_before_each_call(model, change),)
