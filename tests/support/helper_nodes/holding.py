"""Nodes that hold a prompt up for as long as a file exists, so that a test can look at the page."""

import os
import time

import comfy.model_management

from .basics import node


def _wait_while_there(path):
    while os.path.exists(path):
        comfy.model_management.throw_exception_if_processing_interrupted()
        time.sleep(0.05)


@node(("LATENT",), latent="LATENT", path="STRING")
def HoldsBeforeSampling(latent, path):
    _wait_while_there(path)
    return (latent,)


@node(("MODEL",), model="MODEL", step="INT", path="STRING")
def HoldsInStep(model, step, path):
    """`step` counts from 1."""

    def after_cfg(args):
        sigmas = args["model_options"]["transformer_options"]["sample_sigmas"]
        if (sigmas - args["sigma"][0]).abs().argmin() + 1 == step:
            _wait_while_there(path)
        return args["denoised"]

    model = model.clone()
    model.set_model_sampler_post_cfg_function(after_cfg)
    return (model,)
