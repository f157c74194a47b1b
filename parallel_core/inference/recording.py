"""What a model does in one call, as `recorder.py` finds it and the rest of this package reads it.

A block is a member of one of the model's outermost lists of modules. For each block the recording
has its arguments, its operators, its attentions, and which layers feed which.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Size, Tensor, nn

from ..nested import Inputs

# A tensor's sources are the block's arguments and linears that it comes from, with no linear in
# between. An argument's name starts with this mark, and a linear goes by its path in the block.
ARGUMENT = "@"
Sources = frozenset[str]


class Operator(NamedTuple):
    """One operator in a block. `arguments` are its positional ones, with `...` for each tensor."""

    name: str
    layer: str  # This is the path of the innermost module that was running.
    is_view: bool
    arguments: Sequence[Any]
    given: list[Size]
    made: list[Size]


class AttentionCall(NamedTuple):
    """One call of the attention kernel. The shapes are `[B, tokens, heads, size]`."""

    layer: str
    python_module: str  # The kernel was called under a name that this module imports.
    query: Size
    key: Size
    key_heads: int  # This is the count before grouped heads are repeated.
    sources: Sources  # These are the sources of the query, the key and the value together.
    mask: Tensor | None
    mask_sources: Sources


@dataclass
class LinearCall:
    """One linear in a block.

    Attributes:
        vectors: How many vectors it was given.
        sources: The sources of its input.
        joined: The widths of the tensors that were concatenated to make its input, if any were.
        edges: The channels of its output at which the block slices that.
        is_joined: Whether its output is set beside another's, so that heads may span the two.
    """

    vectors: int
    sources: Sources
    joined: tuple[int, ...]
    edges: set[int] = field(default_factory=set)
    is_joined: bool = False


@dataclass
class BlockTrace:
    """What happens inside a block. Blocks that are alike, and are called alike, share one.

    Attributes:
        norms: The norms that ran, by path, each with the sources and the width of its input.
        output: What the block returned.
        output_sources: The sources of each tensor in that.
        flop: The work of its linears.
    """

    operators: list[Operator] = field(default_factory=list)
    attentions: list[AttentionCall] = field(default_factory=list)
    linears: dict[str, LinearCall] = field(default_factory=dict)
    norms: dict[str, tuple[Sources, int]] = field(default_factory=dict)
    output: object = None
    output_sources: list[Sources] = field(default_factory=list)
    flop: int = 0


@dataclass
class BlockCall:
    """One call of a block.

    Attributes:
        list_path: The path of the list that holds the block.
        key: The block's name in that list.
        positional: How many of `arguments` were given by position.
        inherited: The arguments that are, untouched, results of the block that ran just before.
        is_read_outside: Whether anything but the next block reads what this one returned.
    """

    list_path: str
    key: str
    module: nn.Module
    arguments: Inputs
    positional: int
    inherited: set[str]
    trace: BlockTrace = field(default_factory=BlockTrace)
    is_read_outside: bool = False


@dataclass
class Recording:
    """One call of a model.

    Attributes:
        operators: Each operator that ran, with its arguments other than tensors.
        failure: Why the call ended early, if it did. The blocks before that are recorded.
        remembered: An attribute of a module through which one call may affect the next: the call
            has changed a plain value there, or has read a tensor that an earlier one left there.
        passed_over: Whether a layer read values, so that its operators are not recorded.
    """

    calls: list[BlockCall] = field(default_factory=list)
    operators: list[tuple[str, object]] = field(default_factory=list)
    failure: str | None = None
    remembered: str | None = None
    passed_over: bool = False
