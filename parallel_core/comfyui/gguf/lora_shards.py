"""Turns the LoRA patches of a whole weight into patches of a rank's shard, to apply at each use.

Other formats have their LoRAs merged into the whole weight, which is then cut. A GGUF weight would
lose its quantisation by that, so here the patches are cut instead:

- LoRA and LoHa have their factors cut, and differences and merges their tensors.
- DoRA's norms span the ranks. They do not change, so they are found once, from the whole weight.
- Any other adapter runs on the shard with zeros around it. That is right if it takes nothing from
  the rest of the weight. LoKr never does, nor does OFT if its blocks end where the shard does.

Each cut patch is tried against ComfyUI's result on the whole weight, and refused if it differs.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from comfy.lora import calculate_weight
from comfy.weight_adapter import WeightAdapterBase
from torch import Tensor

from ...layers.tensor.shard_spec import ShardSpec
from ..formats import format_of
from ..lora import LoraPatch, failing_loudly

# These are places in an adapter's `weights`. The pairs are those of the factors of a product.
_FACTORS = {"lora": [(0, 1)], "loha": [(0, 1), (3, 4)]}
_TUCKER_CORE = {"lora": 3, "loha": 5}
_DORA_SCALE = {"lora": 4, "loha": 7, "lokr": 8, "glora": 5, "oft": 3, "boft": 3}
# A cut patch may be off by this part of what the patch changes, and by fp32's rounding.
_OF_THE_CHANGE, _OF_THE_WEIGHT = 1e-4, 2e-6


def cut_patches(
    name: str, patches: Sequence[LoraPatch], whole: Tensor, spec: ShardSpec
) -> list[LoraPatch]:
    """`whole` has the values of the weight `name` in fp32, and is overwritten."""
    all_cut = []
    for patch in patches:
        before, shape = spec.take(whole), whole.shape
        with failing_loudly(name):
            cut = _cut_patch(name, patch, whole, spec)
            whole = calculate_weight([patch], whole, name)
        if whole.shape != shape:
            raise ValueError(
                f"Tensor parallel cannot split {name}: a LoRA gives it the unexpected shape "
                f"{tuple(whole.shape)}. Use another split."
            )
        expected = spec.take(whole)
        limit = _OF_THE_CHANGE * expected.dist(before) + _OF_THE_WEIGHT * expected.norm()
        if not expected.dist(calculate_weight(cut, before, name)) <= limit:
            kind = getattr(patch[1], "name", "unknown").upper()
            raise ValueError(
                f"Tensor parallel cannot apply a LoRA of the kind {kind} to {name} of a GGUF "
                "model, since it mixes channels that lie on different ranks. Bypass that LoRA's "
                "node, or use a safetensors file of this model, or another split."
            )
        all_cut += cut
    return all_cut


def _cut_patch(name: str, patch: LoraPatch, whole: Tensor, spec: ShardSpec) -> list[LoraPatch]:
    """Return the shard's patch, or none if the patch lies on other ranks. `whole` is only read."""
    strength, value, model_strength, offset, function = patch
    if offset is not None:
        dim, start, length = offset
        whole = whole.narrow(dim, start, length)
        if dim == spec.dim:
            offset, spec = _within(spec, range(start, start + length))
            if not spec.length:
                return []

    if _dora_scale(value) is not None:
        gain = _dora_gain(name, value, function, model_strength * whole)
        gain = spec.take(gain) if gain.shape[spec.dim] > 1 else gain
        plain = _cut_patch(name, (1.0, _without_dora(value), 1.0, None, function), whole, spec)
        return [(strength, _Decomposed(gain, plain), model_strength, offset, None)]
    # A function, such as the one that swaps scale and shift, works on the whole difference.
    if function is None and (cut := _cut_value(name, value, whole, spec)) is not None:
        return [(strength, cut, model_strength, offset, None)]
    among_zeros = _AmongZeros(spec, (strength, value, 1.0, None, function))
    return [(1.0, among_zeros, model_strength, offset, None)]


def _within(spec: ShardSpec, region: range) -> tuple[tuple[int, int, int], ShardSpec]:
    """Return where the shard holds its part of `region`, as an offset, and which part that is."""
    before = sum(len(range(span.start, min(span.stop, region.start))) for span in spec.spans)
    spans = (
        range(max(span.start - region.start, 0), min(span.stop, region.stop) - region.start)
        for span in spec.spans
    )
    part = ShardSpec(spec.dim, tuple(filter(None, spans)), len(region))
    return (spec.dim, before, part.length), part


def _cut_value(name: str, value: Any, whole: Tensor, spec: ShardSpec) -> object:
    """Cut the tensors of a patch. Return None if it is not of a form that allows that."""
    if isinstance(value, WeightAdapterBase):
        return _cut_factors(value, whole.shape, spec)
    if isinstance(value, list):  # This is another model's weight, with that model's own patches.
        (other, convert), *patches = value
        if patches:
            values = other.to(whole.device).to(whole.dtype, copy=True)
            patches = cut_patches(name, patches, values, spec)
        return [(format_of(other).take(other, spec), convert), *patches]
    kind, (tensor, *_) = ("diff", value) if len(value) == 1 else value
    return (kind, (spec.take(tensor),)) if tensor.shape == whole.shape else None


def _cut_factors(
    adapter: WeightAdapterBase, shape: torch.Size, spec: ShardSpec
) -> WeightAdapterBase | None:
    weights = list(adapter.weights)
    if adapter.name not in _FACTORS or weights[_TUCKER_CORE[adapter.name]] is not None:
        return None
    for up, down in _FACTORS[adapter.name]:
        if (weights[up].shape[0], *weights[down].shape[1:]) != shape:
            return None
        cut = down if spec.dim else up
        weights[cut] = spec.take(weights[cut])
    if adapter.name == "lora":
        weights[-1] = None  # This is the shape to which it would pad the whole weight.
    return type(adapter)(set(), tuple(weights))


def _dora_scale(value: object) -> Tensor | None:
    if isinstance(value, WeightAdapterBase) and value.name in _DORA_SCALE:
        return value.weights[_DORA_SCALE[value.name]]
    return None


def _without_dora(adapter: WeightAdapterBase) -> WeightAdapterBase:
    weights = list(adapter.weights)
    weights[_DORA_SCALE[adapter.name]] = None
    return type(adapter)(set(), tuple(weights))


def _dora_gain(name: str, adapter: WeightAdapterBase, function: object, whole: Tensor) -> Tensor:
    """Return the factor by which DoRA multiplies each output, or each input, of a patched weight.

    It is read off ComfyUI's results with and without DoRA, so that the norms are ComfyUI's own.
    """
    scaled = calculate_weight([(1.0, adapter, 1.0, None, function)], whole.clone(), name)
    plain = calculate_weight([(1.0, _without_dora(adapter), 1.0, None, function)], whole, name)
    axis = 0 if adapter.weights[_DORA_SCALE[adapter.name]].shape[0] == len(plain) else 1
    others = [dim for dim in range(plain.ndim) if dim != axis]
    products = scaled.mul_(plain).sum(others, keepdim=True)
    return (products / plain.square_().sum(others, keepdim=True)).nan_to_num(1)


class _Decomposed(WeightAdapterBase):
    """DoRA on a shard: the patches without it, and then the gain that it was found to have."""

    name = "dora"

    def __init__(self, gain: Tensor, patches: list[LoraPatch]) -> None:
        self.weights = (gain, patches)

    def calculate_weight(self, weight: Tensor, key: str, strength: float, *_: object) -> Tensor:
        gain, patches = self.weights
        return weight.lerp_(calculate_weight(patches, weight.clone(), key).mul_(gain), strength)


class _AmongZeros(WeightAdapterBase):
    """Runs a patch on a weight of the whole size, of which all but the shard is zero."""

    name = "shard"

    def __init__(self, spec: ShardSpec, patch: LoraPatch) -> None:
        self.weights, self._spec = (patch,), spec

    def calculate_weight(self, weight: Tensor, key: str, *_: object) -> Tensor:
        spec = self._spec
        whole = weight.new_zeros(replace(spec, spans=(range(spec.whole),)).shape_of(weight))
        pieces = weight.split([len(span) for span in spec.spans], spec.dim)
        for span, piece in zip(spec.spans, pieces, strict=True):
            whole.narrow(spec.dim, span.start, len(span)).copy_(piece)
        return weight.copy_(spec.take(calculate_weight(self.weights, whole, key)))
