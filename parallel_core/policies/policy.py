"""The vocabulary in which a model family says how it splits."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..caching.signals import Signal
from ..layers.model_patches import BLOCKS, BlockSite, Site, model_patches_in
from ..layers.sequence.attention_alone import AttentionAlone
from ..layers.sequence.stack import Stack
from ..layers.sequence.tokens import IMAGE, JOINT, TEXT
from ..layers.tensor.sharding import Shard
from ..nested import Inputs
from .banding import Banding, Obstacles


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


def sites_with(**others: Site) -> Callable[[nn.Module], Mapping[str, Site]]:
    """For a transformer that calls model patches at other sites too."""
    return lambda model: {**transformer_sites(model), **others}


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
        attention_alone: For a transformer without `stacks`, the attentions to split by heads.
        unsplit_because: What keeps its tokens from being split, for a refusal.
        signal: For a transformer, what TeaCache watches. No feature cache runs without it.
        tokens: Given a latent's shape too, the number of image tokens that the latent makes.
        residuals: The model's arguments that hold a ControlNet's output.
        references: The model's arguments that hold latents whose tokens follow the image's. The
            ranks' parts of a ControlNet's residuals depend on their number.
        obstacles: Given a call too, names the features that `parallelize` must refuse to split.
        sites: The places where the workers can serve ComfyUI's model patches under a split.
        reads_schedule: Whether the forward reads the sigmas in `transformer_options`. If not, they
            are not sent, so that another number of steps costs no new CUDA graph.
        cpu_factories: Functions beside the model's class, or methods of the classes there, that
            make a tensor on the CPU and copy it to the device of their last tensor argument. No
            CUDA graph can hold that copy, so they are run with that device as the default.
        makes_constants: Whether the forward may call `torch.tensor` on a list of numbers, which is
            such a copy too.
        replays_stack_only: Whether the forward reads values from the GPU, or uploads some, outside
            its one stack. That part then runs eagerly, and only the blocks are a CUDA graph. They
            must all get the same arguments, and `signal` must name a layer of theirs.
        eager_because: What keeps any call from being replayed as a CUDA graph, if anything does.
        is_inferred: Whether the pack inferred this policy from a trace, and nobody wrote it.
    """

    classes: tuple[str, ...]
    shards: tuple[Shard, ...]
    banding: Banding | None = None
    stacks: tuple[Stack, ...] = ()
    attention_alone: AttentionAlone | None = None
    unsplit_because: str | None = None
    signal: Signal | None = None
    tokens: Callable[[Any, Sequence[int]], int] = lambda model, shape: count_tokens(
        shape, model.patch_size
    )
    residuals: tuple[str, ...] = ()
    references: tuple[str, ...] = ()
    obstacles: Obstacles = comfy_model_patches
    sites: Callable[[nn.Module], Mapping[str, Site]] = transformer_sites
    reads_schedule: Callable[[nn.Module], bool] = lambda _: False
    cpu_factories: tuple[str, ...] = ()
    makes_constants: Callable[[Any], bool] = lambda _: False
    replays_stack_only: bool = False
    eager_because: str | None = None
    is_inferred: bool = False


def class_name(module: nn.Module) -> str:
    """The full name of the module's class, as `Policy.classes` has it."""
    return f"{type(module).__module__}.{type(module).__qualname__}"


def of_class(model: nn.Module, name: str) -> list[Any]:
    """Return the modules whose class has this name. A policy reads that class's own attributes."""
    return [module for module in model.modules() if type(module).__name__ == name]


def block_lists(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the outermost lists of modules, each with its path. Any stack is one of these."""
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield prefix + name, child
        else:
            yield from block_lists(child, f"{prefix}{name}.")


def is_block(module: nn.Module) -> bool:
    """Tell a block by its class's name, as ComfyUI and diffusers name theirs. It needs no policy.

    diffusers also calls a whole level of a UNet a block. Those are left out, because offload keeps
    two blocks on the device, and two levels would fill it.
    """
    kind = type(module)
    return "Block" in kind.__name__ and not kind.__module__.endswith("unet_2d_blocks")
