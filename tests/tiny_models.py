"""A tiny model, and a call of it, for every policy. Most have five heads, which nothing divides."""

from dataclasses import replace

import torch

import random_models
import unets
from families import FAMILIES


def _random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def _filled(model):
    weights = random_models.random_weights(model.state_dict(), dtype=torch.float32)
    model.load_state_dict(weights, assign=True)
    return model.eval().requires_grad_(False)


def _comfy(name, size=(6, 4), batch=2, arguments=None, **config):
    def make():
        family = replace(FAMILIES[name].sized(**config), tokens=7)
        args, named = random_models.random_inputs(
            family, batch, (3, *size) if family.video else size, torch.float32
        )
        named |= arguments or {}
        return _filled(random_models.build(family)), lambda model: model(
            *args, **named, transformer_options={}
        )

    return make


def _diffusers(name, inputs, **config):
    def make():
        import diffusers

        model = _filled(getattr(diffusers, name)(**config))
        return model, lambda model: model(**inputs, return_dict=False)[0]

    return make


def _unet(kind, **changes):
    return lambda: (unets.build(kind, **changes), unets.prompt(2, 12, 4))


def _block(build, *shapes):
    return lambda: (_filled(build()), lambda model: model(*(_random(*shape) for shape in shapes)))


def resnet(**options):
    from diffusers.models.resnet import ResnetBlock2D

    return ResnetBlock2D(in_channels=10, out_channels=20, temb_channels=6, groups=5, **options)


def _comfy_resnet(**options):
    random_models.import_comfy()
    from comfy.ldm.modules.diffusionmodules.openaimodel import ResBlock

    return ResBlock(32, 6, 0, 64, **options)


def _transformer_block():
    from diffusers.models.attention import BasicTransformerBlock
    from diffusers.models.attention_processor import FusedAttnProcessor2_0

    block = BasicTransformerBlock(40, 5, 8, activation_fn="swiglu")
    attention = type(block.attn1)
    block.attn1 = attention(40, heads=5, dim_head=8, qk_norm="rms_norm")
    block.attn1.fuse_projections()
    block.attn1.set_processor(FusedAttnProcessor2_0())
    return block


_FLUX = {"hidden_size": 80, "num_heads": 5, "axes_dim": [4, 6, 6]}
_WAN = {"dim": 80, "ffn_dim": 88, "num_heads": 5, "num_layers": 2}
_LUMINA = {"dim": 96, "n_heads": 6, "axes_dims": [4, 6, 6], "multiple_of": 8}
_MASK = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
_HEADS = {"num_attention_heads": 5, "attention_head_dim": 8}
_TEXT = {"encoder_hidden_states": _random(2, 7, 12), "timestep": torch.tensor([0.5, 0.7])}
_POOLED = {"pooled_projections": _random(2, 6), "guidance": torch.ones(2), **_TEXT}
_DEPTHS = {"num_layers": 2, "num_single_layers": 2, "pooled_projection_dim": 6, **_HEADS}


def _hunyuan(**config):
    inputs = {"hidden_states": _random(2, 16, 3, 6, 4), "encoder_attention_mask": _MASK, **_POOLED}
    sizes = {"text_embed_dim": 12, "rope_axes_dim": (2, 2, 4), **_DEPTHS}
    return _diffusers("HunyuanVideoTransformer3DModel", inputs, **sizes, **config)


# Each makes (model, call). `call(model)` returns one tensor.
TINY = {
    "comfy unet, two heads": _unet("comfy"),
    "comfy resblock": _block(_comfy_resnet, (2, 32, 5, 3), (2, 6)),
    "comfy resblock, scale and shift, down": _block(
        lambda: _comfy_resnet(use_scale_shift_norm=True, down=True), (2, 32, 6, 4), (2, 6)
    ),
    "comfy pixart": _comfy("pixart-sigma-small", (64, 2), hidden_size=80, num_heads=5),
    "comfy pixart, norms": _comfy(
        "pixart-alpha-small", (64, 2), hidden_size=24, num_heads=2, qk_norm=True
    ),
    "comfy sd3.5": _comfy("sd35-small"),
    "comfy flux": _comfy("flux-small", arguments={"ref_latents": [_random(2, 16, 4, 2)]}, **_FLUX),
    "comfy flux 2": _comfy("flux2-small", **_FLUX | {"axes_dim": [4] * 4}),
    "comfy hunyuan": _comfy("hunyuan-small", **_FLUX),
    "comfy hunyuan, token replacement": _comfy(
        "hunyuan-small", batch=1, arguments={"guiding_frame_index": torch.zeros(1)}, **_FLUX
    ),
    "comfy wan": _comfy("wan-small", **_WAN),
    "comfy wan i2v, two heads": _comfy("wan-i2v-small", **_WAN | {"dim": 32, "num_heads": 2}),
    "comfy qwen": _comfy("qwen-small", num_layers=2, axes_dims_rope=(2, 2, 4), **_HEADS),
    "comfy lumina, two key heads": _comfy("lumina-small", n_kv_heads=2, **_LUMINA),
    "comfy z-image": _comfy(
        "zimage-small",
        n_kv_heads=5,
        **_LUMINA | {"dim": 320, "n_heads": 5, "axes_dims": [16, 24, 24]},
    ),
    "diffusers conditional unet": _unet("conditional"),
    "diffusers unet, one head": _unet("unconditional", attention_head_dim=None),
    "diffusers resnet": _block(lambda: resnet(output_scale_factor=2.0), (2, 10, 5, 3), (2, 6)),
    "diffusers resnet, scale and shift, up": _block(
        lambda: resnet(time_embedding_norm="scale_shift", up=True), (2, 10, 5, 3), (2, 6)
    ),
    "diffusers resnet, down": _block(lambda: resnet(down=True), (2, 10, 6, 4), (2, 6)),
    "diffusers block, fused": _block(_transformer_block, (2, 9, 40)),
    "diffusers pixart": _diffusers(
        "PixArtTransformer2DModel",
        {
            **{"hidden_states": _random(2, 4, 6, 4), "encoder_attention_mask": _MASK, **_TEXT},
            "added_cond_kwargs": {"resolution": None, "aspect_ratio": None},
        },
        **{"num_layers": 2, "sample_size": 8, "caption_channels": 12, "cross_attention_dim": 40},
        **_HEADS,
    ),
    "diffusers flux": _diffusers(
        "FluxTransformer2DModel",
        {"hidden_states": _random(2, 9, 64), "img_ids": _random(9, 3), "txt_ids": _random(7, 3)}
        | _POOLED,
        **{"joint_attention_dim": 12, "axes_dims_rope": (2, 2, 4), "guidance_embeds": True},
        **_DEPTHS,
    ),
    "diffusers hunyuan": _hunyuan(),
    "diffusers hunyuan, token replacement": _hunyuan(image_condition_type="token_replace"),
}
