"""Says which of a model's Set nodes, or of their inputs, have no effect.

Each run works that out anew, since ComfyUI caches the nodes even if their titles change.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .node_names import title_and_id

AUTO = "DistriAutoParallel"


@dataclass(frozen=True)
class SetNode:
    """A Set node that a model has come through.

    Attributes:
        kind: The name of its class. The Patch-Parallel Sampler has Set Patch Parallel's.
        title: Stands in for the title that a prompt may lack.
        degree: The product of its degrees, or None if it sets no split.
        micro_batches: Its input, which is 0 if it leaves the number open or has no such input.
        codec: The input that asks for compression, in words, if one does.
    """

    node_id: str | None
    kind: str
    title: str
    degree: int | None = None
    micro_batches: int = 0
    codec: str | None = None

    @property
    def name(self) -> str:
        return title_and_id(self.node_id, self.title)


def warnings_of(chain: Sequence[SetNode]) -> Iterator[str]:
    """`chain` is in the order in which the model has come through the nodes."""
    counting = {node.kind: node for node in chain}
    # Sequence and tensor parallel have one number between them, and a 0 leaves it as it is.
    givers = [node for node in chain if node.micro_batches and node.degree != 1]
    for kind, last in counting.items():
        if earlier := [node for node in chain if node.kind == kind and node is not last]:
            yield _overridden(earlier, last, givers[-1] if givers else None)
        if last.degree == 1:
            yield from _unused_at_degree_1(last)
        if last.degree and AUTO in counting:
            yield (
                f"{counting[AUTO].name} counts, and chooses the split although {last.name} asks "
                "for none. Bypass one of the two"
            )
        if last in givers and last.micro_batches != givers[-1].micro_batches:
            yield (
                f"The micro_batches of {givers[-1].name} counts, which is "
                f"{givers[-1].micro_batches}, and not that of {last.name}, as both splits have one "
                "number. Set one of the two to 0"
            )


def _overridden(earlier: Sequence[SetNode], last: SetNode, giver: SetNode | None) -> str:
    names = " and ".join(node.name for node in earlier)
    kept = ""
    if giver and giver in earlier and last.degree != 1:
        kept = f", but for the micro_batches of {giver.name}"
    return (
        f"{last.name} counts, as it comes last. It overrides {names}{kept}. "
        "Keep one node of that kind, and bypass the rest"
    )


def _unused_at_degree_1(node: SetNode) -> Iterator[str]:
    start = f"At degree 1 of {node.name} nothing travels, so"
    if node.codec:
        yield (
            f"{start} {node.codec} has no effect. It acts only on patch or sequence parallel over "
            "two or more cards"
        )
    if node.micro_batches > 1:
        yield f"{start} micro_batches has no effect. Raise that node's degree, or bypass it"
