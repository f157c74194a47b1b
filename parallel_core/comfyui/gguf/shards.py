"""Cuts a GGUF weight's blocks for tensor parallel, without dequantising them.

A shard keeps the whole blocks that cover it. If it ends inside one, as an odd number of heads does
in a K type's 256 values, it is trimmed each time that it is dequantised. So any cut is exact.
"""

import math
from dataclasses import replace

from ...layers.tensor.shard_spec import ShardSpec
from .blocks import TYPES
from .weight import GGUFWeight


def shard_of(weight: GGUFWeight, spec: ShardSpec) -> GGUFWeight:
    """Return a copy of the blocks that `spec` needs, as a weight of the shard's shape."""
    layout, block = weight.block_layout, TYPES[weight.block_layout.kind]
    outer, inner = math.prod(layout.shape[: spec.dim]), math.prod(layout.shape[spec.dim + 1 :])
    if spec.whole * inner % block.values:
        # These rows begin inside blocks, as some of SDXL's do, so a range of inputs needs them all.
        return GGUFWeight(weight.blocks.clone(), replace(layout, trims=(spec,)), weight.dtype)

    unit = block.values // math.gcd(block.values, inner)  # So many channels fill whole blocks.
    units = spec.in_blocks(unit)
    by_unit = weight.blocks.view(outer, units.whole, -1)
    blocks = replace(units, dim=1).take(by_unit).view(-1, block.nbytes)
    spans, covered = [], 0
    for span, covering in zip(spec.spans, units.spans, strict=True):
        start = covered + span.start % unit
        spans.append(range(start, start + len(span)))
        covered += len(covering) * unit
    trims = (ShardSpec(spec.dim, tuple(spans), covered),) if covered > spec.length else ()
    shape = (*layout.shape[: spec.dim], covered, *layout.shape[spec.dim + 1 :])
    return GGUFWeight(blocks, replace(layout, shape=shape, trims=trims), weight.dtype)
