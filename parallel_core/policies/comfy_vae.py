"""The VAEs of ComfyUI whose decodes can be split: into bands, or by their own tiles."""

from torch import nn

from .policy import class_name

# SD, SDXL, SD3, Flux and HunyuanVideo 1 all take their decoder from this module.
_KL = "comfy.ldm.modules.diffusionmodules.model"
_LTX = "comfy.ldm.lightricks"
# These are the classes that are safe on a band, by their Python module.
_KNOWN = {
    "comfy.ldm.models.autoencoder": ("AutoencoderKL", "AutoencodingEngine"),
    _KL: ("Decoder", "ResnetBlock", "AttnBlock", "Upsample", "CarriedConv3d", "VideoConv3d"),
    "comfy.ldm.wan.vae": (
        *("WanVAE", "Decoder3d", "ResidualBlock", "AttentionBlock", "Resample", "Upsample"),
        *("CausalConv3d", "RMS_norm"),
    ),
    "comfy.ldm.wan.vae2_2": (
        *("WanVAE", "Decoder3d", "ResidualBlock", "Up_ResidualBlock", "Resample", "DupUp3D"),
        "Upsample",
    ),
    "comfy.ldm.hunyuan_video.vae": ("Decoder", "PixelUnshuffle2D"),
    "comfy.ldm.hunyuan_video.vae_refiner": (
        *("Decoder", "UpSmpl", "RMS_norm", "NoPadConv3d", "HunyuanRefinerResnetBlock"),
    ),
    f"{_LTX}.vae.causal_video_autoencoder": (
        *("VideoVAE", "Decoder", "UNetMidBlock3D", "ResnetBlock3D", "DepthToSpaceUpsample"),
        "LayerNorm",
    ),
    f"{_LTX}.vae.causal_conv3d": ("CausalConv3d",),
    f"{_LTX}.vae.pixel_norm": ("PixelNorm",),
    f"{_LTX}.model": (
        "PixArtAlphaCombinedTimestepSizeEmbeddings",
        "Timesteps",
        "TimestepEmbedding",
    ),
    "comfy.ops": ("Conv2d", "Conv3d", "GroupNorm", "LayerNorm", "Linear"),
    "torch.nn": ("Module", "ModuleList", "Sequential", "Identity", "Dropout", "SiLU", "Upsample"),
}
_IN_TILES = "comfy.ldm.minimax.vae.MiniMaxH3VideoVAE"
# These attributes of a VAE or its decoder change the picture, and neither the weights nor the
# printed layers show them. Nodes of other packs set some.
SETTINGS = (
    *("decode_timestep", "decode_noise_scale", "causal"),
    *("tiling", "tile_size", "tile_overlap_min"),
)


def decodes_in_tiles(vae: nn.Module) -> bool:
    """Whether the VAE cuts every decode into tiles by itself, as `comfyui/vae_tiles.py` needs."""
    return class_name(vae) == _IN_TILES and hasattr(vae, "_decode_pixels")


def unknown_part(vae: nn.Module) -> str | None:
    """Name a layer that might mix rows in a way that the band layers do not cover, if any does."""
    for layer in (vae, *getattr(vae, "decoder", nn.Identity()).modules()):
        kind = type(layer)
        package = "torch.nn" if kind.__module__.startswith("torch.nn.") else kind.__module__
        if kind.__name__ not in _KNOWN.get(package, ()):
            return f"{kind.__module__}.{kind.__name__}"
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            shape = (layer.kernel_size[-2], layer.stride[-2], layer.dilation[-2])
            # Circular padding would join the first band to the last.
            if shape not in ((1, 1, 1), (3, 1, 1)) or layer.padding_mode == "circular":
                return str(layer)
    return None
