"""Decodes random latents with small VAEs, through a server."""

import uuid

import pytest
from safetensors.torch import load_file

import random_models
from comfy_server import Graph
from support import tiny_vaes

SHAPES = {
    "sd": (2, 4, 7, 3),
    "flux": (1, 16, 5, 4),
    "flux2": (1, 16, 3, 2),
    "hunyuan": (1, 16, 3, 4, 1),
    "wan": (2, 16, 4, 5, 3),
    "wan22": (1, 48, 3, 3, 1),
    **{kind: tiny_vaes.SHAPES[kind] for kind in ("ltx-0.9.5", "ltx-2.3")},
}


def vae_file(server, kind):
    if kind.startswith("ltx") and not tiny_vaes.HAS_LTX_2:
        pytest.skip("this ComfyUI builds LTX's VAE only at its real size")
    path = server.models / "vae" / f"{kind}.safetensors"
    if not path.exists():
        write = tiny_vaes.write_ltx_vae if kind.startswith("ltx") else random_models.write_vae
        write(path, kind)
    return path.name


def decoded(server, kind, shape, node, change=None, audio="", **inputs):
    graph = Graph()
    vae = graph.add("VAELoader", vae_name=vae_file(server, kind) if kind in SHAPES else kind)
    vae = graph.add(change, vae=vae) if change else vae
    samples = graph.add("RandomLatent", shape=" ".join(map(str, shape)))
    if audio:
        sound = graph.add("RandomLatent", shape=audio)
        samples = graph.add("LTXVConcatAVLatent", video_latent=samples, audio_latent=sound)
    samples = graph.add("AsIfSampled", samples=samples, vae=vae, nonce=uuid.uuid4().hex)
    image = graph.add(node, samples=samples, vae=vae, **inputs)
    # With the same name, ComfyUI would answer a repeat from its cache and save no file.
    name = uuid.uuid4().hex
    graph.add("SaveLatent", samples=graph.add("AsLatent", image=image), filename_prefix=name)
    (entry,) = server.run(graph)["latents"]
    return load_file(server.output_path(entry))["latent_tensor"]
