"""Tiny forms of the VAEs whose widths ComfyUI's loader forces, or reads from a file's metadata."""

import importlib
import json
from functools import partial
from unittest import mock

import torch
from safetensors.torch import save_file

import random_models
from environment import comfyui_has

HAS_LTX_2 = comfyui_has(
    "comfy/ldm/lightricks/vae/causal_video_autoencoder.py", "get_max_chunk_size"
)
_LTX = {
    **{"dims": 3, "latent_channels": 128, "norm_layer": "pixel_norm", "patch_size": 4},
    **{"encoder_blocks": [], "encoder_base_channels": 8, "decoder_base_channels": 8},
}
_DOUBLING = ["compress_all", {"residual": True, "multiplier": 2}]
# These have the kinds of block, the padding and the noise of each release.
LTX_CONFIGS = {
    "ltx-0.9": _LTX
    | {"decoder_blocks": [["res_x", 1], ["compress_all", 1], ["res_x_y", 1], ["compress_all", 1]]},
    "ltx-0.9.1": _LTX
    | {
        "decoder_blocks": [["res_x", {"num_layers": 1, "inject_noise": True}], _DOUBLING] * 2
        + [["res_x", 1]],
        "timestep_conditioning": True,
    },
    "ltx-0.9.5": _LTX
    | {
        "decoder_blocks": [["res_x", 1], _DOUBLING] * 2 + [["res_x", 1]],
        "timestep_conditioning": True,
    },
    "ltx-2.3": _LTX
    | {
        "decoder_blocks": [
            *(["res_x", 1], ["compress_space", {"multiplier": 2}]),
            *(["res_x", 1], ["compress_time", {"multiplier": 2}]),
            *(["compress_all", {"multiplier": 1}], ["compress_all", {"multiplier": 2}]),
            ["res_x", 1],
        ],
        "spatial_padding_mode": "zeros",
    },
}
_HUNYUAN = {
    **{"block_out_channels": [32, 32, 64], "in_channels": 3, "out_channels": 3, "z_channels": 8},
    **{"num_res_blocks": 0, "ffactor_spatial": 4, "ffactor_temporal": 2},
}
_HUNYUAN_KINDS = {
    "hunyuan-1.5": ("vae_refiner", {}),
    "hunyuan-refiner": ("vae_refiner", {"refiner_vae": False}),
    "hunyuan-image": ("vae", {}),
}
# The heights are odd, and three ranks get bands of one row and of more.
SHAPES = {
    **dict.fromkeys(LTX_CONFIGS, (1, 128, 3, 5, 3)),
    **dict.fromkeys(("hunyuan-1.5", "hunyuan-refiner"), (1, 8, 5, 5, 3)),
    "hunyuan-image": (1, 8, 5, 3),
    "minimax": (1, 24, 12, 17, 3),
}


def tiny_vae(kind):
    """Return ComfyUI's own class of VAE, with the same random weights in every process."""
    random_models.import_comfy()
    if kind in LTX_CONFIGS:
        source = importlib.import_module("comfy.ldm.lightricks.vae.causal_video_autoencoder")
        model = source.VideoVAE(config=LTX_CONFIGS[kind])
    elif kind == "minimax":
        source = importlib.import_module("comfy.ldm.minimax.vae")
        decoder = partial(source.ViT3DDecoder, num_layers=1, heads=2, dim_head=16)
        with mock.patch.object(source, "ViT3DDecoder", decoder):
            model = source.MiniMaxH3VideoVAE(ch=32, num_res_blocks=1)
    else:
        from comfy.ldm.models.autoencoder import AutoencodingEngine

        module, options = _HUNYUAN_KINDS[kind]
        encoder, decoder = (
            {"target": f"comfy.ldm.hunyuan_video.{module}.{part}", "params": _HUNYUAN | options}
            for part in ("Encoder", "Decoder")
        )
        model = AutoencodingEngine(
            encoder_config=encoder,
            decoder_config=decoder,
            regularizer_config={"target": "torch.nn.Identity"},
        )
    shapes = model.state_dict()
    gains = {name: like.flatten() for name, like in shapes.items() if "gamma" in name}
    weights = random_models.random_weights(shapes | gains, dtype=torch.float32)
    model.load_state_dict({name: weights[name].view(like.shape) for name, like in shapes.items()})
    return model.eval()


def write_ltx_vae(path, kind):
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"config": json.dumps({"vae": LTX_CONFIGS[kind]})}
    save_file(tiny_vae(kind).state_dict(), path, metadata)
