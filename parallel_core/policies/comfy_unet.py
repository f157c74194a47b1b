"""ComfyUI's UNet: SD 1.5, SD 2, SDXL and their relatives."""

from dataclasses import replace

from torch import nn

from ..layers.attention import comfy_seam
from ..layers.model_patches import Site
from ..layers.tensor.sharding import Shard
from .banding import Banding
from .policy import Policy, of_class

_MODULE = "comfy.ldm.modules.diffusionmodules.openaimodel"

# Channels are split by whole groups of the second norm, so that its statistics stay local.
_RESIDUAL = Shard(
    of="ResBlock",
    units="out_layers.0.num_groups",
    columns=("in_layers.2", "emb_layers.1?", "out_layers.0"),
    rows=("out_layers.3",),
    segments={"emb_layers.1": lambda block: 2 if block.use_scale_shift_norm else 1},
)


def _self_attention(unet: nn.Module) -> list[nn.Module]:
    blocks = of_class(unet, "BasicTransformerBlock")
    return [block.attn1 for block in blocks if not block.disable_self_attn]


def _sites(unet: nn.Module) -> dict[str, Site]:
    sites = {
        "emb_patch": Site(),
        **dict.fromkeys(("input_block_patch", "input_block_patch_after_skip"), Site(banded=1)),
        "output_block_patch": Site(banded=2),
        **dict.fromkeys(("attn1_output_patch", "middle_patch"), Site(banded=1)),
        **dict.fromkeys(("attn2_patch", "attn2_output_patch"), Site(banded=1)),
        "attn2": Site(banded=1, by_head=True),
    }
    # In a few UNets `attn1` reads the text at some levels.
    if len(_self_attention(unet)) == len(of_class(unet, "BasicTransformerBlock")):
        sites |= {"attn1_patch": Site(banded=3), "attn1": Site(banded=3, by_head=True)}
    return sites


def _pairs(unet: nn.Module) -> dict[nn.Module, nn.Module]:
    blocks = of_class(unet, "ResBlock")
    sequences = [block.in_layers for block in blocks if not block.updown]
    sequences += [block.out_layers for block in blocks if not block.use_scale_shift_norm]
    if hasattr(unet, "out"):  # A ControlNet has no output head.
        sequences.append(unet.out)
    return {layers[0]: layers[-1] for layers in sequences if layers[-1].kernel_size == (3, 3)}


_BANDING = Banding(
    body=("input_blocks", "middle_block", "output_blocks", "out"),
    parts=(
        *("TimestepEmbedSequential", "ResBlock", "Downsample", "Upsample"),
        *("SpatialTransformer", "BasicTransformerBlock", "CrossAttention"),
    ),
    halvings=lambda unet: len(of_class(unet, "Downsample")),
    self_attention=_self_attention,
    seam=comfy_seam,
    resamplers={"Downsample": 1, "Upsample": -1},
    pairs=_pairs,
)

UNET = Policy(
    classes=(f"{_MODULE}.UNetModel",),
    shards=(
        _RESIDUAL,
        Shard(
            of="CrossAttention", units="heads", columns=("to_q", "to_k", "to_v"), rows=("to_out.0",)
        ),
        Shard(of="FeedForward", columns=("net.0.proj",), rows=("net.2",)),
    ),
    banding=_BANDING,
    residuals=("control",),
    sites=_sites,
)
# A ControlNet runs within its UNet's call. The layers that read the hint run whole, once a run.
CONTROLNET = Policy(
    classes=("comfy.cldm.cldm.ControlNet",),
    shards=UNET.shards,
    banding=replace(
        _BANDING, body=("input_blocks", "middle_block", "zero_convs", "middle_block_out")
    ),
)

POLICIES = (UNET, CONTROLNET, Policy(classes=(f"{_MODULE}.ResBlock",), shards=(_RESIDUAL,)))
