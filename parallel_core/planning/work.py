"""What a sampling step asks of the hardware, in plain numbers."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import NamedTuple


class By(Flag):
    """The splits that divide some work. Every rank repeats the rest."""

    NONE = 0
    TOKENS = auto()  # or bands
    HEADS = auto()  # or channels, under tensor parallel


@dataclass
class Load:
    matmul: float = 0  # these three in FLOP
    convolution: float = 0
    attention: float = 0  # over the text. Self-attention is counted apart
    memory: float = 0  # bytes that all other operators read and write
    weights: float = 0  # bytes, read once for a whole batch


class SelfAttention(NamedTuple):
    heads: int
    nbytes: int  # of its queries: one activation
    flop: int


@dataclass
class Work:
    """One prompt's call of the unsplit model."""

    loads: defaultdict[By, Load] = field(default_factory=lambda: defaultdict(Load))
    attention: Counter[SelfAttention] = field(default_factory=Counter)
    operators: int = 0
    itemsize: int = 2  # of activations
    # Tensor parallel's collectives, and the bytes that they sum, by what else divides those.
    sums: int = 0
    summed: Counter[By] = field(default_factory=Counter)
    # For a UNet's bands.
    rows: int = 0
    halvings: int = 0
    norms: int = 0
    halos: int = 0
    paired: int = 0  # halos that travel with a norm's statistics
    halo_bytes: int = 0  # of one row for each
    gathered: int = 0  # bytes of the result that ranks with a share of the tokens join


@dataclass(frozen=True)
class Workload:
    """A whole step, and the bytes that it needs on one device."""

    work: Work
    prompts: int  # 2 with CFG
    weights: float
    cuttable: float  # of those, by tensor parallel
    least_weights: float  # that are on the device when all blocks stream
    activations: float  # for one prompt
    least_activations: float = 0  # however few tokens a rank has
    cached: float = 0  # by a feature cache, for one prompt
    latent: float = 0  # bytes of one prompt's, which go to each worker and come back
    steps: int = 20
    resident_percent: int | None = None
    replays: bool = True  # as a CUDA graph, if nothing streams
