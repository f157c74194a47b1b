"""The layers that diffusers' models share. Each can also be split on its own."""

from collections.abc import Iterable

from torch import nn

from ..layers.tensor.sharding import Shard
from ..nested import Inputs
from .policy import Policy

# These processors treat every sample, query and head alike. Others, such as PAG's, need not.
PLAIN_PROCESSORS = (
    *("AttnProcessor2_0", "FusedAttnProcessor2_0", "AttnProcessor", "SlicedAttnProcessor"),
    *("XFormersAttnProcessor", "FluxAttnProcessor", "HunyuanVideoAttnProcessor2_0"),
    *("IPAdapterAttnProcessor", "IPAdapterAttnProcessor2_0"),
)


def processors(model: nn.Module, inputs: Inputs) -> list[str]:
    """Name the attention processors whose effect a split might change."""
    names = {type(m.processor).__name__ for m in model.modules() if hasattr(m, "processor")}
    return [f"the attention processor {name}" for name in sorted(names - {*PLAIN_PROCESSORS})]


def diffusers_hooks(layers: Iterable[nn.Module]) -> list[str]:
    registries = [vars(layer).get("_diffusers_hook") for layer in layers]
    return [name for registry in registries if registry for name in registry.hooks]


def own_speedups(block: nn.Module) -> str | None:
    """Name a cache or a split of diffusers' own that is on this block.

    Those caches decide from the tokens at hand, so the ranks would disagree and hang.
    """
    attention = [layer.processor for layer in block.modules() if hasattr(layer, "processor")]
    if any(getattr(processor, "_parallel_config", None) for processor in attention):
        return "diffusers' context parallelism already splits it"
    hooks = diffusers_hooks(block.modules())
    found = [name for name in hooks if "offload" not in name and "casting" not in name]
    return f"it has diffusers' hook {found[0]}" if found else None


def _own_weights(layer: nn.Module) -> str | None:
    name = type(layer.processor).__name__
    return f"its processor, {name}, has weights" if hasattr(layer.processor, "parameters") else None


ATTENTION = Shard(
    of=("Attention?", "FluxAttention?"),
    units="heads",
    columns=(
        *("to_q", "to_k", "to_v", "add_q_proj?", "add_k_proj?", "add_v_proj?"),
        *("to_qkv?", "to_kv?", "to_added_qkv?"),
    ),
    rows=("to_out.0?", "to_add_out?"),  # A single-stream block does the sum itself.
    segments={"to_qkv": 3, "to_kv": 2, "to_added_qkv": 3},
    counts=("inner_dim", "inner_kv_dim?"),
    obstacle=_own_weights,
)
FEED_FORWARD = Shard(of="FeedForward?", columns=("net.0.proj",), rows=("net.2",))
# Channels are split by whole groups of the second norm, so that its statistics stay local.
RESIDUAL = Shard(
    of="ResnetBlock2D",
    units="norm2.num_groups",
    columns=("conv1", "time_emb_proj?", "norm2"),
    rows=("conv2",),
    segments={"time_emb_proj": lambda b: 2 if b.time_embedding_norm == "scale_shift" else 1},
)

POLICIES = (
    Policy(classes=("diffusers.models.resnet.ResnetBlock2D",), shards=(RESIDUAL,)),
    Policy(
        classes=("diffusers.models.attention.BasicTransformerBlock",),
        shards=(ATTENTION, FEED_FORWARD),
        obstacles=processors,
    ),
)
