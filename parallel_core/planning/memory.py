"""The one model of a rank's device memory, for the planner, the loader, the library and the doctor.

A `Footprint` says what one prompt takes in the unsplit model. `RankMemory` divides that by a plan:

- Weights shrink by tensor parallel. Offload replaces blocks by its two device buffers.
- A layer that is dequantised at each use shrinks by tensor parallel, and by nothing else.
- Activations and cached features shrink with a rank's tokens. They do not by tensor parallel,
  under which the residual stream stays whole. Micro-batches add to them.
- Stale keys and values shrink by tensor parallel and by a codec. They do not with a rank's tokens,
  because each rank keeps those of every band.
- The bases of compression `residual` are all that a rank sends and receives, at full precision.
- Under batch parallel, all but the weights shrinks with a rank's pictures.
- ControlNets' weights shrink by tensor parallel, and are never offloaded.
"""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from torch import nn

from ..comm.codecs import codec_for
from ..engine.model_plan import ModelPlan
from ..hardware.memory import gigabytes
from ..layers.patch.bands import band_rows
from ..layers.sequence.stack import Block
from ..layers.sequence.tokens import TEXT
from ..layers.tensor.sharding import Shard, split_layers, width_of
from ..offload.residency import WeightSizes
from ..plan import (
    Plan,
    compression_of,
    layout_of,
    micro_batches_of,
    split_pictures,
    token_ratios,
    tp_ratios,
)
from .meta import is_linear
from .work import Work

# Stock ComfyUI leaves this much of a GPU to activations, however small the latent is.
MIN_ACTIVATIONS_ON_A_GPU = 0.8 * 2**30
# At its peak a call holds about this many tensors of the size of its largest queries.
_LIVE_ACTIVATIONS = 24
# With micro-batches a rank holds the keys and values of all tokens, at times for two layers. That
# adds up to this fraction of the unsplit model's activations, and a test holds it to that.
MICRO_BATCH_FRACTION = 0.25
# A ControlNet is a copy of the UNet's first half.
CONTROLNET_FRACTION = 0.5


@dataclass(frozen=True)
class WeightBytes:
    """The weights of the unsplit model, as they would lie on a device."""

    total: float
    shardable: float  # Tensor parallel cuts this many of them.
    min_resident: float  # This many are on the device even if every block is offloaded.

    @classmethod
    def of(cls, total: int, shardable: int, blocks: Sequence[int]) -> "WeightBytes":
        """`blocks` are the sizes of the blocks that offload may stream."""
        all_streamed = WeightSizes(total, blocks).on_device(len(blocks))
        return cls(total, shardable, min(all_streamed, total))


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What one prompt takes beside the weights, if the model is not split.

    Attributes:
        activations: The bytes at the peak of a call.
        min_activations: The bytes to allow for them, however few tokens a rank has.
        dequantised: The most bytes that a layer takes to dequantise its weight, if any does.
        adapted: The most that one takes to apply an adapter at each use, such as LoKr. That may
            work at the whole weight's size even on a shard.
        keys: The number of values in the keys of all self-attention layers, by head size.
        itemsize: The bytes of one such value.
        cached: The bytes that the feature cache keeps.
        controlnets: The bytes of each ControlNet's weights.
        controlnet_layers: Their attention layers together, as a fraction of the model's.
        second_models: The bytes of those that model patches hold. They run whole, on all tokens.
        rows: The height of the latent if the model is a UNet, and otherwise 0.
        halvings: How often that UNet halves its feature maps.
        keeps_all_tokens: Whether every rank keeps all tokens, as when attention alone is split.
        pictures: The number of pictures that all these sizes are for.
    """

    activations: float = 0
    min_activations: float = 0
    dequantised: float = 0
    adapted: float = 0
    keys: Mapping[int, int] = field(default_factory=dict)
    itemsize: int = 2
    cached: float = 0
    controlnets: tuple[int, ...] = ()
    rows: int = 0
    halvings: int = 0
    keeps_all_tokens: bool = False
    pictures: int = 1
    controlnet_layers: float = 0
    second_models: float = 0


class StateBytes(NamedTuple):
    """What a rank keeps from one step to the next."""

    stale: float = 0  # Patch parallel's keys and values take this much.
    cached: float = 0  # The feature cache takes this much.
    bases: float = 0  # Compression `residual` takes this much.

    @property
    def total(self) -> float:
        return sum(self)


@dataclass(frozen=True)
class MemoryNeed:
    """The bytes that a run takes beside the weights, on the rank that has the most work.

    Blocks are offloaded until `min_bytes` are free. The host's other models are unloaded until
    `preferred_bytes` are. Both include `fixed_bytes`, which do not shrink with a rank's tokens or
    with its part of the run's `pictures`.
    """

    min_bytes: float = 0
    preferred_bytes: float = 0
    fixed_bytes: float = 0
    pictures: int = 1

    def for_rank(self, plan: Plan, rank: int) -> "MemoryNeed":
        """Scale the need down to the tokens and pictures of `rank`."""
        ratios = token_ratios(plan)
        fraction = ratios[layout_of(plan).position(rank).tokens] / max(ratios)
        fraction *= picture_fraction(plan, self.pictures, rank)
        fraction /= picture_fraction(plan, self.pictures)

        def scaled(size: float) -> float:
            return size - max(size - self.fixed_bytes, 0) * (1 - fraction)

        return replace(
            self, min_bytes=scaled(self.min_bytes), preferred_bytes=scaled(self.preferred_bytes)
        )


def picture_fraction(plan: Plan, pictures: int, rank: int | None = None) -> float:
    """Return the part of so many pictures that `rank` has, or else the largest that any has."""
    counts = [len(own) for own in split_pictures(plan, pictures)]
    own = max(counts) if rank is None else counts[layout_of(plan).position(rank).batch]
    return own / pictures


def band_ratios(plan: Plan, rows: int, halvings: int) -> tuple[float, ...]:
    """Return the proportions of the ranks' tokens, after a UNet's bands are rounded to rows."""
    ratios = token_ratios(plan)
    if rows and plan.patch > 1:
        return tuple(map(len, band_rows(rows, halvings, ratios)))
    return ratios


class RankMemory:
    """One rank's part of a footprint. Without a `rank`, it is the largest part that any has."""

    def __init__(self, footprint: Footprint, plan: Plan, rank: int | None = None) -> None:
        self._footprint, self._plan = footprint, plan
        bands, shards = band_ratios(plan, footprint.rows, footprint.halvings), tp_ratios(plan)
        band, shard = max(bands), max(shards)
        self._token_rank = (
            bands.index(band) if rank is None else layout_of(plan).position(rank).tokens
        )
        if rank is not None:
            position = layout_of(plan).position(rank)
            band, shard = bands[position.tokens], shards[position.tp]
        self.token_fraction, self._tp_fraction = band / sum(bands), shard / sum(shards)
        if footprint.keeps_all_tokens or footprint.second_models:
            self.token_fraction = 1.0
        self.picture_fraction = picture_fraction(plan, footprint.pictures, rank)
        # A buffer has one slot for each band, and every slot is as large as the largest band.
        self._padding = len(bands) * max(bands) / sum(bands)

    def weights(self, whole: WeightBytes) -> tuple[float, float]:
        """Return the bytes of this rank's weights, and those that offload cannot take away."""
        fraction = 1 - whole.shardable / whole.total * (1 - self._tp_fraction)
        return whole.total * fraction, whole.min_resident * fraction

    def state(self, prompts: int = 1) -> StateBytes:
        """Return what this rank keeps between steps, if it computes so many prompts."""
        cached = self._footprint.cached * self.token_fraction
        own = prompts * self.picture_fraction
        return StateBytes(own * self._stale_bytes(), own * cached, own * self._base_bytes())

    def need(self, prompts: int, state_bytes: float) -> MemoryNeed:
        """Return all that this rank needs beside the model's weights."""
        footprint = self._footprint
        fraction = self.token_fraction + MICRO_BATCH_FRACTION * (micro_batches_of(self._plan) > 1)
        one_prompt = footprint.activations * fraction * self.picture_fraction
        lasting = state_bytes + sum(footprint.controlnets) * self._tp_fraction
        lasting += footprint.second_models
        dequantised = max(footprint.dequantised * self._tp_fraction, footprint.adapted)
        return MemoryNeed(
            # If memory is short, ComfyUI runs the prompts one after another.
            min_bytes=max(one_prompt, footprint.min_activations) + dequantised + lasting,
            # A CUDA graph shares no memory with eager calls, so activations count twice.
            preferred_bytes=2 * (prompts * one_prompt + dequantised) + lasting,
            fixed_bytes=footprint.min_activations + dequantised + lasting,
            pictures=footprint.pictures,
        )

    def _stale_bytes(self) -> float:
        """Keys and values are kept as they arrived, which is in the codec's form."""
        footprint, plan = self._footprint, self._plan
        if plan.patch == 1 or plan.patch_mode == "sync":
            return 0
        keys = sum(
            codec_for(plan).wire_bytes(values, footprint.itemsize, head_size)
            for head_size, values in footprint.keys.items()
        )
        return 2 * keys * self._networks * self._tp_fraction * self._padding

    def _base_bytes(self) -> float:
        footprint, plan = self._footprint, self._plan
        if compression_of(plan) != "residual":
            return 0
        keys = sum(footprint.keys.values()) * footprint.itemsize
        # When attention alone is split, only its outputs travel.
        tensors = 1 if footprint.keeps_all_tokens else _tensors_moved(plan, self._token_rank)
        return tensors * keys * self._networks * self._tp_fraction

    @property
    def _networks(self) -> float:
        """The attention layers of the model and its ControlNets, as a multiple of the model's."""
        return 1 + self._footprint.controlnet_layers


def _tensors_moved(plan: Plan, token_rank: int) -> float:
    """Return what a rank encodes and decodes for an attention, as a multiple of all its keys."""
    ratios, width = token_ratios(plan), plan.ulysses
    row, column = divmod(token_rank, width)
    own, in_row = ratios[token_rank], sum(ratios[row * width : (row + 1) * width])
    heads = sum(ratios[column::width]) / sum(ratios)
    # Ulysses moves queries, keys, values and outputs: those of its own tokens for the others'
    # heads, and those of the others' tokens for its own heads.
    by_ulysses = 4 * (own * (1 - heads) + (in_row - own) * heads) / sum(ratios)
    # Ring and patch parallel move the keys and values of all tokens, for this rank's heads.
    return by_ulysses + (2 * heads if len(ratios) > width else 0)


def estimate_activations(work: Work) -> float:
    """Return one prompt's activations, for a model of which ComfyUI has no estimate."""
    return _LIVE_ACTIVATIONS * max((layer.nbytes for layer in work.attention), default=0)


def footprint_of(
    model_plan: ModelPlan,
    shape: Sequence[int],
    itemsize: int,
    *,
    text_tokens: int = 0,
    growth: float = 1,
) -> Footprint:
    """Count the keys and cached features for a latent of `shape`, without running the model.

    Only the layers that `model_plan` enters are counted, so a plan with neither a split of the
    tokens nor a cache has none. `text_tokens` count where the text has a stream of its own.
    `growth` is the factor by which reference images lengthen the image's tokens.
    """
    policy, keys = model_plan.policy, Counter[int]()
    footprint = partial(Footprint, itemsize=itemsize, pictures=shape[0])
    if policy and model_plan.banding:
        for layer, level in model_plan.banding.attention_levels(model_plan.model).items():
            positions = math.prod(math.ceil(side / 2**level) for side in shape[2:])
            width = width_of(split_layers([layer], policy.shards).rows[0], 1)
            keys[width // _heads(layer, policy.shards)] += shape[0] * positions * width
        return footprint(keys=keys, rows=shape[-2], halvings=model_plan.halvings)
    if policy and (alone := model_plan.attention_alone):
        tokens = round(policy.tokens(model_plan.model, shape) * growth)
        for layer in alone.layers_of(model_plan.model):
            if width := _stream_width(layer):  # The size of its heads is not known.
                keys[width] += shape[0] * tokens * width
        return footprint(keys=keys, keeps_all_tokens=True)
    if not (policy and model_plan.blocks):
        return footprint()

    first = model_plan.blocks[0]
    rows = split_layers([first.module], policy.shards).rows
    # An inferred policy may have no rule for this block.
    width = width_of(rows[0], 0) if rows else _stream_width(first.module)
    image_tokens = round(policy.tokens(model_plan.model, shape) * growth)
    tokens = image_tokens + text_tokens if TEXT in first.streams.values() else image_tokens
    # The heads together may be wider than the stream, as MiniMax H3's are.
    outputs = split_layers(first.attention_layers, [r for r in policy.shards if r.units]).rows
    inner = width_of(outputs[0], 1) if outputs else width
    head_size = inner // _heads(first.module, policy.shards)
    for block in model_plan.all_blocks:
        all_layers = tokens + _image_attention_layers(block, policy.shards) * image_tokens
        keys[head_size] += shape[0] * all_layers * inner
    cached = _cached_features(model_plan) * shape[0] * image_tokens * width * itemsize
    return footprint(keys=keys, cached=cached)


def _stream_width(module: nn.Module) -> int:
    """Return the width that most of a module's linears read, or 0 if it has none."""
    return statistics.mode([width_of(m, 1) for m in module.modules() if is_linear(m)] or [0])


def _heads(block: nn.Module, rules: Sequence[Shard]) -> int:
    """Return the number of heads in the first attention layer of `block`."""
    names = [rule.units.rpartition(".")[2] for rule in rules if rule.units]
    counts = (getattr(m, name) for m in block.modules() for name in names if hasattr(m, name))
    return next(counts, 1)


def _image_attention_layers(block: Block, rules: Sequence[Shard]) -> int:
    """Count the layers in which a block attends to the image alone, beside its joint attention.

    The joint attention has an output projection for each stream, and each of these has one more.
    """
    if not block.stack.has_image_attention:
        return 0
    projections = split_layers(block.attention_layers, [rule for rule in rules if rule.units]).rows
    return max(len(projections) - len(block.streams), 0)


def _cached_features(model_plan: ModelPlan) -> int:
    """Return how many tensors of the size of the image's tokens the feature cache keeps."""
    plan, policy = model_plan.plan, model_plan.policy
    if policy is None or plan.cache == "none":
        return 0
    features = len(policy.stacks)
    if model_plan.predicts_layers:
        # In a block with two streams, half of the predicted layers are the text's.
        features = sum(
            math.ceil(len(split_layers([block.module], policy.shards).rows) / len(block.streams))
            for block in model_plan.all_blocks
        )
    if plan.cache == "taylorseer":
        return features * (plan.cache_order + 1)
    # These two also keep what they compare from one step to the next.
    return features + {"teacache": 1, "first_block": 2}[plan.cache]


def check_state_fits(model_plan: ModelPlan, state: StateBytes, free_bytes: float) -> None:
    """Refuse a run whose state is larger than `free_bytes`, and say what helps.

    A UNet's stale state is let through. It is about as large as its activations, which nothing
    refuses.
    """
    plan, free_bytes = model_plan.plan, max(free_bytes, 0)
    if model_plan.banding:
        state = StateBytes(bases=state.bases)
    if state.total <= free_bytes:
        return
    if state.total - state.bases <= free_bytes or state.bases == max(state):
        subject = "Compression residual keeps a base for every attention layer"
        remedy = "Use compression 4bit, which keeps none"
    elif state.stale > state.cached:
        subject = f"Patch mode {plan.patch_mode} keeps every layer's keys and values"
        remedy = "Use sequence parallel, which is exact and keeps nothing"
    elif model_plan.predicts_layers:
        subject = "taylorseer with per_block keeps every layer's outputs"
        remedy = "Turn per_block off, lower the order, or use more sequence parallel ranks"
    else:
        subject = f"{plan.cache} keeps features of earlier steps"
        remedy = "Use a lower order, more sequence parallel ranks, or fewer resident blocks"
    raise ValueError(
        f"{subject}, which for {model_plan.family} at this size is {gigabytes(state.total)} on "
        f"each device, and there is room for {gigabytes(free_bytes)}. {remedy}."
    )
