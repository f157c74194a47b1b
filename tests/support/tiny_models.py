"""A tiny model, and a call of it, for every policy. Most have five heads, which nothing divides."""

import inspect
from dataclasses import replace

import torch

import random_models
from environment import comfyui_has
from families import FAMILIES
from parallel_core import nested
from support import controlnets, tiny_av_models, unets


def _random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def filled(model):
    weights = random_models.random_weights(model.state_dict(), dtype=torch.float32)
    model.load_state_dict(weights, assign=True)
    return model.eval().requires_grad_(False)


def _caller(named, time_argument, unwrap=lambda output: output):
    def call(model, time=None, shift=0, without=None, **changes):
        """`time` scales the timesteps, `shift` moves the latent, `without` omits an argument."""
        arguments = {name: value for name, value in named.items() if name != without} | changes
        latent = next(iter(arguments))
        arguments[latent] = nested.map_tensors(lambda part: part + shift, arguments[latent])
        if time is not None:
            arguments[time_argument] = nested.map_tensors(
                lambda part: part * time, arguments[time_argument]
            )
        return unwrap(model(**arguments))

    return call


def _one_tensor(output):
    """Join video and audio, which some models return as a list."""
    return (
        torch.cat([part.flatten(1) for part in output], 1) if isinstance(output, list) else output
    )


def _comfy(name, size=(6, 4), batch=2, arguments=None, tokens=7, frames=3, adjust=None, **config):
    """`adjust` changes the model before it gets its weights."""

    def make():
        family = replace(FAMILIES[name].sized(**config), tokens=tokens)
        (x, timestep), named = random_models.random_inputs(
            family, batch, (frames, *size) if family.video else size, torch.float32
        )
        model = random_models.build(family)
        model = filled(adjust(model) if adjust else model)
        time = list(inspect.signature(model.forward).parameters)[1]
        named = {"x": x, time: timestep, **named, "transformer_options": {}} | (arguments or {})
        return model, _caller(named, time, _one_tensor)

    return make


def _diffusers(name, inputs, **config):
    def make():
        import diffusers

        model = filled(getattr(diffusers, name)(**config))
        return model, _caller(inputs | {"return_dict": False}, "timestep", lambda out: out[0])

    return make


def _unet(kind, **changes):
    return lambda: (unets.build(kind, **changes), unets.prompt(2, 12, 4))


def _block(build, *shapes):
    return lambda: (filled(build()), lambda model: model(*(_random(*shape) for shape in shapes)))


def resnet(**options):
    from diffusers.models.resnet import ResnetBlock2D

    return ResnetBlock2D(in_channels=10, out_channels=20, temb_channels=6, groups=5, **options)


def _comfy_resnet(**options):
    random_models.import_comfy()
    from comfy.ldm.modules.diffusionmodules.openaimodel import ResBlock

    return ResBlock(32, 6, 0, 64, **options)


def _controlnet():
    random_models.import_comfy()
    from comfy.cldm.cldm import ControlNet

    config = FAMILIES["sd15-small"].config | unets.SMALL_COMFY
    del config["out_channels"]

    def call(model):
        prompt, hint = unets.prompt(2, 12, 4), _random(2, 3, 96, 32)
        residuals = model(prompt.x, hint, torch.full((2,), 500.0), prompt.context)
        return torch.cat([r.flatten() for stack in residuals.values() for r in stack])

    return filled(ControlNet(hint_channels=3, **config)), call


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


def _pixart(**more):
    inputs = {"hidden_states": _random(2, 4, 6, 4), "encoder_attention_mask": _MASK, **_TEXT}
    inputs["added_cond_kwargs"] = {"resolution": None, "aspect_ratio": None}
    sizes = {"num_layers": 2, "sample_size": 8, "caption_channels": 12, "cross_attention_dim": 40}
    return _diffusers("PixArtTransformer2DModel", inputs | more, **sizes, **_HEADS)


def _flux(**more):
    inputs = {
        "hidden_states": _random(2, 9, 64),
        "img_ids": _random(9, 3),
        "txt_ids": _random(7, 3),
    }
    sizes = {"joint_attention_dim": 12, "axes_dims_rope": (2, 2, 4), "guidance_embeds": True}
    return _diffusers("FluxTransformer2DModel", inputs | _POOLED | more, **sizes, **_DEPTHS)


def _control(tokens, width, batch=2):
    """Make a ControlNet's residuals, with one for each stack's last block, and with a gap."""
    first, second = _random(2, batch, tokens, width)
    return {"input": [first, second], "output": [second, first, None, first]}


def _regions(length):
    """Some tokens see only the first few, so whole chunks of keys are shut to them."""
    mask = _random(2, length, length)
    mask[:, 5::2, 2:] = -torch.inf
    return mask


_QWEN = {"num_layers": 2, "axes_dims_rope": (2, 2, 4), **_HEADS}
_QWEN_TAKES_FRAMES = comfyui_has("comfy/ldm/qwen_image/model.py", "t_len")
_Z_IMAGE = _LUMINA | {"dim": 320, "n_heads": 5, "n_kv_heads": 5, "axes_dims": [16, 24, 24]}
_ZERO_TIME = {"ref_latents_method": "index_timestep_zero"}
_REFERENCES = {"ref_latents": [_random(2, 16, 4, 4), _random(2, 16, 2, 2)]}
# Each case has masks, references or residuals that must be split along with the tokens.
EXTRAS = {
    "comfy flux, everything": {"control": _control(6, 80), "attention_mask": _regions(7 + 6 + 5)},
    "comfy flux 2, references at time zero": {"ref_latents": [_random(2, 128, 5, 3)]} | _ZERO_TIME,
    "comfy hunyuan, everything": {
        "attention_mask": _MASK[1:],
        "guiding_frame_index": torch.zeros(1),
        "ref_latent": _random(1, 16, 1, 2, 2),
        "control": _control(1 + 18, 80, batch=1),
    },
    "comfy hunyuan 1.5": {"txt_byt5": _random(2, 3, 1472), "clip_fea": _random(2, 4, 1152)},
    "comfy sd3.5, one word": {"control": _control(6, 256)},
    "comfy qwen, everything": {
        "attention_mask": torch.tensor([[1, 1], [1, 0]]),
        "ref_latents": [_random(2, 16, 1, 4, 4)],
        "control": _control(6, 40),
        **_ZERO_TIME,
    },
    "comfy z-image, references": {**_REFERENCES, "ref_contexts": [_random(2, 3, 2560)]},
    "diffusers pixart, mask": {"attention_mask": torch.tensor([[1, 0, 1, 1, 0, 0]] * 2)},
    "diffusers flux, everything": {
        "controlnet_block_samples": (_random(2, 9, 40),),
        "controlnet_single_block_samples": [_random(2, 9, 40)],
        "joint_attention_kwargs": {"attention_mask": _regions(7 + 9)[:1, None]},
    },
}
if not comfyui_has("comfy/ldm/flux/model.py", "timestep_zero"):
    # An older ComfyUI adds residuals by the whole image's length. HunyuanVideo has no ControlNet.
    EXTRAS["comfy hunyuan, everything"]["control"]["output"] = []

# Each entry makes (model, call), and `call(model)` returns one tensor.
TINY = {
    "comfy unet, two heads": _unet("comfy"),
    "comfy unet's controlnet": _controlnet,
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
    "comfy qwen": _comfy("qwen-small", frames=3 if _QWEN_TAKES_FRAMES else 1, **_QWEN),
    "comfy lumina, two key heads": _comfy("lumina-small", n_kv_heads=2, **_LUMINA),
    "comfy z-image": _comfy("zimage-small", **_Z_IMAGE),
    "diffusers conditional unet": _unet("conditional"),
    "diffusers unet, one head": _unet("unconditional", attention_head_dim=None),
    "diffusers resnet": _block(lambda: resnet(output_scale_factor=2.0), (2, 10, 5, 3), (2, 6)),
    "diffusers resnet, scale and shift, up": _block(
        lambda: resnet(time_embedding_norm="scale_shift", up=True), (2, 10, 5, 3), (2, 6)
    ),
    "diffusers resnet, down": _block(lambda: resnet(down=True), (2, 10, 6, 4), (2, 6)),
    "diffusers block, fused": _block(_transformer_block, (2, 9, 40)),
    "diffusers pixart": _pixart(),
    "diffusers flux": _flux(),
    "diffusers hunyuan": _hunyuan(),
    "diffusers hunyuan, token replacement": _hunyuan(image_condition_type="token_replace"),
}
for _name, _make in {
    "comfy flux, everything": lambda a: _comfy("flux-small", arguments=a | _REFERENCES, **_FLUX),
    "comfy flux 2, references at time zero": lambda a: _comfy(
        "flux2-small", arguments=a, **_FLUX | {"axes_dim": [4] * 4}
    ),
    "comfy hunyuan, everything": lambda a: _comfy("hunyuan-small", batch=1, arguments=a, **_FLUX),
    "comfy hunyuan 1.5": lambda a: _comfy("hunyuan15-small", (5, 1), arguments=a, **_FLUX),
    "comfy sd3.5, one word": lambda a: _comfy("sd35-small", arguments=a, tokens=1),
    "comfy qwen, everything": lambda a: _comfy(
        "qwen-small", arguments=a, tokens=2, frames=1, **_QWEN
    ),
    "comfy z-image, references": lambda a: _comfy("zimage-small", arguments=a, **_Z_IMAGE),
    "diffusers pixart, mask": lambda a: _pixart(**a),
    "diffusers flux, everything": lambda a: _flux(**a),
}.items():
    TINY[_name] = _make(EXTRAS[_name])
TINY["comfy wan, time by frame"] = _comfy(
    "wan22-small", frames=5, arguments={"timestep": 500 + 300 * _random(2, 5)}, **_WAN
)


def _with_small_faces(animate):
    """Leave the faces' encoder its last convolution, which takes 512 channels of 4 by 4 pixels."""
    del animate.motion_encoder.enc.net_app.convs[:-1]
    return animate


def _with_real_positions(cosmos):
    """RoPE's frequencies are in no file, so they cannot stay on the meta device."""
    cosmos.build_pos_embed()
    cosmos.llm_adapter = None  # Anima's is large, and runs outside the forward.
    return cosmos


def _variant(name, arguments, **config):
    """Five frames have 30 tokens, so that most ranks begin or end within a frame."""
    return name, arguments, {"frames": 5, **_WAN, **config}


_POSE = {"reference_latent": _random(2, 20, 1, 6, 4), "pose_latents": _random(2, 20, 5, 3, 2)}
_CONTROL_VIDEOS = {"vace_context": _random(2, 2, 96, 5, 6, 4), "vace_strength": [1.0, 0.6]}
_COSMOS = {"model_channels": 120, "num_heads": 5, "num_blocks": 2, "adaln_lora_dim": 8}
_COSMOS["adjust"] = _with_real_positions
# Each case is a family, the arguments that its own nodes add to a call, and its sizes.
_CONDITIONED = {
    "comfy krea2, references": (
        "krea2-small",
        _REFERENCES | _ZERO_TIME,
        {"frames": 1, "features": 96, "heads": 6, "kvheads": 3},
    ),
    "comfy chroma, everything": (
        "chroma-small",
        {"control": _control(6, 80), "attention_mask": _regions(7 + 6)},
        {"out_dim": 80, "hidden_dim": 48, "n_layers": 2, "depth": 2, "depth_single_blocks": 2}
        | _FLUX,
    ),
    "comfy anima": (
        "anima-small",
        {},
        {"size": (10, 14), "frames": 1, **_COSMOS},
    ),
    "comfy cosmos, time by frame": (
        "cosmos-predict2-small",
        {"timesteps": 0.5 + 0.2 * _random(2, 5)},
        {"frames": 5, **_COSMOS},
    ),
    "comfy wan camera": _variant(
        "wan-camera-small", {"camera_conditions": _random(2, 24, 5, 48, 32)}
    ),
    "comfy wan scail": _variant("wan-scail-small", _POSE),
    "comfy wan scail 2": _variant(
        "wan-scail2-small",
        _POSE
        | {"ref_mask_latents": _random(2, 28, 6, 6, 4), "sam_latents": _random(2, 28, 5, 3, 2)}
        | {"ref_mask_flag": False},
    ),
    "comfy wan vace": _variant("wan-vace-small", _CONTROL_VIDEOS, num_layers=4),
    # On three ranks the last holds nothing but the reference and the earlier motion.
    "comfy wan s2v": _variant(
        "wan-s2v-small",
        {
            "audio_embed": _random(2, 25, 8, 12),
            "control_video": _random(2, 16, 3, 10, 14),
            "reference_latent": _random(2, 16, 1, 10, 14),
            "reference_motion": _random(2, 16, 4, 10, 14),
        },
        size=(10, 14),
        frames=3,
        audio_dim=8,
        audio_inject_layers=[0, 2],
        num_layers=3,
    ),
    "comfy wan animate": _variant(
        "wan-animate-small",
        {"face_pixel_values": _random(2, 512, 13, 4, 4), "pose_latents": _random(2, 16, 4, 6, 4)},
        num_layers=5,
        adjust=_with_small_faces,
    ),
}
for _name, (_family, _arguments, _sizes) in _CONDITIONED.items():
    if FAMILIES[_family].is_in_comfyui():
        TINY[_name] = _comfy(_family, arguments=_arguments, **_sizes)
        needed = {"timesteps", *_CONTROL_VIDEOS}  # The model cannot run without these.
        needed |= {"reference_latent"} if "ref_mask_latents" in _arguments else set()
        EXTRAS[_name] = {key: value for key, value in _arguments.items() if key not in needed}
for _name, (_form, _needed, _extras) in tiny_av_models.CASES.items():
    TINY[_name], EXTRAS[_name] = _comfy(**_form, arguments=_needed | _extras), _extras


def _transformers_controlnet(kind, denoiser):
    def make():
        model, _ = TINY[denoiser]()
        family = FAMILIES[
            {"comfy flux": "flux", "comfy qwen": "qwen"}.get(denoiser, "sd3") + "-small"
        ]
        size = (1, 6, 4) if family.video else (6, 4)
        (x, timestep), named = random_models.random_inputs(
            replace(family, tokens=7), 2, size, torch.float32
        )
        arguments = controlnets.arguments_for(kind, {"x": x, "timestep": timestep, **named})
        arguments |= {"base_model": model} if kind == "qwen fun" else {}

        def call(network):
            return torch.cat(nested.tensors(network(**arguments)), 1)

        return controlnets.build(kind, model), call

    return make


for _denoiser, _kinds in {
    "comfy flux": ["union"],
    "comfy qwen": ["qwen", "qwen fun"],
    "comfy sd3.5": ["sd3", "sd35"],
}.items():
    for _kind in filter(controlnets.KINDS.__contains__, _kinds):
        TINY[f"comfy {_kind} controlnet"] = _transformers_controlnet(_kind, _denoiser)

_PARTS = ("controlnet", "unet", "resblock", "resnet", "diffusers block")
TRANSFORMERS = [name for name in TINY if not any(part in name for part in _PARTS)]
# These models have tokens and heads that 3 and 4 divide, so that counts come out even.
EVEN = {
    "flux": _comfy(
        "flux-small", (12, 8), tokens=12, **_FLUX | {"hidden_size": 192, "num_heads": 12}
    ),
    "wan": _comfy("wan-small", (8, 4), **_WAN | {"dim": 192, "num_heads": 12}),
}
# These models have as many heads as the real ones, and the same ratio of widths.
LONG = {
    "flux": _comfy(
        "flux-small", (80, 80), 1, **_FLUX | {"hidden_size": 384, "num_heads": 24, "depth": 1}
    ),
    "wan": _comfy("wan-small", (32, 42), 1, dim=640, ffn_dim=1728, num_heads=40, num_layers=2),
}
# Z-Image's ControlNet counts on the real number of blocks.
PATCHED = {"z-image": _comfy("zimage-small", (14, 10), **_Z_IMAGE | {"n_layers": 30})}
