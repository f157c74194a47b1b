"""Nodes whose patches are refused, built in the ways that make a patch's node hard to find."""

import functools

import torch

from .basics import NODE_CLASS_MAPPINGS, node


class _Noise:
    def __call__(self, h, options):
        return h + torch.rand(())


def _with_noise(model):
    model = model.clone()
    model.set_model_output_block_patch(functools.partial(_on_output, _Noise()))
    return model


def _on_output(noise, h, skip, options):
    return noise(h, options), skip


_BY_NAME = {"noise": _with_noise}  # No reading of a node's code leads through this.


class _NoiseBase:
    RETURN_TYPES, FUNCTION = ("MODEL",), "main"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def main(self, model):
        return (self.patched(model),)


class NoiseByHelpers(_NoiseBase):
    def patched(self, model):
        return _with_noise(model)


class SameBaseWithoutNoise(_NoiseBase):
    def patched(self, model):
        return model.clone()


NODE_CLASS_MAPPINGS.update(NoiseByHelpers=NoiseByHelpers, SameBaseWithoutNoise=SameBaseWithoutNoise)


@node(("MODEL",), model="MODEL")
def NoiseByLookup(model):
    return (_BY_NAME["noise"](model),)


@node(("MODEL",), model="MODEL")
def PatchOfTorchAlone(model):
    """Nothing in this patch tells of its node, but the method that adds it does."""
    model = model.clone()
    model.add_weight_wrapper("diffusion_model.out.2.weight", torch.tanh)
    return (model,)
