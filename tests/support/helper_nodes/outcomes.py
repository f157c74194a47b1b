"""Nodes that hold a prompt at a chosen point, or end it there, and that call a model unusually."""

import time
from pathlib import Path

import comfy.model_management
import comfy.sampler_helpers
import torch
from comfy.patcher_extension import WrappersMP

from .basics import node


def _act(marker):
    """Raise if there is no `marker`. Else make that file, and wait until the test deletes it."""
    if not marker:
        raise KeyError("another pack's fault")
    Path(marker).touch()
    while Path(marker).exists() and not comfy.model_management.processing_interrupted():
        time.sleep(0.02)


@node(("MODEL",), model="MODEL", where="STRING", step="INT", marker="STRING")
def ActsInRun(model, where, step, marker):
    """Act before the load, before a step's only prediction, or in its preview."""
    predictions = []

    def around_sampler(executor, noise, latent, sampler, sigmas, mask, callback, *args, **kwargs):
        def preview(index, *tensors):
            if (where, index + 1) == ("in the preview", step):
                _act(marker)
                # ComfyUI's own preview does so only if it is due to send one.
                comfy.model_management.throw_exception_if_processing_interrupted()
            return callback(index, *tensors)

        predictions.clear()
        if where == "before the load":
            _act(marker)
        return executor(noise, latent, sampler, sigmas, mask, preview, *args, **kwargs)

    def around_prediction(executor, *args, **kwargs):
        predictions.append(None)
        if (where, len(predictions)) == ("before a call", step):
            _act(marker)
        return executor(*args, **kwargs)

    model = model.clone()
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "acts", around_sampler)
    model.add_wrapper_with_key(WrappersMP.PREDICT_NOISE, "acts", around_prediction)
    return (model,)


@node(("LATENT",), latent="LATENT", marker="STRING")
def ActsOnLatent(latent, marker):
    _act(marker)
    return (latent,)


@node(("MODEL",), model="MODEL", level="STRING", steps="STRING")
def ReusesAtSteps(model, level, steps):
    """Answer with the last result at these steps, as other packs' caches do at some `level`."""
    results, skipped = [], set(map(int, steps.split()))

    def reusing(compute, *args, **kwargs):
        results.append(results[-1] if len(results) + 1 in skipped else compute(*args, **kwargs))
        return results[-1]

    def reusing_function(apply_model, args):
        return reusing(apply_model, args["input"], args["timestep"], **args["c"])

    model = model.clone()
    if level == "model_function_wrapper":
        model.set_model_unet_function_wrapper(reusing_function)
    else:
        model.add_wrapper_with_key(level, "reuses", reusing)
    return (model,)


@node(("LATENT",), model="MODEL", prompt="CONDITIONING", latent="LATENT", how="STRING")
def CallsWithoutSampler(model, prompt, latent, how):
    """Call the model twice, as a node with a loop of its own does. It never cleans up."""
    samples = latent["samples"]
    if "prepares" in how:
        conds = {"positive": comfy.sampler_helpers.convert_cond(prompt)}
        comfy.sampler_helpers.prepare_sampling(model, samples.shape, conds, model.model_options)
    else:
        comfy.model_management.load_models_gpu([model])
    for sigma in (0.9, 0.5):
        samples = model.model.apply_model(samples, torch.tensor([sigma]), c_crossattn=prompt[0][0])
    if "fails" in how:
        _act("")
    return ({"samples": samples},)
