"""The cost model: the time and memory of a step under a plan."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..comm.group import Traffic
from ..hardware.devices import is_cpu, machine_of
from ..plan import Plan, layout_of, micro_batches_of, splits_image, tp_ratios
from . import overlap
from .attention_cost import attention_cost, gathered_fraction
from .machine import Device, Link, Machine
from .memory import RankMemory, band_ratios, picture_fraction
from .work import BlockWork, By, Load, SelfAttention, TensorSum
from .workload import Workload

_HOST_SECONDS = 0.001  # The host spends this long on each worker's request and reply.
_OPERATORS_PER_COLLECTIVE = 6  # This many operators pack and unpack a collective's data.
_BREAKS_PER_COLLECTIVE = 2  # Without NCCL, a graph ends where one starts and where it is awaited.


def waiting_seconds(traffic: Traffic, link: Link) -> float:
    """Return the time of the blocking traffic, if no compute hid any of it."""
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
        hidden: For how many more the links work, while the ranks compute.
        streamed: The bytes of weights that are uploaded, to the rank that offloads the most.
        lacking: The most bytes that do not fit a rank even if all its blocks are offloaded.
        lacking_rank: That rank.
    """

    seconds: float
    waiting: float
    hidden: float
    streamed: float
    lacking: float
    lacking_rank: int

    @property
    def fits(self) -> bool:
        return not self.lacking

    @property
    def exposed_fraction(self) -> float:
        """The part of the transfers' time that is spent waiting."""
        return self.waiting / (self.waiting + self.hidden) if self.hidden else 1


def predict(workload: Workload, plan: Plan, machine: Machine) -> Prediction:
    """Predict a step of `plan`. `machine` has one device for each rank."""
    replicas = [
        _distinct_ranks(workload, plan, machine, layout_of(plan).replica_ranks(replica))
        for replica in range(layout_of(plan).replicas)
    ]
    ranks = {rank: cost for replica in replicas for rank, cost in replica.items()}
    streamed = max(cost.streamed for cost in ranks.values())
    link = machine.link_for(plan) if splits_image(plan) else None
    seconds, compute, hidden = max(
        _replica_seconds([*replica.values()], link, machine.has_nccl, streamed > 0)
        for replica in replicas
    )
    remote_workers = sum(bool(machine_of(name)) for name in machine.names)
    if machine.link and remote_workers:
        # The latent goes to each remote worker, and one result comes back.
        prompts = max(cost.prompts for cost in ranks.values())
        nbytes = (remote_workers + 1) * workload.latent_bytes * prompts
        seconds += nbytes / machine.link.rate + machine.link.latency
    worst = max(ranks, key=lambda rank: ranks[rank].lacking)
    host, waiting = _HOST_SECONDS * plan.world_size, seconds - compute
    return Prediction(seconds + host, waiting, hidden, streamed, ranks[worst].lacking, worst)


def _distinct_ranks(
    workload: Workload, plan: Plan, machine: Machine, ranks: range
) -> dict[int, "RankCost"]:
    """Count one replica's `ranks`, or only its worst if they are alike, which saves much time."""
    devices = {rank: machine.devices[rank] for rank in ranks}
    if plan.shares or workload.work.rows or len({d.speed for d in devices.values()}) > 1:
        return {rank: RankCost(workload, plan, rank, device) for rank, device in devices.items()}
    # The first rank gets whatever does not divide evenly.
    fullest = min(ranks, key=lambda rank: devices[rank].free_bytes)
    return {fullest: RankCost(workload, plan, ranks[0], devices[fullest])}


def _replica_seconds(
    ranks: Sequence["RankCost"], link: Link | None, has_nccl: bool, eager: bool
) -> tuple[float, float, float]:
    """Return the seconds of a step, those of its compute, and those of its hidden transfers."""
    # Ranks synchronise before and after each attention, so the slowest in each part sets its time.
    compute = max(r.attention_seconds() for r in ranks) + max(r.other_seconds() for r in ranks)
    if link and not has_nccl:
        compute += max(rank.break_seconds(eager) for rank in ranks)
    compute = max(compute, *(rank.floor_seconds(compute, eager) for rank in ranks))
    if link is None:
        return compute, compute, 0

    def over_the_link(rank: RankCost) -> tuple[float, float, float]:
        hidden = rank.hidden_seconds(link, has_nccl)
        # Offloaded weights come through the same slot as the other ranks' data.
        slot = rank.upload_seconds() + rank.traffic.blocking_bytes / link.rate
        return max(over_link(compute, rank.traffic, link) - hidden, slot), compute, hidden

    return max(map(over_the_link, ranks))


class RankCost:
    """One rank's part of a step: its compute, what it receives, and what it must offload.

    Attributes:
        prompts: The rank's batch, in units of one prompt with all the run's pictures.
        traffic: What the rank receives.
        excess: The bytes that do not fit if all weights stay on the device.
        streamed: The bytes of weights that are offloaded.
        lacking: The bytes that still do not fit then.
    """

    def __init__(self, workload: Workload, plan: Plan, rank: int, device: Device) -> None:
        self._workload, self._work, self._plan = workload, workload.work, plan
        self._speed, self._on_cpu, work = device.speed, is_cpu(device.name), workload.work
        self._position = position = layout_of(plan).position(rank)
        self._micro_batches = micro_batches_of(plan)
        prompts = math.ceil(workload.prompts / plan.cfg)
        self.prompts = prompts * picture_fraction(plan, workload.pictures, rank)
        self._token_ratios = ratios = band_ratios(plan, work.rows, work.halvings)
        self._token_fraction = ratios[position.tokens] / sum(ratios)
        self._tp_fraction = tp_ratios(plan)[position.tp] / sum(tp_ratios(plan))
        self._attention = {
            layer: attention_cost(layer, work, plan, position, ratios, self.prompts, self._on_cpu)
            for layer in work.attention
        }

        self.traffic = Traffic()
        self._overhead = Load()  # This is the work of the split itself.
        self._count_tensor_parallel()
        self._count_joined_output()
        self._count_side_attention()
        self._count_halos_and_norms()
        self._count_attention()
        self.excess, self.streamed, self.lacking = self._fit_into(device.free_bytes, rank, prompts)

    def attention_seconds(self) -> float:
        layers = self._work.attention.items()
        return sum(n * self._attention[layer].flop for layer, n in layers) / self._speed.attention

    def other_seconds(self) -> float:
        """Return the time of everything but self-attention."""
        return self._seconds(self._own(self._work.loads.items()) + self._overhead)

    def upload_seconds(self) -> float:
        return self.streamed / self._speed.upload

    def floor_seconds(self, compute: float, eager: bool) -> float:
        """Return the time of launches or uploads. They overlap the `compute`, so they bound it."""
        # A block's device buffer is free only once the last micro-batch has left it.
        uploads = self.upload_seconds() + compute * (1 - 1 / self._micro_batches)
        if self._workload.uses_graphs and not eager:
            return uploads
        operators = (self._own(self._work.loads.items()) + self._overhead).operators
        return max(operators * self._speed.launch, uploads)

    def break_seconds(self, eager: bool) -> float:
        """Return the time of the further graphs that a call is cut into if there is no NCCL."""
        if eager or self._on_cpu or not self._workload.uses_graphs:
            return 0
        return _BREAKS_PER_COLLECTIVE * self.traffic.blocking_collectives * self._speed.launch

    def hidden_seconds(self, link: Link, has_nccl: bool = True) -> float:
        """Return how much of the blocking traffic's time passes while this rank computes.

        Without NCCL the CPU drives each collective, so its latency is taken to hide behind nothing.
        """
        if self._plan.patch > 1 or self._work.splits_attention_alone:
            return 0  # These wait for each transfer as soon as they have started it.
        hidden, latency = 0.0, link.latency if has_nccl else 0
        for blocks, times in self._work.blocks.items():
            timed = tuple((self._timed(block, link, has_nccl), count) for block, count in blocks)
            hidden += times * overlap.hidden_seconds(timed, self._micro_batches, latency)
        for layer, times in self._work.attention.items():
            if not layer.is_in_block:
                alone = self._timed((layer,), link, has_nccl)
                hidden += times * overlap.hidden_seconds(((alone, 1),), 1, latency)
        return hidden

    def _timed(self, block: BlockWork, link: Link, has_nccl: bool) -> overlap.Block:
        """Turn a block's work into this rank's seconds."""
        timed: list[float | overlap.Attend | overlap.Sum] = []
        for item in block:
            if isinstance(item, SelfAttention):
                cost = self._attention[item]
                inputs, outputs, keys = (nbytes / link.rate for nbytes in cost.received)
                compute, keys = cost.flop / self._speed.attention, keys / max(cost.hops, 1)
                sizes = (cost.width, cost.hops, cost.stages)
                attend = overlap.Attend(compute, inputs, outputs, keys, *sizes)
                timed += [self._seconds(cost.overhead), attend]
            elif not isinstance(item, TensorSum):
                timed.append(self._seconds(self._own(item)))
            elif self._plan.tp > 1 and By.SHARED not in item.by:  # Modulation jumps the queue.
                seconds = self.prompts * self._summed_bytes(item) / link.rate
                # Among three ranks or more, the CPU starts a sum's second half when it waits.
                later = 0 if has_nccl or self._plan.tp == 2 else seconds / 2
                timed.append(overlap.Sum(seconds - later, later))
        return tuple(timed)

    def _own(self, loads: Iterable[tuple[By, Load]]) -> Load:
        """Return what this rank computes of the traced `loads`.

        Each micro-batch runs the blocks, so it launches their operators and reads their weights
        again. That reading is also what makes a small matrix product slow for its size.
        """
        own = Load()
        for by, load in loads:
            channels = self._tp_fraction if By.HEADS in by else 1
            repeats = self._repeats(by)
            # What the tokens do not divide is repeated whole, as cross-attention's keys are.
            tokens = self._token_fraction if By.TOKENS in by else repeats
            fraction = self.prompts * channels * tokens
            own += Load(
                matmul=fraction * load.matmul,
                convolution=fraction * load.convolution,
                attention=fraction * load.attention,
                memory=fraction * load.memory,
                weights=repeats * channels * load.weights,
                operators=repeats * load.operators,
            )
        return own

    def _repeats(self, by: By) -> int:
        return 1 if By.SHARED in by else self._micro_batches

    def _seconds(self, load: Load) -> float:
        speed = self._speed
        return (
            load.matmul / speed.matmul
            + load.convolution / speed.convolution
            + load.attention / speed.attention
            + (load.memory + load.weights) / speed.memory
            + load.operators * speed.kernel
        )

    def _fit_into(self, free_bytes: float, rank: int, prompts: int) -> tuple[float, float, float]:
        """Return `excess`, `streamed` and `lacking`."""
        workload = self._workload
        memory = RankMemory(workload.footprint, self._plan, rank)
        weights, min_resident = memory.weights(workload.weights)
        need = memory.need(prompts, memory.state(prompts).total)
        excess = max(weights + need.min_bytes - free_bytes, 0)
        if workload.resident_percent is None:
            streamed = min(excess, weights - min_resident)
        else:
            streamed = (weights - min_resident) * (1 - workload.resident_percent / 100)
        return excess, streamed, max(excess - streamed, 0)

    # Each technique has a method that counts what it makes this rank receive.

    def _count_tensor_parallel(self) -> None:
        if self._plan.tp > 1:
            for tensor_sum, count in self._work.sums.items():
                parts = self._repeats(tensor_sum.by)
                repeats = 1 if By.TOKENS in tensor_sum.by else parts
                nbytes = self.prompts * self._summed_bytes(tensor_sum)
                self._receive(count * repeats * nbytes, count * parts)

    def _summed_bytes(self, tensor_sum: TensorSum) -> float:
        """A ring all-reduce receives nearly twice the bytes that it sums."""
        tokens = self._token_fraction if By.TOKENS in tensor_sum.by else 1
        return 2 * tensor_sum.nbytes * tokens * (self._plan.tp - 1) / self._plan.tp

    def _count_joined_output(self) -> None:
        if len(self._token_ratios) > 1:
            fraction = self.prompts * gathered_fraction(self._token_ratios)
            self._receive(self._work.gathered_bytes * fraction, 1)

    def _count_side_attention(self) -> None:
        """Each layer gathers the partial results of the other ranks, for this rank's heads."""
        if others := len(self._token_ratios) - 1:
            nbytes = self.prompts * self._work.side_bytes * self._tp_fraction * others
            self._receive(nbytes, self._work.side_attentions)

    def _count_halos_and_norms(self) -> None:
        work, bands, band = self._work, len(self._token_ratios), self._position.tokens
        if work.rows and bands > 1:
            neighbours = (band > 0) + (band < bands - 1)
            collectives = work.halos + work.norms - work.paired_halos
            is_stale = self._plan.patch_mode == "distrifusion"
            self._receive(self.prompts * work.halo_bytes * neighbours, collectives, is_stale)

    def _count_attention(self) -> None:
        is_stale = self._plan.patch > 1 and self._plan.patch_mode != "sync"
        for layer, count in self._work.attention.items():
            cost = self._attention[layer]
            self._receive(count * sum(cost.received), count * cost.collectives, is_stale)
            self._overhead += Load(
                memory=count * cost.overhead.memory, operators=count * cost.overhead.operators
            )

    def _receive(self, nbytes: float, collectives: int, background: bool = False) -> None:
        operators = 0 if background else _OPERATORS_PER_COLLECTIVE * collectives
        self._overhead += Load(memory=2 * nbytes, operators=operators)
        if background:
            self.traffic.background_bytes += int(nbytes)
        else:
            self.traffic.blocking_bytes += int(nbytes)
            self.traffic.blocking_collectives += collectives
