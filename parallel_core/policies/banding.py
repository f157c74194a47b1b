"""The vocabulary in which a UNet says how patch parallel cuts it into bands."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from torch import nn

from ..layers.attention import Seam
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
