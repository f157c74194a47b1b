"""Seeded random models that ComfyUI's stock loaders accept, for tests and benchmarks.

Weights have variance 1 / fan-in, no layer starts at zero and attention is far from uniform, so
that a wrong split shows in the result.
"""

import copy
import importlib
import inspect
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file

from environment import ROOT, comfyui_dir
from families import FAMILIES, Family

# The root comes last, so that the pack's nodes/ cannot hide ComfyUI's nodes.py.
sys.path.append(str(ROOT))

_Shapes = dict[str, tuple[int, ...]]

_PREFIX = "model.diffusion_model."
_REPEATED_VALUES = 4_000_037  # It is a prime, so that no two rows of a matrix are alike
_SHARPENED = ("to_q.weight", "to_k.weight", "q_linear.weight", "query_norm.weight", "q_norm.weight")


def import_comfy(device: str = "cpu", **flags: object) -> None:
    """Make ComfyUI's `comfy` package usable in this process, as if started with `flags`."""
    if "comfy.sd" not in sys.modules:
        from parallel_core.comfyui.setup import imitate_host

        imitate_host(torch.device(device), str(comfyui_dir()), flags, [])


def build(family: str | Family, dtype: torch.dtype | None = None) -> torch.nn.Module:
    """Build ComfyUI's own class, on the meta device."""
    import_comfy()
    import comfy.ops

    family = FAMILIES[family] if isinstance(family, str) else family
    module, _, name = family.model_class.rpartition(".")
    model_class = getattr(importlib.import_module(f"comfy.ldm.{module}"), name)
    config = copy.deepcopy(family.config) | ({"dtype": dtype} if dtype else {})
    # An older ComfyUI does not know these, at least in some families.
    for name in ("txt_ids_dims", "meanflow_sum", "vec_in_dim"):
        if name not in inspect.getsource(sys.modules[model_class.__module__]):
            config.pop(name, None)
    return model_class(**config, device="meta", operations=comfy.ops.disable_weight_init).eval()


def random_inputs(
    family: Family,
    batch: int,
    size: Sequence[int],
    dtype: torch.dtype,
    device: torch.device | str = "cpu",
) -> tuple[list[Any], dict[str, object]]:
    """Return a denoiser's arguments. `size` is the latent's frames, if any, height and width."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(batch, *shape, generator=generator).to(device, dtype)

    named: dict[str, object] = {name: random(*shape) for name, shape in family.extras.items()}
    named["context"] = random(family.tokens, family.context_width)
    if "lumina" in family.model_class:
        named["num_tokens"] = family.tokens
    if "Vace" in family.model_class:
        named |= {"vace_context": random(1, 96, *size), "vace_strength": [1.0]}
    latent, timestep = random(family.channels, *size), torch.full((batch,), 0.5, device=device)
    if "lightricks" in family.model_class:
        named["attention_mask"] = None
    return [[latent, random(*family.audio)] if family.audio else latent, timestep], named


def random_weights(
    shapes: Mapping[str, torch.Tensor], seed: int = 0, dtype: torch.dtype = torch.float16
) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, like in shapes.items():
        values = torch.randn(like.shape, generator=generator)
        if like.ndim > 1:
            values *= like[0].numel() ** -0.5
        elif name.endswith("bias"):
            values = 0.2 + 0.1 * values
        else:
            values = 1 + 0.2 * values
        if name.endswith(_SHARPENED):
            values *= 1.5
        weights[name] = values.to(dtype)
    return weights


def write_model(
    path: Path, family: str, seed: int = 0, extras: Mapping[str, torch.Tensor] | None = None
) -> Path:
    """Write a checkpoint, or a bare diffusion model if `path` is in `diffusion_models`."""
    prefix = "" if path.parent.name == "diffusion_models" else _PREFIX
    weights = random_weights(build(family).state_dict(), seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = {prefix + name: value for name, value in weights.items()} | dict(extras or {})
    save_file(tensors, path, metadata_of(family))
    return path


def metadata_of(family: str) -> dict[str, str] | None:
    """Return what the family's file must hold beside its tensors."""
    if not FAMILIES[family].in_metadata:
        return None
    return {"config": json.dumps({"transformer": FAMILIES[family].config})}


def write_model_quickly(path: Path, family: str) -> Path:
    """Write a bare diffusion model for benchmarks, as fast as the disk takes it.

    Matrices of one scale repeat the same few million values, which time like any others.
    """
    shapes, header, end = build(family).state_dict(), {}, 0
    for name, like in shapes.items():
        start, end = end, end + 2 * like.numel()
        header[name] = {"dtype": "F16", "shape": like.shape, "data_offsets": (start, end)}
    metadata = metadata_of(family)
    text = json.dumps(header | ({"__metadata__": metadata} if metadata else {})).encode()
    text += b" " * (-len(text) % 8)
    noise = torch.randn(_REPEATED_VALUES, generator=torch.Generator().manual_seed(0))
    scaled = cache(lambda fan_in: (noise * fan_in**-0.5).half().numpy())
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, like in shapes.items():
            if like.ndim < 2:
                file.write(random_weights({name: like})[name].numpy().tobytes())
                continue
            for done in range(0, like.numel(), _REPEATED_VALUES):
                file.write(scaled(like[0].numel())[: like.numel() - done])
    return path


def build_vae(kind: str, wan_width: int = 16) -> torch.nn.Module:
    """`kind` is sd, flux, flux2, hunyuan, wan or wan22. ComfyUI forces most of their widths."""
    import_comfy()
    import comfy.sd

    # ComfyUI knows each kind by these few keys, and builds the rest.
    plain: _Shapes = {"decoder.up.3.upsample.conv.weight": (1,)}
    wan: _Shapes = {"decoder.middle.0.residual.0.gamma": (1,)}
    quantised: _Shapes = {"post_quant_conv.weight": (1, 16 if kind == "hunyuan" else 4)}
    telling = {
        "sd": plain | quantised | {"decoder.conv_in.weight": (512, 4)},
        "flux": plain | {"decoder.conv_in.weight": (512, 16)},
        "flux2": plain | quantised | {"decoder.conv_in.weight": (512, 4), "bn.running_mean": (1,)},
        "hunyuan": quantised | {"decoder.conv_in.conv.weight": (1, 16)},
        "wan": wan
        | {
            "decoder.head.0.gamma": (wan_width,),
            "decoder.head.2.weight": (3,),
            "encoder.conv1.weight": (1, 3),
        },
        "wan22": wan | {"decoder.upsamples.0.upsamples.0.residual.2.weight": (1,)},
    }[kind]
    nothing_loaded = mock.patch.object(torch.nn.Module, "load_state_dict", return_value=([], []))
    with nothing_loaded:
        vae = comfy.sd.VAE(sd={name: torch.empty(shape) for name, shape in telling.items()})
    return vae.first_stage_model


def write_vae(path: Path, kind: str, **sizes: int) -> Path:
    shapes = build_vae(kind, **sizes).state_dict()
    weights = random_weights({n: w.flatten() if "gamma" in n else w for n, w in shapes.items()})
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: weight.view(shapes[name].shape) for name, weight in weights.items()}, path)
    return path


def write_lora(path: Path, layers: Iterable[tuple[str, torch.Tensor]]) -> Path:
    """Write a LoRA for the named weights, with an alpha that differs from its rank."""
    rank = 4
    generator = torch.Generator().manual_seed(1)
    tensors = {}
    for name, weight in layers:
        key = "diffusion_model." + name.removesuffix(".weight")
        outputs, *inputs = weight.shape
        down = torch.randn(rank, *inputs, generator=generator) * weight[0].numel() ** -0.5
        up = torch.randn(outputs, rank, *[1] * (len(inputs) - 1), generator=generator) * 0.2
        tensors[f"{key}.lora_down.weight"], tensors[f"{key}.lora_up.weight"] = down, up
        tensors[f"{key}.alpha"] = torch.tensor(rank * 0.75)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path)
    return path
