"""The vocabulary in which a model family says how it splits."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..caching.signals import Signal
from ..layers.attention import Seam
from ..layers.model_patches import BLOCKS, Site, model_patches_in
from ..layers.sequence.stack import Stack
from ..layers.tensor.sharding import Shard
from ..nested import Inputs

Obstacles = Callable[[nn.Module, Inputs], list[str]]  # names what in a call a split would change

# Safe on a band in any family: they work on each position alone, or a band layer replaces them.
_COMMON_PARTS = {
    *("Sequential", "ModuleList", "ModuleDict", "ParameterDict", "Identity", "Dropout"),
    *("Linear", "LayerNorm", "RMSNorm", "SiLU", "GELU", "ReLU", "Mish", "GEGLU", "FeedForward"),
    *("Conv2d", "GroupNorm"),
}


@dataclass(frozen=True, kw_only=True)
class Banding:
    """How a UNet is cut into bands."""

    body: tuple[str, ...]  # the children that see feature maps
    parts: tuple[str, ...]  # the family's own classes that may occur in the body
    halvings: Callable[[nn.Module], int]
    self_attention: Callable[[nn.Module], list[nn.Module]]
    seam: Seam
    # The classes that halve (1) or double (-1) the feature map, as `body` runs in its order.
    resamplers: Mapping[str, int] = field(default_factory=dict)
    odd_heights: Callable[[nn.Module], bool] = lambda _: True
    # Convolutions whose input the model pads at the bottom itself, with the number of rows.
    prepadded: Callable[[nn.Module], dict[nn.Module, int]] = lambda _: {}
    # Norms whose output meets nothing but a SiLU on its way to a plain 3x3 convolution.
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
            # An AttributeError, on purpose, if the model has moved on from its policy.
            if (module := getattr(model, child)) is not None:
                yield from module.named_modules(prefix=child)

    def unknown_parts(self, model: nn.Module) -> list[str]:
        """Layers that might mix rows in a way that the band layers do not cover."""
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


def comfy_patches(model: nn.Module, inputs: Inputs) -> list[str]:
    return [
        f"the model patch {site}" for site in {site: 0 for site, *_ in model_patches_in(inputs)}
    ]


def transformer_sites(model: nn.Module) -> Mapping[str, Site]:
    return {"post_input": Site(), BLOCKS: Site()}


def patches(shape: Sequence[int], size: int | Sequence[int]) -> int:
    """How many patches of `size` cover a latent. One number is a square on each frame."""
    sides = [size, size] if isinstance(size, int) else list(size)
    sides = [1] * (len(shape) - 2 - len(sides)) + sides
    return math.prod(
        math.ceil(length / side) for length, side in zip(shape[2:], sides, strict=False)
    )


@dataclass(frozen=True, kw_only=True)
class Policy:
    classes: tuple[str, ...]  # matched exactly, so a new subclass is refused and not split wrongly
    shards: tuple[Shard, ...]  # what no rule names stays whole on every rank
    banding: Banding | None = None  # for a UNet
    stacks: tuple[Stack, ...] = ()  # for a transformer, in the order in which they run
    signal: Signal | None = None  # that TeaCache watches, for a transformer
    # A latent's image tokens, from the model and the latent's shape.
    tokens: Callable[[Any, Sequence[int]], int] = lambda model, shape: patches(
        shape, model.patch_size
    )
    residuals: tuple[str, ...] = ()  # arguments that hold a ControlNet's output
    obstacles: Obstacles = comfy_patches  # to any split by `parallelize`
    # Where the workers can serve ComfyUI's patches under a split.
    sites: Callable[[nn.Module], Mapping[str, Site]] = transformer_sites
    # Whether it reads the sigmas in `transformer_options`. If not, they are kept from it, so that
    # another number of steps costs no new CUDA graph.
    reads_schedule: Callable[[nn.Module], bool] = lambda _: False
    # Functions beside the model's class that make a tensor on the CPU and copy it to their last
    # argument's device, which no CUDA graph can hold. They are run with that device as default.
    cpu_factories: tuple[str, ...] = ()
    # Whether its forward may call `torch.tensor` on a list of numbers, which is such a copy too.
    makes_constants: Callable[[Any], bool] = lambda _: False


def of_class(model: nn.Module, name: str) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ == name]


def is_block(module: nn.Module) -> bool:
    """Tell a block by its class's name, as ComfyUI and diffusers name theirs. It needs no policy.

    diffusers also calls a whole level of a UNet a block. Those are left out, because offload keeps
    two blocks on the device, and two levels would fill it.
    """
    kind = type(module)
    return "Block" in kind.__name__ and not kind.__module__.endswith("unet_2d_blocks")
