"""Seeded random models that ComfyUI's stock loaders accept, for tests and benchmarks.

Weights have variance 1 / fan-in, no layer starts at zero and attention is far from uniform, so
that a wrong split shows in the result.
"""

import copy
import importlib
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from environment import ROOT, comfyui_dir

sys.path.append(str(ROOT))  # last, so that the pack's nodes/ cannot hide ComfyUI's nodes.py

_PREFIX = "model.diffusion_model."
_UNET = "modules.diffusionmodules.openaimodel.UNetModel"
_SHARPENED = ("to_q.weight", "to_k.weight")


@dataclass(frozen=True)
class Family:
    model_class: str  # below comfy.ldm
    config: dict[str, Any]
    context_width: int
    pooled_width: int = 0


def _unet(width: int, mult: list[int], blocks: list[int], depth: list[int], **more: Any) -> Family:
    """`depth` is the number of transformer blocks after each ResBlock, by level."""
    pooled = "adm_in_channels" in more
    config = {
        **{"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 320},
        **{"channel_mult": mult, "num_res_blocks": blocks, "context_dim": width},
        **{"use_spatial_transformer": True, "legacy": False},
        "transformer_depth": [d for d, n in zip(depth, blocks, strict=True) for _ in range(n)],
        "transformer_depth_output": [
            d for d, n in zip(depth, blocks, strict=True) for _ in range(n + 1)
        ],
        "transformer_depth_middle": max(depth),
    }
    return Family(_UNET, config | more, width, 1280 * pooled)


_XL: dict[str, Any] = {
    **{"num_classes": "sequential", "adm_in_channels": 2816},
    **{"num_head_channels": 64, "use_linear_in_transformer": True},
}
FAMILIES = {
    "sd15": _unet(768, [1, 2, 4, 4], [2, 2, 2, 2], [1, 1, 1, 0], num_heads=8),
    "sdxl": _unet(2048, [1, 2, 4], [2, 2, 2], [0, 2, 10], **_XL),
    "sd15-small": _unet(768, [1, 1, 1, 1], [1, 1, 1, 1], [1, 1, 1, 0], num_heads=8),
    # The smallest that ComfyUI takes for an SDXL: it lists depths as Segmind Vega does.
    "sdxl-small": _unet(
        *(2048, [1, 2, 1], [2, 1, 3], [0, 1, 1]), **_XL, transformer_depth=[0, 0, 1, 1, 2, 2]
    ),
    "sd3-small": Family(
        "modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper",
        {
            **{"depth": 4, "in_channels": 16, "input_size": None, "adm_in_channels": 2048},
            **{"pos_embed_max_size": 48, "num_patches": 48 * 48},
            "context_embedder_config": {
                "target": "torch.nn.Linear",
                "params": {"in_features": 4096, "out_features": 256},
            },
        },
        context_width=4096,
        pooled_width=2048,
    ),
}


def import_comfy(device: str = "cpu") -> None:
    """Make ComfyUI's `comfy` package usable in this process."""
    if "comfy.sd" not in sys.modules:
        from parallel_core.weights.comfy_setup import imitate_host

        imitate_host(torch.device(device), str(comfyui_dir()), {}, [])


def build(family: str) -> torch.nn.Module:
    """ComfyUI's own class, on the meta device."""
    import_comfy()
    import comfy.ops

    module, _, name = FAMILIES[family].model_class.rpartition(".")
    model_class = getattr(importlib.import_module(f"comfy.ldm.{module}"), name)
    config = copy.deepcopy(FAMILIES[family].config)
    return model_class(**config, device="meta", operations=comfy.ops.disable_weight_init)


def random_weights(
    shapes: Mapping[str, torch.Tensor], seed: int = 0, dtype: torch.dtype = torch.float16
) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, like in shapes.items():
        values = torch.randn(like.shape, generator=generator)
        if like.ndim > 1:
            values *= like[0].numel() ** -0.5 * (1.5 if name.endswith(_SHARPENED) else 1)
        elif name.endswith("bias"):
            values = 0.2 + 0.1 * values
        else:
            values = 1 + 0.2 * values
        weights[name] = values.to(dtype)
    return weights


def write_model(
    path: Path, family: str, seed: int = 0, extras: Mapping[str, torch.Tensor] | None = None
) -> Path:
    """A checkpoint, or a bare diffusion model if `path` is in `diffusion_models`."""
    prefix = "" if path.parent.name == "diffusion_models" else _PREFIX
    weights = random_weights(build(family).state_dict(), seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({prefix + name: value for name, value in weights.items()} | dict(extras or {}), path)
    return path


def write_lora(path: Path, layers: Iterable[tuple[str, torch.Tensor]], rank: int = 4) -> Path:
    """A LoRA for the named weights, with an alpha that differs from its rank."""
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
