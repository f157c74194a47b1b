"""Splits attention by heads, in a model whose tokens cannot be split. Exact without a codec.

Every rank runs all else whole, so it has the queries, keys and values already. Only the outputs
travel, in one all-gather. That pays where attention is most of the work, as in a long video.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from ...comm.codecs import IDENTITY, Codec
from ...comm.group import Group, Route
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


def attend_by_heads(
    group: Group, parts: Parts, attention: Attention, codec: Codec = IDENTITY
) -> Tensor:
    """Attend with this rank's heads, and return the output of all."""
    spans = split(attention.query.shape[2], parts)
    own = slice(spans[group.rank].start, spans[group.rank].stop)
    query, key, value = (t[:, :, own] for t in (attention.query, attention.key, attention.value))
    mask = attention.mask
    if mask is not None and mask.shape[1] > 1:
        mask = mask[:, own]
    # With fewer heads than ranks, some ranks have none.
    output = attention.kernel(query, key, value, mask) if spans[group.rank] else query
    output, counts = output.to(query.dtype), [len(span) for span in spans]
    if codec.is_lossless:
        return group.gather(output, 2, counts)
    return _gather_encoded(group, codec, output, counts)


def _gather_encoded(group: Group, codec: Codec, output: Tensor, counts: list[int]) -> Tensor:
    """Join the outputs `[B, tokens, heads, size]`, where rank r has `counts[r]` heads.

    This rank's own heads are decoded too. All ranks compute the rest of the model from the result,
    and must end with the same prediction.
    """
    batch, tokens, _, size = output.shape
    joined = output.new_empty(sum(counts), batch, tokens, size)
    pieces = {rank: piece.view(-1) for rank, piece in enumerate(joined.split(counts)) if len(piece)}
    parts = {rank: codec.part(len(piece), size, piece) for rank, piece in pieces.items()}
    slots = group.comm_buffer(Route.ALL, max(part.nbytes for part in parts.values()), output.device)
    if own := parts.get(group.rank):
        own.encode(output.movedim(2, 0).contiguous().view(-1), slots.sent[0, : own.nbytes])
    group.transfer(slots)
    for rank, part in parts.items():
        part.decode(slots.received[rank, : part.nbytes], pieces[rank])
    return joined.movedim(0, 2).contiguous()
