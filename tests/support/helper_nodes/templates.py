"""Encoders under which the templates' stock nodes still run, a check of results and a fault."""

import zlib
from functools import partial
from types import SimpleNamespace
from unittest import mock

import comfy.sd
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


@node(("VAE",))
def StandInAudioVAE():
    """It has what the nodes of LTX and MiniMax H3 ask for, and decodes a second of silence."""
    model = SimpleNamespace(
        latent_frequency_bins=16,
        num_of_latents_from_frames=lambda frames, _: frames,
        output_sample_rate=44100,
    )
    silence = torch.zeros(1, 44100, 2)
    return (SimpleNamespace(latent_channels=8, first_stage_model=model, decode=lambda _: silence),)


@node(("VAE",))
def SmallMiniMaxVAE():
    """Have ComfyUI build MiniMax H3's VAE around a small random decoder. It cannot encode."""
    from comfy.ldm.minimax import vae as source

    small = partial(source.ViT3DDecoder, num_layers=1, heads=2, dim_head=16)
    telling = {"decoder.transformer_blocks.0.scale1": torch.ones(32)}
    telling["encoder.down.5.block.0.conv1.weight"] = torch.ones(1)
    with mock.patch.multiple(source, ViT3DDecoder=small, EncoderFCN3D=torch.nn.Identity):
        vae = comfy.sd.VAE(sd=telling)
    for weight in vae.first_stage_model.parameters():
        weight.data.normal_(std=0.3)
    return (vae,)


@node((), output=True, latent="LATENT", images="IMAGE")
def DescribeResult(latent, images):
    """Describe the result before a file format can hide values that are not finite."""
    finite = all(torch.isfinite(tensor).all() for tensor in (*latent["samples"].unbind(), images))
    result = {"finite": finite, "shape": list(images.shape), "spread": images.std().item()}
    return {"ui": {"described": [result]}}


@node(("MODEL",), model="MODEL", message="STRING")
def FailInTheModel(model, message):
    def fail(hidden, options):
        raise RuntimeError(message)

    model = model.clone()
    model.set_model_input_block_patch(fail)
    return (model,)
