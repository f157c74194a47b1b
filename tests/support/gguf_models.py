"""Writes small GGUF models of any type, each with a safetensors file of its dequantised weights."""

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

import random_models

QUANTISED_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")
# The `gguf` package cannot quantise to K types, so their blocks are random bytes. This says at
# which byte a block's fp16 scale lies, and for a type that has one, which scale of the minima
# follows it so that the values centre on zero.
_K_SCALES = {
    "Q2_K": (80, 1.5),
    "Q3_K": (108, None),
    "Q4_K": (0, 7.5),
    "Q5_K": (0, 15.5),
    "Q6_K": (208, None),
}


def encoded(values, kind, seed=0):
    """Return `values` as the `gguf` package stores them. A K type keeps only their spread."""
    code, array = gguf.GGMLQuantizationType[kind], values.float().numpy()
    if kind not in _K_SCALES:
        return gguf.quantize(array, code)
    size, nbytes = gguf.GGML_QUANT_SIZES[code]
    generator = np.random.default_rng(seed)
    blocks = generator.integers(0, 256, (array.size // size, nbytes), dtype=np.uint8)
    start, minimum = _K_SCALES[kind]
    factors = [1, minimum] if minimum else [1]
    scales = blocks[:, start : start + 2 * len(factors)].view(np.float16)
    scales[:] = generator.uniform(0.5, 1.5, (len(blocks), 1)) * factors
    scales[:] = scales.astype(np.float32) * (array.std() / gguf.dequantize(blocks, code).std())
    return blocks.reshape(*array.shape[:-1], -1)


def decoded(data, kind):
    return torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]).copy())


def write_gguf(path, weights, kind, architecture="flux", metadata=None):
    """Write `weights`, and return the values that the `gguf` package reads back.

    `kind` is the type of the matrices and convolutions, or a function that gives each name and
    tensor its type. As in real files, one whose rows do not fill whole blocks is reshaped.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    writer, values = gguf.GGUFWriter(path, architecture), {}
    for key, text in (metadata or {}).items():
        writer.add_string(key, text)
    for seed, (name, weight) in enumerate(weights.items()):
        own = kind(name, weight) if callable(kind) else kind if weight.ndim in (2, 4) else "F32"
        size, shape = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[own]][0], weight.shape
        if weight.numel() % size:
            own = "F16"
        elif size > 1 and shape[-1] % size:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(shape))
            weight = weight.reshape(-1, size)
        data = encoded(weight, own, seed)
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[own])
        values[name] = decoded(data, own).reshape(shape)
    finish(writer)
    return values


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_pair(path, family, kind, seed=0):
    """Write a model of that family as `path`, and its dequantised weights beside it."""
    weights = random_models.random_weights(random_models.build(family).state_dict(), seed)
    metadata = random_models.metadata_of(family)
    values = write_gguf(path, weights, kind, family.partition("-")[0], metadata)
    save_file(values, path.with_suffix(".safetensors"), metadata)
    return path, path.with_suffix(".safetensors")


def gguf_pair(server, workflow, kind, seed=0):
    """Return `workflow` with a GGUF model, and with that model's dequantised weights."""
    server.file(workflow.family)  # This skips the test if ComfyUI lacks the family.
    name = f"diffusion_models/{workflow.family} {kind} {seed}"
    if not (server.models / f"{name}.safetensors").exists():
        write_pair(server.models / f"{name}.gguf", workflow.family, kind, seed)
    return workflow.but(file=f"{name}.gguf"), workflow.but(file=f"{name}.safetensors")
