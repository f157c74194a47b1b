"""NVFP4 and MXFP8, in which each block of 16 or 32 inputs of a row has a scale.

The values lie row by row, padded with zeros to whole blocks along both axes. The scales lie in
cuBLAS's tiles of 128 rows by 4 blocks. A shard is laid out and padded in the same way, so the
kernels cannot tell it from a weight that was quantised at that size.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers.tensor.shard_spec import ShardSpec
from .scaled import Layout, QuantizedTensor


class _BlockScaled(Layout):
    block: int  # So many inputs share a scale.
    values_per_byte: int
    scales_field: str  # The blocks' scales have this name among the layout's parameters.

    def dequantises_in(self, layer: nn.Module) -> bool:
        # ComfyUI sets this on cards before Blackwell, which have no kernels for these formats.
        return getattr(layer, "_full_precision_mm", False)

    def dequantised(self, weight: Tensor) -> Tensor:
        return weight.dequantize()

    def input_group(self, weight: Tensor) -> int:
        # The kernels want rows of a multiple of 16 bytes, which for NVFP4 is two blocks.
        return 32

    def obstacle(self, weight: Tensor, spec: ShardSpec) -> str | None:
        *edges, end = (edge for span in spec.spans for edge in (span.start, span.stop))
        if end != spec.whole:  # A weight's last block may be padded, and then so is the shard's.
            edges.append(end)
        if spec.dim == 1 and any(edge % self.block for edge in edges):
            return (
                f"which scales inputs in blocks of {self.block}, "
                "and this layer's parts end inside one"
            )
        return None

    def take(self, weight: QuantizedTensor, spec: ShardSpec) -> Tensor:
        from comfy_kitchen.float_utils import from_blocked, to_blocked

        tiled = getattr(weight._params, self.scales_field)
        rows, columns = weight.padded_shape
        # Few operators take fp8, so values and scales are moved as bytes.
        data = weight._qdata.view(torch.uint8)
        scales = from_blocked(tiled.view(torch.uint8), rows, columns // self.block)
        if spec.dim == 0:
            padding = (0, 0, 0, -spec.length % self.block)
            data, scales = F.pad(spec.take(data), padding), F.pad(spec.take(scales), padding)
        else:
            blocks = spec.in_blocks(self.block)
            data = blocks.take(data.view(rows, -1, self.block // self.values_per_byte)).flatten(1)
            scales = blocks.take(scales)
        changes = {self.scales_field: to_blocked(scales, flatten=False).view(tiled.dtype)}
        params = replace(weight._params, orig_shape=spec.shape_of(weight), **changes)
        return type(weight)(data.view(weight._qdata.dtype), weight._layout_cls, params)


class NVFP4(_BlockScaled):
    """Every shard keeps the whole weight's second scale, by which all blocks are multiplied."""

    layouts = ("TensorCoreNVFP4Layout",)
    block, values_per_byte, scales_field = 16, 2, "block_scale"


class MXFP8(_BlockScaled):
    layouts = ("TensorCoreMXFP8Layout",)
    block, values_per_byte, scales_field = 32, 1, "scale"
