"""Splits attention by heads, in a model whose tokens cannot be split. Exact.

Every rank runs all else whole, so it has the queries, keys and values already. Only the outputs
travel, in one all-gather. That pays where attention is most of the work, as in a long video.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from ...comm.group import Group
from ...plan import Parts, split
from ..attention import Attention, Seam


@dataclass(frozen=True, kw_only=True)
class AttentionAlone:
    """Says which attentions are split by heads.

    Attributes:
        layers: For each list of blocks, the parts of a block that hold them. A block may lack one.
        seam: How their kernel is reached.
    """

    layers: Mapping[str, tuple[str, ...]]
    seam: Seam

    def layers_of(self, model: nn.Module) -> list[nn.Module]:
        """Find the layers. One that lies within another is left to that one."""
        found: list[nn.Module] = []
        for path, names in self.layers.items():
            for block in model.get_submodule(path).children():
                found += [layer for name, layer in block.named_modules() if name in names]
        inner = {part for layer in found for part in layer.modules() if part is not layer}
        return [layer for layer in found if layer not in inner]


def attend_by_heads(group: Group, parts: Parts, attention: Attention) -> Tensor:
    """Attend with this rank's heads, and return the output of all."""
    spans = split(attention.query.shape[2], parts)
    own = slice(spans[group.rank].start, spans[group.rank].stop)
    query, key, value = (t[:, :, own] for t in (attention.query, attention.key, attention.value))
    mask = attention.mask
    if mask is not None and mask.shape[1] > 1:
        mask = mask[:, own]
    # With fewer heads than ranks, some ranks have none.
    output = attention.kernel(query, key, value, mask) if spans[group.rank] else query
    return group.gather(output.to(query.dtype), 2, [len(span) for span in spans])
