"""diffusers' own pipelines, from small random components."""

import zlib

import diffusers as d
import numpy as np
import torch
from PIL import Image

UNETS = ["sd", "sdxl"]
TRANSFORMERS = ["pixart", "flux", "hunyuan", "hunyuan i2v", "hunyuan i2v, token replacement"]
NAMES = UNETS + TRANSFORMERS

_HEADS = {"num_attention_heads": 5, "attention_head_dim": 8}
_DEPTHS = {"num_layers": 2, "num_single_layers": 2, "pooled_projection_dim": 6, **_HEADS}
_NO_TEXT = dict.fromkeys(("text_encoder", "tokenizer"))
_NO_TEXTS = _NO_TEXT | dict.fromkeys(("text_encoder_2", "tokenizer_2"))


def clip(width):
    from transformers import CLIPTextConfig, CLIPTextModel

    sizes = {"hidden_size": width, "intermediate_size": 8, "vocab_size": 54, "num_hidden_layers": 1}
    config = CLIPTextConfig(num_attention_heads=2, bos_token_id=0, eos_token_id=1, **sizes)
    return CLIPTextModel(config).eval()


def _vae(**more):
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    return d.AutoencoderKL(block_out_channels=(4, 4), norm_num_groups=2, **blocks, **more)


def _unet(**more):
    return d.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=12,
        attention_head_dim=4,
        **more,
    )


def _components(name):
    if name == "sd":
        off = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
        # This scheduler draws noise at each step.
        scheduler = d.EulerAncestralDiscreteScheduler(steps_offset=1)
        return d.StableDiffusionPipeline(
            vae=_vae(),
            unet=_unet(),
            scheduler=scheduler,
            text_encoder=clip(12),
            tokenizer=None,
            **off,
        )
    if name == "sdxl":
        unet = _unet(
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=4,
            projection_class_embeddings_input_dim=6 * 4 + 6,
        )
        scheduler = d.EulerDiscreteScheduler(steps_offset=1)
        return d.StableDiffusionXLPipeline(vae=_vae(), unet=unet, scheduler=scheduler, **_NO_TEXTS)
    if name == "pixart":
        model = d.PixArtTransformer2DModel(
            num_layers=3, sample_size=8, caption_channels=12, cross_attention_dim=40, **_HEADS
        )
        # If the random model predicted noise, the first noise would drown its output.
        scheduler = d.DPMSolverMultistepScheduler(prediction_type="v_prediction")
        return d.PixArtAlphaPipeline(vae=_vae(), transformer=model, scheduler=scheduler, **_NO_TEXT)
    flow = {"scheduler": d.FlowMatchEulerDiscreteScheduler(), **_NO_TEXTS}
    if name == "flux":
        model = d.FluxTransformer2DModel(
            in_channels=16,
            joint_attention_dim=12,
            axes_dims_rope=(2, 2, 4),
            guidance_embeds=True,
            **_DEPTHS,
        )
        return d.FluxPipeline(vae=_vae(shift_factor=0.1), transformer=model, **flow)
    condition = {"hunyuan": None, "hunyuan i2v": "latent_concat"}.get(name, "token_replace")
    model = d.HunyuanVideoTransformer3DModel(
        in_channels=9 if condition == "latent_concat" else 4,
        out_channels=4,
        num_refiner_layers=1,
        text_embed_dim=12,
        rope_axes_dim=(2, 2, 4),
        image_condition_type=condition,
        **_DEPTHS,
    )
    vae = d.AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=2
    )
    if condition is None:
        return d.HunyuanVideoPipeline(vae=vae, transformer=model, **flow)
    return d.HunyuanVideoImageToVideoPipeline(
        vae=vae, transformer=model, image_processor=None, **flow
    )


def build(name):
    """Build a pipeline that is the same on every rank, and leave the rank's generator alone."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        pipe = _components(name)
    denoiser(pipe).eval()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def denoiser(pipe):
    return pipe.unet if "unet" in pipe.components else pipe.transformer


def picture(width, height):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def _embedded(pipe, prompt, prefix):
    generator = torch.Generator().manual_seed(zlib.crc32(prompt.encode()))
    found = {"prompt_embeds": torch.randn(1, 7, 12, generator=generator)}
    family = type(pipe).__name__
    if any(word in family for word in ("XL", "Flux", "Hunyuan")):
        found["pooled_prompt_embeds"] = torch.randn(1, 6, generator=generator)
    if any(word in family for word in ("PixArt", "Hunyuan")):
        found["prompt_attention_mask"] = (torch.arange(7) < 3 + len(prompt) % 4).long()[None]
    return {prefix + name: value for name, value in found.items()}


def call(pipe, prompt="a cat", steps=3, size=(12, 8), seed=0, scale=None, **more):
    """Return the final latent of a run with a negative prompt. `size` is its height and width."""
    family = type(pipe).__name__
    height, width = (side * (8 if "Hunyuan" in family else 2) for side in size)
    options = _embedded(pipe, prompt, "") | _embedded(pipe, "blurred", "negative_")
    options |= {"num_inference_steps": steps, "output_type": "latent", "return_dict": False}
    if seed is not None:
        options["generator"] = torch.Generator().manual_seed(seed)
    if "Img2Img" in family or "ImageTo" in family:
        options["image"] = picture(width, height)
    if not family.startswith("Stable") or "Img2Img" not in family:
        options |= {"height": height, "width": width}
    extras = "cross_attention_kwargs"
    if "PixArt" in family:
        options |= {"use_resolution_binning": False, "negative_prompt": None}
    elif "Flux" in family:
        options["true_cfg_scale"], extras = 2.0, "joint_attention_kwargs"
    elif "Hunyuan" in family:
        options |= {"true_cfg_scale": 2.0, "num_frames": 5}
        extras = "attention_kwargs"
    if scale is not None:
        options[extras] = {"scale": scale}
    return pipe(**options | more)[0]


def lora(pipe, seed):
    """Make weights for `load_lora_weights`, on the blocks' linears and a UNet's convolutions."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    prefix = "unet" if "unet" in pipe.components else "transformer"
    ends = ("to_q", "to_v", "to_out.0", "net.2", "proj_mlp", "conv1", "conv2", "norm1.linear")
    for name, layer in denoiser(pipe).named_modules():
        if name.endswith(ends) and "refiner" not in name:
            outputs, *rest = layer.weight.shape
            shapes = {"A": (2, *rest), "B": (outputs, 2, *[1] * (len(rest) - 1))}
            for part, shape in shapes.items():
                values = 0.2 * torch.randn(shape, generator=generator)
                weights[f"{prefix}.{name}.lora_{part}.weight"] = values
    return weights
