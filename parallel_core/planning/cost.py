"""The cost model: the time and memory of a step under a plan."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..comm.codecs import codec_for
from ..comm.group import Traffic
from ..hardware.devices import machine_of
from ..layers.sequence.ulysses_ring import split_heads
from ..plan import Plan, layout_of, split, splits_image, tp_ratios
from .machine import Device, Link, Machine
from .memory import RankMemory, band_ratios
from .work import By, SelfAttention
from .workload import Workload

_HOST_SECONDS = 0.001  # The host spends this long on each worker's request and reply.
_OPERATORS_PER_COLLECTIVE = 6  # This many operators pack and unpack a collective's data.


def waiting_seconds(traffic: Traffic, link: Link) -> float:
    return traffic.blocking_bytes / link.rate + traffic.blocking_collectives * link.latency


def over_link(compute: float, traffic: Traffic, link: Link) -> float:
    """Blocking traffic adds to the compute. The rest hides behind it, until the link is full."""
    return waiting_seconds(traffic, link) + max(compute, traffic.background_bytes / link.rate)


@dataclass(frozen=True)
class Prediction:
    """A step in its steady state, if no cache skips it.

    Attributes:
        seconds: How long the step takes.
        waiting: How many of those seconds are spent waiting on links.
        streamed: The bytes of weights that are uploaded, to the rank that offloads the most.
        lacking: For each rank, the bytes that do not fit even if all its blocks are offloaded.
    """

    seconds: float
    waiting: float
    streamed: float
    lacking: tuple[float, ...]

    @property
    def fits(self) -> bool:
        return not any(self.lacking)


def predict(workload: Workload, plan: Plan, machine: Machine) -> Prediction:
    """Predict a step of `plan`. `machine` has one device for each rank."""
    ranks = [RankCost(workload, plan, *pair) for pair in enumerate(machine.devices)]
    streamed = max(rank.streamed for rank in ranks)
    # Ranks synchronise before and after each attention, so the slowest in each part sets its time.
    compute = max(r.attention_seconds() for r in ranks) + max(r.other_seconds() for r in ranks)
    compute = max(compute, *(rank.floor_seconds(eager=streamed > 0) for rank in ranks))
    seconds = compute
    if splits_image(plan):
        link = machine.link_for(plan)
        assert link
        seconds = max(over_link(compute, rank.traffic, link) for rank in ranks)
    remote_workers = sum(bool(machine_of(name)) for name in machine.names)
    if machine.link and remote_workers:
        # The latent goes to each remote worker, and one result comes back.
        prompts = math.ceil(workload.prompts / plan.cfg)
        nbytes = (remote_workers + 1) * workload.latent_bytes * prompts
        seconds += nbytes / machine.link.rate + machine.link.latency
    lacking = tuple(rank.lacking for rank in ranks)
    return Prediction(seconds + _HOST_SECONDS * len(ranks), seconds - compute, streamed, lacking)


class _AttentionPart(NamedTuple):
    """What a rank has of one self-attention layer, after Ulysses has traded tokens for heads."""

    tp_heads: float  # Tensor parallel leaves the rank this fraction of the layer's heads.
    ulysses_heads: float  # It attends with this fraction of those.
    queries: float  # For those heads it has this fraction of the queries.
    ulysses_size: int  # This many ranks trade with each other.


class RankCost:
    """One rank's part of a step: its compute, what it receives, and what it must offload.

    Attributes:
        traffic: What the rank receives.
        excess: The bytes that do not fit if all weights stay on the device.
        streamed: The bytes of weights that are offloaded.
        lacking: The bytes that still do not fit then.
    """

    def __init__(self, workload: Workload, plan: Plan, rank: int, device: Device) -> None:
        self._workload, self._work, self._plan = workload, workload.work, plan
        self._speed = device.speed
        self._position = layout_of(plan).position(rank)
        self._prompts = math.ceil(workload.prompts / plan.cfg)
        self._token_ratios = band_ratios(plan, self._work.rows, self._work.halvings)
        self._tp_ratios = tp_ratios(plan)
        self._token_fraction = self._token_ratios[self._position.tokens] / sum(self._token_ratios)
        self._tp_fraction = self._tp_ratios[self._position.tp] / sum(self._tp_ratios)

        self.traffic = Traffic()
        self._copied = 0.0  # The split itself reads and writes this many bytes.
        self._count_tensor_parallel()
        self._count_joined_output()
        self._count_side_attention()
        self._count_halos_and_norms()
        self._count_patch_attention()
        self._count_sequence_attention()
        self.excess, self.streamed, self.lacking = self._fit_into(device.free_bytes, rank)

    def attention_seconds(self) -> float:
        flop = 0.0
        for layer, count in self._work.attention.items():
            part = self._part_of(layer)
            flop += count * layer.flop * part.tp_heads * part.ulysses_heads * part.queries
        return self._prompts * flop / self._speed.attention

    def other_seconds(self) -> float:
        """Return the time of everything but self-attention."""
        speed = self._speed
        seconds = self._operators() * speed.kernel + self._copied / speed.memory
        for by, load in self._work.loads.items():
            channels = self._tp_fraction if By.HEADS in by else 1
            tokens = self._token_fraction if By.TOKENS in by else 1
            one_prompt = (
                load.matmul / speed.matmul
                + load.convolution / speed.convolution
                + load.attention / speed.attention
                + load.memory / speed.memory
            )
            seconds += channels * (
                self._prompts * tokens * one_prompt + load.weights / speed.memory
            )
        return seconds

    def floor_seconds(self, eager: bool) -> float:
        """Return the time of launches or uploads. They overlap the compute, so they bound it."""
        uploads = self.streamed / self._speed.upload
        if self._workload.uses_graphs and not eager:
            return uploads
        return max(self._operators() * self._speed.launch, uploads)

    def _operators(self) -> int:
        return self._work.operators + _OPERATORS_PER_COLLECTIVE * self.traffic.blocking_collectives

    def _fit_into(self, free_bytes: float, rank: int) -> tuple[float, float, float]:
        """Return `excess`, `streamed` and `lacking`."""
        workload = self._workload
        memory = RankMemory(workload.footprint, self._plan, rank)
        weights, min_resident = memory.weights(workload.weights)
        need = memory.need(self._prompts, memory.state(self._prompts).total)
        excess = max(weights + need.min_bytes - free_bytes, 0)
        if workload.resident_percent is None:
            streamed = min(excess, weights - min_resident)
        else:
            streamed = (weights - min_resident) * (1 - workload.resident_percent / 100)
        return excess, streamed, max(excess - streamed, 0)

    # Each technique has a method that counts what it makes this rank receive for one prompt.

    def _count_tensor_parallel(self) -> None:
        """A ring all-reduce receives nearly twice the bytes that it sums."""
        tp, reduced = self._plan.tp, self._work.reduced_bytes
        if tp > 1:
            nbytes = reduced[By.NONE] + reduced[By.TOKENS] * self._token_fraction
            self._receive(2 * nbytes * (tp - 1) / tp, self._work.tp_collectives)

    def _count_joined_output(self) -> None:
        if len(self._token_ratios) > 1:
            self._receive(self._work.gathered_bytes * self._gathered_fraction(), 1)

    def _count_side_attention(self) -> None:
        """Each layer gathers the partial results of the other ranks, for this rank's heads."""
        if others := len(self._token_ratios) - 1:
            nbytes = self._work.side_bytes * self._tp_fraction * others
            self._receive(nbytes, self._work.side_attentions)

    def _count_halos_and_norms(self) -> None:
        work, bands, band = self._work, len(self._token_ratios), self._position.tokens
        if work.rows and bands > 1:
            neighbours = (band > 0) + (band < bands - 1)
            collectives = work.halos + work.norms - work.paired_halos
            is_stale = self._plan.patch_mode == "distrifusion"
            self._receive(work.halo_bytes * neighbours, collectives, background=is_stale)

    def _count_patch_attention(self) -> None:
        """Each layer gathers the keys and values of the other bands."""
        if self._plan.patch == 1:
            return
        is_stale = self._plan.patch_mode != "sync"
        for count, _, nbytes in self._encoded_layers():
            self._receive(2 * nbytes * self._gathered_fraction(), count, background=is_stale)
            self._copied += 4 * self._prompts * nbytes

    def _count_sequence_attention(self) -> None:
        ranks, tokens = self._plan.ulysses * self._plan.ring, self._token_fraction
        if ranks == 1:
            return
        for count, part, nbytes in self._encoded_layers():
            if self._work.splits_attention_alone:  # Only the other heads' output travels.
                self._receive(nbytes * (1 - part.ulysses_heads), count)
                continue
            if part.ulysses_size > 1:
                # Ulysses brings the other ranks' queries, keys and values for this rank's heads,
                # and afterwards the output of the other heads for this rank's tokens.
                inputs = 3 * (part.queries - tokens) * part.ulysses_heads
                outputs = tokens * (1 - part.ulysses_heads)
                self._receive(nbytes * (inputs + outputs), 2 * count)
            hops = ranks // part.ulysses_size - 1
            if hops:
                # The ring brings the keys and values of all remaining tokens.
                self._receive(2 * nbytes * part.ulysses_heads * (1 - part.queries), hops * count)
            self._copied += 6 * (hops + 1) * self._prompts * nbytes * tokens

    def _receive(self, nbytes: float, collectives: int, background: bool = False) -> None:
        self._copied += 2 * self._prompts * nbytes
        if background:
            self.traffic.background_bytes += int(self._prompts * nbytes)
        else:
            self.traffic.blocking_bytes += int(self._prompts * nbytes)
            self.traffic.blocking_collectives += collectives

    def _gathered_fraction(self) -> float:
        """Return what an all-gather receives of a whole. Each slot has the largest part's size."""
        ratios = self._token_ratios
        return (len(ratios) - 1) * max(ratios) / sum(ratios)

    def _encoded_layers(self) -> Iterator[tuple[int, _AttentionPart, float]]:
        """For each kind of self-attention layer, yield its count, this rank's part, and a size.

        The size is that of the encoded keys in all those layers, for the heads of this rank's
        shard and for all tokens. Queries, values and outputs have the same size.
        """
        codec, itemsize = codec_for(self._plan), self._work.itemsize
        for layer, count in self._work.attention.items():
            part = self._part_of(layer)
            encoded = codec.wire_bytes(layer.nbytes // itemsize, itemsize, layer.head_size)
            yield count, part, count * encoded * part.tp_heads

    def _part_of(self, layer: SelfAttention) -> _AttentionPart:
        ratios = self._token_ratios
        shard = split(layer.heads, self._tp_ratios)[self._position.tp]
        heads = max(len(shard), 1) if layer.is_sharded else layer.heads
        heads_by_column = split_heads(heads, self._plan.ulysses, ratios)
        width = len(heads_by_column)
        row, column = divmod(self._position.tokens, width)
        queries = sum(ratios[row * width : (row + 1) * width]) / sum(ratios)
        own_heads = len(heads_by_column[column])
        return _AttentionPart(heads / layer.heads, own_heads / heads, queries, width)
