"""diffusers' classes at the sizes of common models, and a call of each, with no download."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import nn

from .. import nested
from ..extras import require_diffusers
from ..nested import Inputs

if TYPE_CHECKING:
    from diffusers import ModelMixin
    from diffusers.configuration_utils import FrozenDict

Size = tuple[int, int, int | None]  # This is the width and height in pixels, and the frames.


@dataclass(frozen=True)
class Model:
    """One of diffusers' denoisers, as `distri doctor` and `distri bench` build it.

    Attributes:
        title: Its name for users.
        kind: The name of its class.
        config: The arguments of that class.
        size: The size in pixels at which it is usually run.
        prompts: The number of prompts in a step, which is 2 with CFG.
        make_inputs: It takes the config, the batch size, and the latent's frames, height and width.
    """

    title: str
    kind: str
    config: Mapping[str, object]
    size: str
    prompts: int
    make_inputs: Callable[["FrozenDict", int, int, int, int], Inputs]

    def empty(self, dtype: torch.dtype) -> nn.Module:
        """Build the model on the meta device."""
        require_diffusers(f"Building {self.title}")
        import diffusers

        with torch.device("meta"):
            model = getattr(diffusers, self.kind)(**self.config)
        return nn.Module.to(model, dtype).eval()  # The model's own `to` warns of any cast.

    def inputs(
        self, model: "ModelMixin", batch: int, size: Size, dtype: torch.dtype, device: str
    ) -> Inputs:
        width, height, frames = size
        latent = ((frames or 1) + 3) // 4, height // 8, width // 8
        inputs = self.make_inputs(model.config, batch, *latent)
        inputs["timestep"] = torch.full((batch,), 0.5)
        placed = nested.map_tensors(
            lambda t: t.to(device, dtype if t.is_floating_point() else t.dtype), inputs
        )
        return placed | {"return_dict": False}


def _unet(config: "FrozenDict", batch: int, _: int, height: int, width: int) -> Inputs:
    inputs: Inputs = {
        "sample": torch.randn(batch, 4, height, width),
        "encoder_hidden_states": torch.randn(batch, 77, config.cross_attention_dim),
    }
    if config.addition_embed_type:
        added = {"text_embeds": torch.randn(batch, 1280), "time_ids": torch.rand(batch, 6)}
        inputs["added_cond_kwargs"] = added
    return inputs


def _pixart(_: object, batch: int, __: int, height: int, width: int) -> Inputs:
    return {
        "hidden_states": torch.randn(batch, 4, height, width),
        "encoder_hidden_states": torch.randn(batch, 120, 4096),
        "added_cond_kwargs": {
            "resolution": torch.rand(batch, 2),
            "aspect_ratio": torch.rand(batch, 1),
        },
    }


def _text(batch: int, tokens: int) -> Inputs:
    return {
        "encoder_hidden_states": torch.randn(batch, tokens, 4096),
        "pooled_projections": torch.randn(batch, 768),
        "guidance": torch.ones(batch),
    }


def _flux(_: object, batch: int, __: int, height: int, width: int) -> Inputs:
    tokens = (height // 2) * (width // 2)
    ids = {"img_ids": 64 * torch.rand(tokens, 3), "txt_ids": torch.zeros(512, 3)}
    return {"hidden_states": torch.randn(batch, tokens, 64), **_text(batch, 512), **ids}


def _hunyuan(_: object, batch: int, frames: int, height: int, width: int) -> Inputs:
    return {
        "hidden_states": torch.randn(batch, 16, frames, height, width),
        "encoder_attention_mask": torch.ones(batch, 256, dtype=torch.long),
        **_text(batch, 256),
    }


_SDXL = {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
_UNET, _FLUX = "UNet2DConditionModel", {"guidance_embeds": True}
COMMON = {
    "sd15": Model("SD 1.5", _UNET, {"cross_attention_dim": 768}, "512", 2, _unet),
    "sdxl": Model("SDXL", _UNET, _SDXL, "1024", 2, _unet),
    "pixart": Model(
        "PixArt-alpha", "PixArtTransformer2DModel", {"caption_channels": 4096}, "1024", 2, _pixart
    ),
    "flux": Model("Flux", "FluxTransformer2DModel", _FLUX, "1024", 1, _flux),
    "hunyuan": Model(
        "HunyuanVideo", "HunyuanVideoTransformer3DModel", {}, "848x480x61", 1, _hunyuan
    ),
}
_NARROW = {"block_out_channels": (64, 128, 256), "attention_head_dim": (1, 2, 4)}
_SHALLOW = {"num_layers": 2, "num_single_layers": 4, "num_attention_heads": 4}
# These are small enough for a CPU.
SMALL = {
    "sdxl-small": replace(
        COMMON["sdxl"], config=_SDXL | _NARROW | {"transformer_layers_per_block": 1}, size="512"
    ),
    "flux-small": replace(COMMON["flux"], config=_FLUX | _SHALLOW, size="512"),
}
