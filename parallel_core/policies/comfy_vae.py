"""The VAEs of ComfyUI whose decoders can be cut into bands."""

from torch import nn

# SD, SDXL, SD3, Flux and HunyuanVideo 1 all take their decoder from this module.
_KL = "comfy.ldm.modules.diffusionmodules.model"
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
    "comfy.ops": ("Conv2d", "Conv3d", "GroupNorm"),
    "torch.nn": ("Module", "ModuleList", "Sequential", "Identity", "Dropout", "SiLU", "Upsample"),
}


def unknown_part(vae: nn.Module) -> str | None:
    """Name a layer that might mix rows in a way that the band layers do not cover, if any does."""
    for layer in (vae, *getattr(vae, "decoder", nn.Identity()).modules()):
        kind = type(layer)
        package = "torch.nn" if kind.__module__.startswith("torch.nn.") else kind.__module__
        if kind.__name__ not in _KNOWN.get(package, ()):
            return f"{kind.__module__}.{kind.__name__}"
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            shape = (
                layer.kernel_size[-2],
                layer.stride[-2],
                layer.dilation[-2],
                layer.padding_mode,
            )
            if shape not in ((1, 1, 1, "zeros"), (3, 1, 1, "zeros")):
                return str(layer)
    return None
