"""An inferred policy as plain data, from which the host and each worker build the same `Policy`.

`inference/` finds the data, and it travels as JSON in a job's `Source`.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from ..layers.attention import Seam, comfy_import_seam
from ..layers.sequence.attention_alone import AttentionAlone
from ..layers.sequence.follow import Follow, along, along_last, boundaries, per_frame
from ..layers.sequence.stack import Stack
from ..layers.sequence.tokens import Kind
from ..layers.tensor.sharding import Shard
from .policy import Policy

ATTRIBUTE = "distri_inferred_policy"  # A network holds its inferred `Policy` under this name.


class Followed(NamedTuple):
    """Names one of the functions that make a `Follow`, and its arguments."""

    how: str
    kind: str = ""
    axis: int = 0

    def follow(self) -> Follow:
        if self.how == "per_frame":
            return per_frame
        if self.how == "along_last":
            return along_last(self.axis)
        kind = Kind[self.kind]
        return along(kind, self.axis) if self.how == "along" else boundaries(kind)


@dataclass(frozen=True, kw_only=True)
class InferredStack:
    """One list of blocks. The fields are those of `Stack`, with each kind by its name."""

    path: str
    streams: dict[str, str]
    token_axes: list[int]
    follow: dict[str, Followed]
    whole: list[str]
    key_masks: dict[str, str]
    attention: list[str]
    side_attention: list[str]
    has_image_attention: bool
    text_first: bool
    gathers_after: list[int] = field(default_factory=list)

    def stack(self, seam: Seam) -> Stack:
        return Stack(
            blocks={self.path: {name: Kind[kind] for name, kind in self.streams.items()}},
            token_axes=tuple(self.token_axes),
            follow={name: followed.follow() for name, followed in self.follow.items()},
            whole=tuple(self.whole),
            key_masks={name: Kind[kind] for name, kind in self.key_masks.items()},
            attention=_optional(self.attention),
            side_attention=tuple(self.side_attention),
            seam=seam,
            has_image_attention=self.has_image_attention,
            text_first=lambda _: self.text_first,
            gathers_after=tuple(self.gathers_after),
            gathers_text=True,
        )

    def gathering_after(self, indices: Sequence[int]) -> "InferredStack":
        return replace(self, gathers_after=sorted({*self.gathers_after, *indices}))


@dataclass(frozen=True, kw_only=True)
class InferredShard:
    """The fields of a `Shard`. A layer's segments are their number, or else their sizes."""

    of: str
    units: str | None = None
    columns: list[str] = field(default_factory=list)
    rows: list[str] = field(default_factory=list)
    segments: dict[str, int | list[int]] = field(default_factory=dict)
    counts: list[str] = field(default_factory=list)
    norms: list[str] = field(default_factory=list)
    gathered: list[str] = field(default_factory=list)
    narrowed: str | None = None

    def shard(self) -> Shard:
        """Every name is optional, since the blocks of one class need not all have each layer."""
        return Shard(
            of=self.of,
            units=self.units,
            columns=_optional(self.columns),
            rows=_optional(self.rows),
            segments={name: partial(_given, sizes) for name, sizes in self.segments.items()},
            counts=_optional(self.counts),
            norms=_optional(self.norms),
            gathered=_optional(self.gathered),
            narrowed=self.narrowed,
        )

    def within(self, path: str, class_name: str) -> "InferredShard":
        """Return the same rule for the module at `path`, which holds all of its layers."""

        def inner(name: str) -> str:
            return name.removeprefix(f"{path}.")

        return InferredShard(
            of=class_name,
            units=self.units and inner(self.units),
            columns=list(map(inner, self.columns)),
            rows=list(map(inner, self.rows)),
            segments={inner(name): sizes for name, sizes in self.segments.items()},
            counts=list(map(inner, self.counts)),
            norms=list(map(inner, self.norms)),
            narrowed=self.narrowed and inner(self.narrowed),
        )


@dataclass(frozen=True, kw_only=True)
class InferredPolicy:
    """All that inference has found out about one model.

    Attributes:
        class_name: The full name of the model's class.
        kernel_modules: The Python modules whose imported attention kernel its blocks call.
        attention: For each list of blocks, the layers whose keys grow with the latent. Without
            `stacks`, these are split by heads.
        obstacle: What keeps the tokens from being split, if there are no `stacks`.
        eager_because: What keeps a call from being replayed as a CUDA graph, if anything does.
        values_per_token: Roughly how many values of one sample's latent make a token.
    """

    class_name: str
    kernel_modules: list[str] = field(default_factory=list)
    stacks: list[InferredStack] = field(default_factory=list)
    shards: list[InferredShard] = field(default_factory=list)
    attention: dict[str, list[str]] = field(default_factory=dict)
    obstacle: str | None = None
    eager_because: str | None = None
    cpu_factories: list[str] = field(default_factory=list)
    makes_constants: bool = False
    values_per_token: int = 1

    def policy(self) -> Policy:
        seam, alone = comfy_import_seam(*self.kernel_modules), None
        if self.attention and not self.stacks:
            layers = {path: tuple(names) for path, names in self.attention.items()}
            alone = AttentionAlone(layers=layers, seam=seam)
        return Policy(
            classes=(self.class_name,),
            shards=tuple(rule.shard() for rule in self.shards),
            stacks=tuple(stack.stack(seam) for stack in self.stacks),
            attention_alone=alone,
            tokens=lambda _, shape: math.ceil(math.prod(shape[1:]) / self.values_per_token),
            sites=lambda _: {},  # Nothing is known of what a model patch would see.
            reads_schedule=lambda _: True,
            cpu_factories=tuple(self.cpu_factories),
            makes_constants=lambda _: self.makes_constants,
            eager_because=self.eager_because,
            is_inferred=True,
            unsplit_because=self.obstacle,
        )

    def in_words(self) -> str:
        """Say what was found, for the log."""
        if self.stacks:
            tokens = f"splits the tokens in {', '.join(stack.path for stack in self.stacks)}"
        else:
            what = "attention alone, by heads" if self.attention else "no tokens"
            tokens = f"splits {what}, since {self.obstacle}"
        return f"The inferred one {tokens}. It has {len(self.shards)} rules for tensor parallel."

    def without_stacks(self, obstacle: str) -> "InferredPolicy":
        """Return the policy that splits attention alone."""
        return replace(self, stacks=[], obstacle=obstacle)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> "InferredPolicy":
        fields: dict[str, Any] = json.loads(text)
        for stack in fields["stacks"]:
            stack["follow"] = {name: Followed(*row) for name, row in stack["follow"].items()}
        fields["stacks"] = [InferredStack(**stack) for stack in fields["stacks"]]
        fields["shards"] = [InferredShard(**rule) for rule in fields["shards"]]
        return InferredPolicy(**fields)


def attach(network: nn.Module, text: str | None) -> None:
    """Have `policy_for(network)` return the policy that this JSON describes, or again none."""
    setattr(network, ATTRIBUTE, InferredPolicy.from_json(text).policy() if text else None)


def _optional(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(name and f"{name}?" for name in names)


def _given(sizes: int | list[int], _: nn.Module) -> int | list[int]:
    return sizes
