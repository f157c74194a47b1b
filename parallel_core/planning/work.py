"""What a denoiser call asks of the hardware, in plain numbers."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import NamedTuple


class By(Flag):
    """The splits by which some work is divided. Every rank repeats the work that has none."""

    NONE = 0
    TOKENS = auto()  # Sequence and patch parallel divide it.
    HEADS = auto()  # Tensor parallel divides it, by heads or by channels.


@dataclass
class Load:
    """The work of some operators. Self-attention is counted separately, as `SelfAttention`."""

    matmul: float = 0  # FLOP
    convolution: float = 0  # FLOP
    attention: float = 0  # FLOP of cross-attention
    memory: float = 0  # All other operators read and write this many bytes.
    weights: float = 0  # This many bytes of weights are read, once for a whole batch.


class SelfAttention(NamedTuple):
    """One self-attention layer. `nbytes` is the size of its queries, keys or values."""

    heads: int
    head_size: int
    nbytes: int
    flop: int
    is_sharded: bool = True  # An inferred policy may leave a layer whole under tensor parallel.


@dataclass
class Work:
    """One prompt's call of the unsplit model.

    Attributes:
        loads: The work of all operators but self-attention, by what divides it.
        attention: The self-attention layers, each with the number of times that it occurs.
        splits_attention_alone: Whether a split of the tokens divides only those layers, by heads.
        operators: The number of kernels that the call launches.
        itemsize: The bytes of one value of an activation.
        tp_collectives: The number of collectives that tensor parallel would add.
        reduced_bytes: The bytes that those would sum, by what else divides them.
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
    operators: int = 0
    itemsize: int = 2
    tp_collectives: int = 0
    reduced_bytes: Counter[By] = field(default_factory=Counter)
    gathered_bytes: int = 0
    side_attentions: int = 0
    side_bytes: int = 0
    rows: int = 0
    halvings: int = 0
    norms: int = 0
    halos: int = 0
    paired_halos: int = 0
    halo_bytes: int = 0
