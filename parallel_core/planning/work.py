"""What a denoiser call asks of the hardware, in plain numbers."""

import operator
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import NamedTuple


class By(Flag):
    """The splits by which some work is divided. Every rank repeats the work that has none."""

    NONE = 0
    TOKENS = auto()  # Sequence and patch parallel divide it.
    HEADS = auto()  # Tensor parallel divides it, by heads or by channels.
    SHARED = auto()  # Micro-batches do it once for all: modulation, and all outside the blocks.


@dataclass(frozen=True)
class Load:
    """The work of some operators. Self-attention is counted separately, as `SelfAttention`."""

    matmul: float = 0  # FLOP
    convolution: float = 0  # FLOP
    attention: float = 0  # FLOP of cross-attention
    memory: float = 0  # All other operators read and write this many bytes.
    weights: float = 0  # Reading and dequantising weights moves these bytes, once for a batch.
    operators: int = 0  # Each launches a kernel.

    def __add__(self, other: "Load") -> "Load":
        return Load(*map(operator.add, vars(self).values(), vars(other).values()))


class SelfAttention(NamedTuple):
    """One self-attention layer. `nbytes` is the size of its queries, keys or values."""

    heads: int
    head_size: int
    nbytes: int
    flop: int
    is_sharded: bool = True  # An inferred policy may leave a layer whole under tensor parallel.
    is_in_block: bool = True  # One between the blocks, as VACE has, runs without micro-batches.


class TensorSum(NamedTuple):
    """One collective of tensor parallel, as the bytes of an all-reduce that moves as much."""

    nbytes: int
    by: By  # A split of the tokens may divide those bytes.


# These are the operators from one possible transfer to the next, by what divides them.
Loads = tuple[tuple[By, Load], ...]
# This is what a block does, in its order. It tells what a transfer can hide behind.
BlockWork = tuple[Loads | SelfAttention | TensorSum, ...]
# These blocks follow each other with nothing in between. Equal neighbours are listed with a count.
Blocks = tuple[tuple[BlockWork, int], ...]


@dataclass
class Work:
    """One prompt's call of the unsplit model.

    Attributes:
        loads: The work of all operators but self-attention, by what divides it.
        attention: The self-attention layers, each with the number of times that it occurs.
        splits_attention_alone: Whether a split of the tokens divides only those layers, by heads.
        blocks: A transformer's blocks, cut wherever the model computes on the tokens between two
            of them, since no transfer overlaps that. The other fields include their work.
        itemsize: The bytes of one value of an activation.
        sums: The collectives that tensor parallel would add, each with its count.
        gathered_bytes: The size of the result that the ranks would join after a split of tokens.
        side_attentions: The layers in which a side stream attends to the split tokens.
        side_bytes: The size of one rank's partial results of those layers, summed.
        rows: The height of the latent if the model is a UNet, and otherwise 0.
        halvings: How often that UNet halves its feature maps.
        norms: The group norms that would share their statistics between bands.
        halos: The convolutions that would need rows of the neighbouring bands.
        paired_halos: Those among them whose rows travel with a norm's statistics.
        halo_bytes: The size of one row of each such convolution's input, summed.
    """

    loads: defaultdict[By, Load] = field(default_factory=lambda: defaultdict(Load))
    attention: Counter[SelfAttention] = field(default_factory=Counter)
    splits_attention_alone: bool = False
    blocks: Counter[Blocks] = field(default_factory=Counter)
    itemsize: int = 2
    sums: Counter[TensorSum] = field(default_factory=Counter)
    gathered_bytes: int = 0
    side_attentions: int = 0
    side_bytes: int = 0
    rows: int = 0
    halvings: int = 0
    norms: int = 0
    halos: int = 0
    paired_halos: int = 0
    halo_bytes: int = 0
