"""The cost model: the time and memory of a step under a plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..comm.group import Traffic
from ..hardware.devices import machine_of
from ..layers.patch.bands import band_rows
from ..layers.sequence.ulysses_ring import head_shares
from ..plan import Plan, layout_of, split, token_ratios, token_shares, tp_ratios
from .machine import Device, Link, Machine
from .work import By, SelfAttention, Workload

_HOST_SECONDS = 0.001  # for each worker's messages
_OPERATORS_PER_COLLECTIVE = 6  # that pack and unpack it


def waiting_seconds(traffic: Traffic, link: Link) -> float:
    return traffic.blocking_bytes / link.rate + traffic.blocking_collectives * link.latency


def over_link(compute: float, traffic: Traffic, link: Link) -> float:
    """Blocking traffic adds to the compute. The rest hides behind it, until the link is full."""
    return waiting_seconds(traffic, link) + max(compute, traffic.background_bytes / link.rate)


@dataclass(frozen=True)
class Prediction:
    seconds: float  # of a step in its steady state, if no cache skips it
    waiting: float  # of those, on links
    streamed: float  # bytes of weights, to the rank with the most
    lacking: tuple[float, ...]  # by rank: bytes too few, even with all its blocks streamed

    @property
    def fits(self) -> bool:
        return not any(self.lacking)


def predict(workload: Workload, plan: Plan, machine: Machine) -> Prediction:
    """`machine` has a card for each rank."""
    ranks = [Rank(workload, plan, index, card) for index, card in enumerate(machine.devices)]
    streamed = max(rank.streamed for rank in ranks)
    # Ranks meet before and after each attention, so the slowest in either part sets its time.
    compute = max(r.attention_seconds() for r in ranks) + max(r.other_seconds() for r in ranks)
    compute = max(compute, *(rank.floor_seconds(eager=streamed > 0) for rank in ranks))
    seconds = compute
    if plan.world_size > plan.cfg:
        link = machine.link_for(plan)
        assert link
        seconds = max(over_link(compute, rank.traffic, link) for rank in ranks)
    if machine.link and (far := sum(bool(machine_of(device)) for device in machine.names)):
        nbytes = (far + 1) * workload.latent * math.ceil(workload.prompts / plan.cfg)
        seconds += nbytes / machine.link.rate + machine.link.latency
    lacking = tuple(rank.lacking for rank in ranks)
    return Prediction(seconds + _HOST_SECONDS * len(ranks), seconds - compute, streamed, lacking)


class Rank:
    """One rank's part of a step."""

    def __init__(self, workload: Workload, plan: Plan, rank: int, card: Device) -> None:
        self._workload, self._work, self._plan, self._card = workload, workload.work, plan, card
        _, self._band, self._shard = layout_of(plan).position(rank)
        self._prompts = math.ceil(workload.prompts / plan.cfg)
        self._bands, self._shards = token_ratios(plan), tp_ratios(plan)
        if self._work.rows and plan.patch > 1:
            rows = band_rows(self._work.rows, self._work.halvings, self._bands)
            self._bands = tuple(map(len, rows))
        self._tokens = _portion(self._bands, self._band)
        self._channels = _portion(self._shards, self._shard)
        self.traffic = Traffic()
        self._copied = 0.0  # bytes that the split itself reads and writes
        self._count_traffic()
        self.excess, self.streamed, self.lacking = self._memory()

    def attention_seconds(self) -> float:
        flop = 0.0
        for layer, count in self._work.attention.items():
            heads, of_those, queries, _ = self._in_attention(layer)
            flop += count * layer.flop * heads * of_those * queries
        return self._prompts * flop / self._card.speed.attention

    def other_seconds(self) -> float:
        speed = self._card.speed
        seconds = self._operators() * speed.kernel + self._copied / speed.memory
        for by, load in self._work.loads.items():
            channels = self._channels if By.HEADS in by else 1
            one_prompt = (
                load.matmul / speed.matmul
                + load.convolution / speed.convolution
                + load.attention / speed.attention
                + load.memory / speed.memory
            )
            tokens = self._tokens if By.TOKENS in by else 1
            seconds += channels * (
                self._prompts * tokens * one_prompt + load.weights / speed.memory
            )
        return seconds

    def floor_seconds(self, eager: bool) -> float:
        """Launches and uploads run beside the compute."""
        speed = self._card.speed
        launches = self._operators() * speed.launch if eager or not self._workload.replays else 0
        return max(launches, self.streamed / speed.upload)

    def _operators(self) -> int:
        return self._work.operators + _OPERATORS_PER_COLLECTIVE * self.traffic.blocking_collectives

    def _in_attention(self, layer: SelfAttention) -> tuple[float, float, float, int]:
        """Its part of the heads; of those, the part that it attends with; its part of the
        queries there; and the number of ranks that trade heads."""
        heads = max(len(split(layer.heads, self._shards)[self._shard]), 1)
        shares = head_shares(heads, self._plan.ulysses, self._bands)
        row, column = divmod(self._band, width := len(shares))
        queries = sum(self._bands[row * width : (row + 1) * width]) / sum(self._bands)
        return heads / layer.heads, len(shares[column]) / heads, queries, width

    def _receive(self, nbytes: float, collectives: int, background: bool = False) -> None:
        self._copied += 2 * self._prompts * nbytes
        if background:
            self.traffic.background_bytes += int(self._prompts * nbytes)
        else:
            self.traffic.blocking_bytes += int(self._prompts * nbytes)
            self.traffic.blocking_collectives += collectives

    def _count_traffic(self) -> None:
        plan, work, tokens, ranks = self._plan, self._work, self._tokens, token_shares(self._plan)
        if plan.tp > 1:
            summed = work.summed[By.NONE] + work.summed[By.TOKENS] * tokens
            self._receive(2 * summed * (plan.tp - 1) / plan.tp, work.sums)
        if ranks == 1:
            return
        padded = (ranks - 1) * max(self._bands) / sum(self._bands)  # a gather's lanes are equal
        self._receive(work.gathered * padded, 1)
        if work.rows:
            neighbours = (self._band > 0) + (self._band < ranks - 1)
            lags = plan.patch_mode == "distrifusion"
            self._receive(work.halo_bytes * neighbours, work.halos + work.norms - work.paired, lags)
        for layer, count in work.attention.items():
            heads, of_those, queries, width = self._in_attention(layer)
            activation = count * layer.nbytes * heads / (work.itemsize if plan.eight_bit else 1)
            if plan.patch > 1:
                self._receive(2 * activation * padded, count, plan.patch_mode != "sync")
                self._copied += 4 * self._prompts * activation
                continue
            if width > 1:  # q, k and v of the row's other tokens; our tokens of its other heads
                nbytes = 3 * (queries - tokens) * of_those + tokens * (1 - of_those)
                self._receive(activation * nbytes, 2 * count)
            if steps := ranks // width - 1:
                self._receive(2 * activation * of_those * (1 - queries), steps * count)
            self._copied += 6 * (steps + 1) * self._prompts * activation * tokens

    def _memory(self) -> tuple[float, float, float]:
        """Bytes too many with all weights resident; those that stream; those still too many."""
        workload, plan = self._workload, self._plan
        share = 1 - workload.cuttable / workload.weights * (1 - self._channels)
        weights, least = workload.weights * share, workload.least_weights * share
        beside = max(workload.activations * self._tokens, workload.least_activations)
        beside += self._prompts * workload.cached * self._tokens
        if plan.patch > 1 and plan.patch_mode != "sync":
            keys = sum(count * layer.nbytes for layer, count in self._work.attention.items())
            beside += 2 * self._prompts * keys * self._channels
        excess = max(weights + beside - self._card.free_bytes, 0)
        if workload.resident_percent is None:
            streamed = min(excess, weights - least)
        else:
            streamed = (weights - least) * (1 - workload.resident_percent / 100)
        return excess, streamed, max(excess - streamed, 0)


def _portion(weights: Sequence[float], index: int) -> float:
    return weights[index] / sum(weights)
