"""The vocabulary in which a model family says how it splits."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..caching.signals import Signal
from ..layers.attention import Seam
from ..layers.model_patches import BLOCKS, BlockSite, Site, model_patches_in
from ..layers.sequence.stack import Stack
from ..layers.sequence.tokens import IMAGE, JOINT, TEXT
from ..layers.tensor.sharding import Shard
from ..nested import Inputs

# Given the model and a call, `Obstacles` names the features whose effect a split would change.
Obstacles = Callable[[nn.Module, Inputs], list[str]]

# These classes are safe on a band in any family: they work on each position alone, or a band
# layer replaces them.
_COMMON_PARTS = {
    *("Sequential", "ModuleList", "ModuleDict", "ParameterDict", "Identity", "Dropout"),
    *("Linear", "LayerNorm", "RMSNorm", "SiLU", "GELU", "ReLU", "Mish", "GEGLU", "FeedForward"),
    *("Conv2d", "GroupNorm"),
}


@dataclass(frozen=True, kw_only=True)
class Banding:
    """Says how a UNet is cut into horizontal bands. Each function here is given the model.

    Attributes:
        body: The children that see feature maps. Their convolutions and GroupNorms are replaced.
        parts: The family's own classes that may occur in the body. Any other is refused.
        halvings: How many times the UNet halves the height.
        self_attention: The layers that need the keys and values of every band.
        seam: How the attention kernel of those layers is reached.
        resamplers: The classes that halve (1) or double (-1) the feature map. The memory model
            counts them along `body`, which must then be in the order in which it runs.
        odd_heights: Whether the height need not be a multiple of `2**halvings`.
        prepadded: The convolutions whose input the model pads at the bottom itself, each with the
            number of rows.
        pairs: The norms whose output meets nothing but a SiLU on its way to a plain 3x3
            convolution, each with that convolution. A pair shares one collective.
        obstacles: Given a call too, names the features that need the whole image.
    """

    body: tuple[str, ...]
    parts: tuple[str, ...]
    halvings: Callable[[nn.Module], int]
    self_attention: Callable[[nn.Module], list[nn.Module]]
    seam: Seam
    resamplers: Mapping[str, int] = field(default_factory=dict)
    odd_heights: Callable[[nn.Module], bool] = lambda _: True
    prepadded: Callable[[nn.Module], dict[nn.Module, int]] = lambda _: {}
    pairs: Callable[[nn.Module], dict[nn.Module, nn.Module]] = lambda _: {}
    obstacles: Obstacles = lambda *_: []

    def attention_levels(self, model: nn.Module) -> dict[nn.Module, int]:
        """Return how often the feature map has been halved at each self-attention layer."""
        layers, levels, level = set(self.self_attention(model)), {}, 0
        for _, module in self.body_modules(model):
            level += self.resamplers.get(type(module).__name__, 0)
            if module in layers:
                levels[module] = level
        return levels

    def body_modules(self, model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        for child in self.body:
            # A model that lacks a child which its policy names raises AttributeError, on purpose.
            if (module := getattr(model, child)) is not None:
                yield from module.named_modules(prefix=child)

    def unknown_parts(self, model: nn.Module) -> list[str]:
        """Name the layers that might mix rows in a way that the band layers do not cover."""
        found = []
        for name, module in self.body_modules(model):
            kind = type(module)
            if kind.__name__ not in _COMMON_PARTS and kind.__name__ not in self.parts:
                found.append(f"{kind.__name__} ({name})")
            elif isinstance(module, nn.Conv2d):
                if module.padding_mode != "zeros":
                    found.append(f"{module.padding_mode} padding ({name})")
            elif kind.__name__ == "Conv2d" and not kind.__module__.startswith("peft.tuners.lora."):
                # PEFT's LoRA convolves through real Conv2d children. Its other adapters do not.
                found.append(f"{kind.__module__}.Conv2d ({name})")
        return found


def comfy_model_patches(model: nn.Module, inputs: Inputs) -> list[str]:
    sites = dict.fromkeys(site for site, *_ in model_patches_in(inputs))
    return [f"the model patch {site}" for site in sites]


# ComfyUI's transformers have all taken these names from Flux, whatever their own blocks are called.
COMFY_BLOCKS = BlockSite(
    lists=("double_block", "single_block"),
    streams={IMAGE: "img", JOINT: "img", TEXT: "txt"},
    image_range="img_slice",
)


def transformer_sites(model: nn.Module) -> Mapping[str, Site]:
    """ComfyUI's transformers call model patches after their embeddings, and in a block's place."""
    return {"post_input": Site(), BLOCKS: Site(blocks=COMFY_BLOCKS)}


def count_tokens(shape: Sequence[int], patch_size: int | Sequence[int]) -> int:
    """Return how many tokens a latent of `shape` makes. One number is a square on each frame."""
    sides = [patch_size, patch_size] if isinstance(patch_size, int) else list(patch_size)
    sides = [1] * (len(shape) - 2 - len(sides)) + sides
    return math.prod(
        math.ceil(length / side) for length, side in zip(shape[2:], sides, strict=False)
    )


@dataclass(frozen=True, kw_only=True)
class Policy:
    """All that the pack knows about one model family. Each function here is given the model.

    Attributes:
        classes: The models' full class names. They match exactly, so a new subclass is refused
            and not split wrongly.
        shards: The rules of tensor parallel. A layer that no rule names stays whole on every rank.
        banding: For a UNet, how patch parallel cuts it into bands.
        stacks: For a transformer, its stacks of blocks, in the order in which they run.
        signal: For a transformer, what TeaCache watches. No feature cache runs without it.
        tokens: Given a latent's shape too, the number of image tokens that the latent makes.
        residuals: The model's arguments that hold a ControlNet's output.
        obstacles: Given a call too, names the features that `parallelize` must refuse to split.
        sites: The places where the workers can serve ComfyUI's model patches under a split.
        reads_schedule: Whether the forward reads the sigmas in `transformer_options`. If not, they
            are not sent, so that another number of steps costs no new CUDA graph.
        cpu_factories: Functions beside the model's class that make a tensor on the CPU and copy it
            to their last argument's device. No CUDA graph can hold that copy, so they are run
            with that device as the default.
        makes_constants: Whether the forward may call `torch.tensor` on a list of numbers, which is
            such a copy too.
    """

    classes: tuple[str, ...]
    shards: tuple[Shard, ...]
    banding: Banding | None = None
    stacks: tuple[Stack, ...] = ()
    signal: Signal | None = None
    tokens: Callable[[Any, Sequence[int]], int] = lambda model, shape: count_tokens(
        shape, model.patch_size
    )
    residuals: tuple[str, ...] = ()
    obstacles: Obstacles = comfy_model_patches
    sites: Callable[[nn.Module], Mapping[str, Site]] = transformer_sites
    reads_schedule: Callable[[nn.Module], bool] = lambda _: False
    cpu_factories: tuple[str, ...] = ()
    makes_constants: Callable[[Any], bool] = lambda _: False


def of_class(model: nn.Module, name: str) -> list[Any]:
    """Return the modules whose class has this name. A policy reads that class's own attributes."""
    return [module for module in model.modules() if type(module).__name__ == name]


def is_block(module: nn.Module) -> bool:
    """Tell a block by its class's name, as ComfyUI and diffusers name theirs. It needs no policy.

    diffusers also calls a whole level of a UNet a block. Those are left out, because offload keeps
    two blocks on the device, and two levels would fill it.
    """
    kind = type(module)
    return "Block" in kind.__name__ and not kind.__module__.endswith("unet_2d_blocks")
