"""Brings one model's weights onto the workers' devices, and takes them off again.

`placement_decision.py` names the states and makes the decision. This module sends the requests.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from ...comfyui.lora import Patches, in_batches, portable
from ...env import memory_limit
from ...hardware.devices import is_cpu, machine_of
from ...hardware.memory import available_ram, gigabytes
from ...hardware.shared_memory import fits_in_ram
from ...offload.residency import WeightSizes
from ...plan import Plan, layout_of, tp_ratios
from ...planning.memory import MemoryNeed
from ..job import Job
from ..network.identity import model_digest
from ..payloads import MemoryUse
from ..protocol import Request, Requests, request
from .controlnets import PlacedControlNets
from .interface import Host
from .offload_buffers import OffloadBuffers
from .placement_decision import Action, Decision, State, WeightsRecord, decide
from .pool import Pool
from .sent_replacements import SentReplacements

_Result = TypeVar("_Result")

log = logging.getLogger("distri")


class _LoadKey(NamedTuple):
    """The parts of a job that a load depends on, and that can change within a run."""

    lora_patches_id: Hashable
    plan: Plan
    resident_percent: int | None
    controlnets: frozenset[int]

    @staticmethod
    def of(job: Job) -> "_LoadKey":
        numbers = frozenset(controlnet.number for controlnet in job.controlnets)
        return _LoadKey(job.lora_patches_id, job.plan, job.resident_percent, numbers)


class WeightPlacement:
    """The host's handle on one model in the workers of one pool.

    It lasts over runs, until the model is discarded, the pool ends, or a job needs other shards.
    Where its methods take `other_models`, those are the pool's other placements, least recently
    used first. They give up their memory in that order, as far as they must.
    """

    def __init__(self, host: Host, pool: Pool, job: Job) -> None:
        self.model_id = job.model_id
        self.memory: dict[int, MemoryUse] = {}  # This is what each rank last reported.
        self.sizes: list[WeightSizes] = []  # There is one for each rank, once the file is open.
        self.offload_buffers = OffloadBuffers(job.devices, layout_of(job.plan))
        self._host, self._pool, self._source = host, pool, job.source
        self._ranks, self._shard_fractions = range(len(job.devices)), _shard_fractions(job.plan)
        self._record = WeightsRecord(streamed_blocks=(0,) * len(self._ranks))
        self._controlnets = PlacedControlNets(self.model_id, self._ask)
        self.replacements = SentReplacements(self.model_id, self._ask)
        self._sizes_without_loras: list[WeightSizes] = []
        self._sized_for: Plan | None = None  # Those sizes hold for this plan.
        # This is the key of the last load, or None once some of that load has been evicted.
        self._loaded_for: _LoadKey | None = None
        # For each rank, these are the bytes that are free, and those that this model holds.
        self._usable_bytes = [math.inf] * len(self._ranks)
        self._last_plan: Plan | None = None
        self._last_need = MemoryNeed()

    @property
    def name(self) -> str:
        return Path(self._source.path).name

    @property
    def is_lost(self) -> bool:
        """Whether the workers that held the model are gone."""
        return self._pool.closed

    @property
    def occupies_devices(self) -> bool:
        return self._record.occupies_devices

    def serves(self, job: Job) -> bool:
        """Whether the job has the same file, cut into the same shards, on as many ranks."""
        wanted = (job.source, _shard_fractions(job.plan), len(job.devices))
        return wanted == (self._source, self._shard_fractions, len(self._ranks))

    def is_loaded_for(self, job: Job) -> bool:
        """Whether all of the job's weights are in place, with its LoRAs."""
        return self._record.is_placed and self._loaded_for == _LoadKey.of(job)

    def held_bytes(self, device: str) -> int:
        devices = self._pool.devices
        return sum(used["held"] for rank, used in self.memory.items() if devices[rank] == device)

    def spare_bytes(self) -> float:
        """What the fullest device has beside this model's weights. A CPU has no limit."""
        ranks = zip(self._usable_bytes, self.sizes, self._record.streamed_blocks, strict=False)
        spare = (usable - sizes.on_device(count) for usable, sizes, count in ranks)
        return min((nbytes - self._controlnets.nbytes for nbytes in spare), default=0)

    def load(self, job: Job, need: MemoryNeed, other_models: Sequence["WeightPlacement"]) -> None:
        """Have the job's weights in place, with `need` bytes free beside them if that can be."""
        self._load(job, need, other_models, mid_run=False)

    def keep_loaded(self, job: Job, other_models: Sequence["WeightPlacement"]) -> None:
        """Before each call: load again if weights were evicted, or a hook LoRA takes over."""
        if self.is_loaded_for(job):
            self._mark_used()
        else:
            self._load(job, self._last_need, other_models, mid_run=True)
        self.replacements.update(job.replacements)

    def trim(self) -> None:
        """Free the graphs, stale buffers and caches."""
        if not self.occupies_devices or self._record.state is State.TRIMMED:
            return
        if self._record.state is State.PLACED:
            self._enter(State.TRIMMED)
        self.memory = self._ask(request(Requests.trim, model=self.model_id), cancellable=False)

    def evict(self, device: str, nbytes: float) -> None:
        """Free `nbytes` on one device: graphs and buffers first, then weights, then ControlNets."""
        target = self.held_bytes(device) - nbytes
        self.trim()
        for rank in [rank for rank in self.memory if self._pool.devices[rank] == device]:
            # This takes rounds, since the allocator keeps a segment that still holds any weight.
            while self.occupies_devices and (lacking := self.held_bytes(device) - target) > 0:
                if not self._evict_weights(rank, lacking):
                    break
        if self._controlnets and self.held_bytes(device) > target:
            self._loaded_for = None
            self._controlnets.forget()
            drop = request(Requests.keep_controlnets, model=self.model_id, configs={})
            self._ask(drop, cancellable=False)
            memory = request(Requests.memory, model=self.model_id)
            self.memory = self._ask(memory, cancellable=False)

    def release(self) -> None:
        """Free the devices. Streamed weights stay in RAM, as ComfyUI's unloaded ones do."""
        self.memory = {}
        self._controlnets.forget()
        if self.occupies_devices:
            self._enter(State.MAPPED)
            self._ask(request(Requests.release, model=self.model_id), cancellable=False)

    def drop_offload_buffers(self) -> None:
        """Free the RAM from which blocks stream. The weights must be placed anew after this."""
        assert not self._record.is_placed
        try:
            self._ask(request(Requests.drop_offload_buffer, model=self.model_id))
        finally:  # A cancel does not stop other machines from dropping theirs, so ours go too.
            self.offload_buffers.close()

    def close(self) -> None:
        """Have the workers forget the model, and do not wait for their answers."""
        self.offload_buffers.close()
        if not self._pool.closed:
            close = request(Requests.close, model=self.model_id)
            self._pool.send(dict.fromkeys(self._ranks, close))

    def _load(
        self, job: Job, need: MemoryNeed, other_models: Sequence["WeightPlacement"], mid_run: bool
    ) -> None:
        self._mark_used()
        self._loaded_for = None
        # Each rank advances the bar twice: as it opens the file, and as it places the weights.
        is_placed, ticks = self._record.is_placed, 2 * len(self._ranks)
        advance = (lambda: None) if is_placed else self._host.progress(ticks)
        if self._sized_for != job.plan:
            self._ask_for_sizes(job, advance)
        loras = job.resident_lora_bytes
        self.sizes = [replace(own, total=own.total + loras) for own in self._sizes_without_loras]
        self._free_devices(job, need, other_models)
        pairs = zip(self._usable_bytes, self.sizes, strict=True)
        spare = min(usable - sizes.total - need.preferred_bytes for usable, sizes in pairs)
        self._controlnets.drop_idle(job, spare)

        decision = decide(self._record, job, self.sizes, self._usable_bytes, need, mid_run)
        if decision.trim_first:
            self._ask(request(Requests.trim, model=self.model_id))
        if decision.action is Action.PLACE:
            self._place(job, decision, advance, other_models)
        elif decision.action is Action.RESTORE:
            self._restore(job, other_models)

        self._log_offload(job, was_placed_now=decision.action is Action.PLACE)
        self._controlnets.add_missing(job)
        self._loaded_for = _LoadKey.of(job)
        self.memory = self._ask(request(Requests.memory, model=self.model_id))

    def _enter(self, state: State) -> None:
        self._record = replace(self._record, state=state)

    def _mark_used(self) -> None:
        if self._record.state is State.TRIMMED:
            self._enter(State.PLACED)

    def _ask(self, message: Request[_Result], cancellable: bool = True) -> dict[int, _Result]:
        """Ask all of this model's ranks the same."""
        check_cancel = self._host.check_cancel if cancellable else lambda: None
        return self._pool.ask(dict.fromkeys(self._ranks, message), check_cancel)

    def _ask_for_sizes(self, job: Job, advance: Callable[[], None]) -> None:
        """The sizes depend on the plan, as a feature cache keeps some blocks from streaming."""
        must_open = self._record.state is State.CLOSED
        if must_open:
            check_cancel = self._host.check_cancel
            self._pool.ask(open_requests(job, check_cancel), check_cancel, advance)
        self._sized_for = None  # After a cancel, the workers may be on either plan.
        asked = request(Requests.weight_sizes, model=self.model_id, plan=asdict(job.group_plan))
        self._sizes_without_loras = [WeightSizes(**sizes) for sizes in self._ask(asked).values()]
        self._sized_for = job.plan
        if must_open:
            self._enter(State.MAPPED)
            size = max(sizes.total for sizes in self._sizes_without_loras) / 1e6
            log.info("Distri: opened %s, up to %.0f MB of weights for each worker", self.name, size)

    def _free_devices(
        self, job: Job, need: MemoryNeed, other_models: Sequence["WeightPlacement"]
    ) -> None:
        """Unload ComfyUI's models, and then ours, until the job has the memory that it prefers."""
        is_another_kind_of_run = (self._last_plan, self._last_need) != (job.plan, need)
        self._last_plan, self._last_need = job.plan, need
        needs = [need.for_rank(job.plan, rank) for rank in self._ranks]
        wanted = []
        lacking: defaultdict[str, list[int]] = defaultdict(list)
        for rank, sizes in enumerate(self.sizes):
            count = 0 if job.resident_percent is None else sizes.count_for(job.resident_percent)
            wanted.append(sizes.on_device(count) + needs[rank].preferred_bytes)
            reusable = self._reusable_bytes(rank, is_another_kind_of_run)
            lacking[job.devices[rank]].append(int(max(wanted[rank] - reusable, 0)))
        for device, by_rank in lacking.items():
            self._host.free_memory([device] * len(by_rank), max(by_rank))

        memory = self._measure_usable_bytes(job)
        for other in other_models:
            if not other.occupies_devices:
                continue
            ram = available_ram() / len(self._ranks) if is_cpu(job.devices[0]) else math.inf
            usable = (min(self._usable_bytes[r], memory[r]["held"] + ram) for r in self._ranks)
            if all(have >= want for have, want in zip(usable, wanted, strict=True)):
                break
            log.info("Distri: unloading %s to make room", other.name)
            other.release()
            memory = self._measure_usable_bytes(job)

        # Our own graphs and buffers count as usable, but another kind of run cannot use them.
        free = {rank: self._usable_bytes[rank] - used["held"] for rank, used in memory.items()}
        if is_another_kind_of_run and any(free[rank] < needs[rank].min_bytes for rank in free):
            self._ask(request(Requests.trim, model=self.model_id))

    def _reusable_bytes(self, rank: int, is_another_kind_of_run: bool) -> float:
        """What a rank holds beyond its weights serves only runs like the one that it came from."""
        if not self._record.is_placed:
            return 0
        if is_another_kind_of_run and rank not in self._record.evicted:
            return self.sizes[rank].on_device(self._record.streamed_blocks[rank])
        return self.memory[rank]["held"] if rank in self.memory else 0

    def _measure_usable_bytes(self, job: Job) -> dict[int, MemoryUse]:
        """Update `_usable_bytes`, and return the reports that they come from."""
        limit = memory_limit()
        memory = self._ask(request(Requests.limit_memory, model=self.model_id, nbytes=limit))
        for rank, used in memory.items():
            device = job.devices[rank]
            free = used.get("free", math.inf) - self._host.reserved_bytes(device)
            usable = used["held"] + free / job.devices.count(device)
            self._usable_bytes[rank] = min(usable, limit - used["others"])
        return memory

    def _place(
        self,
        job: Job,
        decision: Decision,
        advance: Callable[[], None],
        other_models: Sequence["WeightPlacement"],
    ) -> None:
        counts, buffers = decision.streamed_blocks, self.offload_buffers
        self._record = WeightsRecord(counts, State.PLACING)
        streamed = [sizes.streamed(count) for sizes, count in zip(self.sizes, counts, strict=True)]
        writers: Sequence[int] = ()
        if not any(counts):
            if buffers:
                self.drop_offload_buffers()
        elif not buffers.hold(decision.contents, streamed):
            self._make_offload_buffers(streamed, other_models)
            writers = buffers.writers(streamed)
        places = {
            rank: self._place_request(job, rank, other_models, fill=rank in writers)
            for rank in self._ranks
        }
        self._pool.ask(places, self._host.check_cancel, advance)
        self._apply_loras(job.lora_patches, self._ranks)
        buffers.contents = decision.contents
        self._record = WeightsRecord(counts, State.PLACED, decision.contents)

    def _make_offload_buffers(
        self, streamed: Sequence[int], other_models: Sequence["WeightPlacement"]
    ) -> None:
        self.drop_offload_buffers()
        nbytes = self.offload_buffers.local_need(streamed)
        for other in other_models:
            if other.offload_buffers and nbytes and not fits_in_ram(nbytes):
                other.release()
                other.drop_offload_buffers()
        self.offload_buffers.allocate(streamed, fits_in_ram(nbytes), self._pool.folder)

    def _restore(self, job: Job, other_models: Sequence["WeightPlacement"]) -> None:
        """Place the evicted weights, and no others. After a cancel, the next load places all."""
        placed = self._record
        self._record = WeightsRecord(placed.streamed_blocks, State.PLACING)
        for rank, keys in placed.evicted.items():
            log.info("Distri: placing %d weights on worker %d again", len(keys), rank)
            place = self._place_request(job, rank, other_models, fill=False)
            self._pool.ask({rank: place}, self._host.check_cancel)
            self._apply_loras({k: row for k, row in job.lora_patches.items() if k in keys}, [rank])
        self._record = replace(placed, evicted={})

    def _place_request(
        self, job: Job, rank: int, other_models: Sequence["WeightPlacement"], fill: bool
    ) -> Request[None]:
        count = self._record.streamed_blocks[rank]
        return request(
            Requests.place,
            model=self.model_id,
            lora_keys=list(job.lora_patches),
            streamed_blocks=count,
            buffer=self.offload_buffers.for_rank(rank) if count else None,
            fill=fill,
            pinned_bytes=sum(other.offload_buffers.local_bytes for other in other_models),
        )

    def _apply_loras(self, lora_patches: Patches, ranks: Sequence[int]) -> None:
        """The host only sends LoRAs. Each worker applies them, in `comfyui/worker_model.py`."""
        for batch in in_batches(portable(lora_patches)):
            apply = request(Requests.apply_loras, model=self.model_id, lora_patches=batch)
            self._pool.ask(dict.fromkeys(ranks, apply), self._host.check_cancel)

    def _evict_weights(self, rank: int, nbytes: float) -> bool:
        """Return whether the rank had any weight left to evict."""
        evict = request(Requests.evict, model=self.model_id, nbytes=nbytes)
        eviction = self._pool.ask({rank: evict})[rank]
        self.memory[rank] = eviction["memory"]
        if eviction["keys"]:
            keys = self._record.evicted.get(rank, frozenset()).union(eviction["keys"])
            self._record = replace(self._record, evicted={**self._record.evicted, rank: keys})
            self._loaded_for = None
        return bool(eviction["keys"])

    def _log_offload(self, job: Job, was_placed_now: bool) -> None:
        """Each run gets the warnings, though an earlier one may have placed the weights."""
        counts = self._record.streamed_blocks
        if not any(counts):
            return
        streamed = [sizes.streamed(count) for sizes, count in zip(self.sizes, counts, strict=True)]
        rank = streamed.index(max(streamed))
        effect = (
            f"up to {counts[rank]} of {len(self.sizes[rank].blocks)} blocks "
            f"({gigabytes(streamed[rank])}) stream to each card at every step"
        )
        if job.resident_percent is None:
            log.warning(
                "Distri: the model does not fit, so %s, which takes time. A smaller model file "
                "needs less memory, and so does tensor parallel",
                effect,
            )
        elif was_placed_now:
            log.info("Distri: Set Offload is on, so %s", effect)
        if self.offload_buffers.on_disk:
            log.warning(
                "Distri: the blocks that stream to the cards do not fit in RAM, so they come from "
                "disk, which is slow. Free some RAM and unload the models, or use a smaller file"
            )


def open_requests(job: Job, check_cancel: Callable[[], None]) -> dict[int, Request[None]]:
    """Return the requests that have each of the job's ranks map its file."""
    local = remote = asdict(job.source)
    if any(map(machine_of, job.devices)):
        # Another machine finds its own copy of the file, by name and digest.
        path = Path(job.source.path)
        remote = local | {"path": (path.name, model_digest(path, check_cancel))}
    return {
        rank: request(
            Requests.open,
            model=job.model_id,
            source=remote if machine_of(device) else local,
            plan=asdict(job.group_plan),
        )
        for rank, device in enumerate(job.devices)
    }


def _shard_fractions(plan: Plan) -> list[float]:
    """Each tensor-parallel rank's fraction of a weight that is cut."""
    ratios = tp_ratios(plan)
    return [ratio / sum(ratios) for ratio in ratios]
