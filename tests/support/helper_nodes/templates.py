"""Encoders under which the templates' stock nodes still run, a check of results and a fault."""

import zlib
from types import SimpleNamespace

import torch

from .basics import NODE_CLASS_MAPPINGS, node


@node(("CLIP",), width="INT", pooled="INT")
def StandInTextEncoder(width, pooled):
    def encode(text):
        seeded = NODE_CLASS_MAPPINGS["SeededConditioning"].run
        return seeded(zlib.crc32(text.encode()), 77, width, pooled)[0]

    return (SimpleNamespace(tokenize=lambda text, **_: text, encode_from_tokens_scheduled=encode),)


@node(("CLIP_VISION",))
def StandInVisionEncoder():
    return (SimpleNamespace(encode_image=lambda *_, **__: SimpleNamespace(mm_projected=None)),)


@node((), output=True, latent="LATENT", images="IMAGE")
def DescribeResult(latent, images):
    """Describe the result before a file format can hide values that are not finite."""
    finite = all(torch.isfinite(tensor).all() for tensor in (latent["samples"], images))
    result = {"finite": finite, "shape": list(images.shape), "spread": images.std().item()}
    return {"ui": {"described": [result]}}


@node(("MODEL",), model="MODEL", message="STRING")
def FailInTheModel(model, message):
    def fail(hidden, options):
        raise RuntimeError(message)

    model = model.clone()
    model.set_model_input_block_patch(fail)
    return (model,)
