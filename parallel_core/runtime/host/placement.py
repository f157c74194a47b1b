"""The host's record of the weights that workers hold, and the way from there to a job's."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ...comfyui.lora import in_batches, portable
from ...env import memory_limit
from ...hardware.devices import is_cpu, machine_of
from ...hardware.memory import available_ram, gigabytes
from ...hardware.shared_memory import fits_in_ram
from ...offload.residency import WeightSizes
from ...plan import tp_ratios
from ...planning.memory import MemoryNeed
from ..job import ControlNetSpec, Host, Job
from ..network.identity import model_digest
from .offload_buffers import OffloadBuffers
from .pool import Pool

log = logging.getLogger("distri")


class WeightPlacement:
    """For one model on one set of ranks. Anything else gets a new one."""

    def __init__(self, host: Host, pool: Pool, job: Job) -> None:
        self.model_id = job.model_id
        self.memory: dict[int, dict[str, int]] = {}  # by rank, as last reported
        self._host, self._pool, self._source = host, pool, job.source
        self._ranks, self._heads = range(len(job.devices)), _proportions(job)
        self._weights: list[WeightSizes] = []  # by rank; empty until the model is open
        self._surveyed: Hashable = None
        self._placed: Hashable = None  # None while the weights are not on the devices
        self._evicted: dict[int, set[str]] = {}  # by rank, the keys of placed weights that left
        self._occupies = False  # the devices, be it with a placing that was cancelled
        self._trimmed = False  # and not used since
        self._loaded: Any = None  # the request that they were last checked for
        self._counts = [0] * len(self._ranks)  # of streamed blocks
        self._rooms = [math.inf] * len(self._ranks)
        self._last: tuple[Hashable, MemoryNeed] = (None, MemoryNeed())
        self._stores = OffloadBuffers(job.devices, job.plan.tp)
        self._stored: Hashable = None  # what is in them, once they are complete
        self._controls: dict[
            int, ControlNetSpec
        ] = {}  # that are whole in the workers, less the weights
        self._control_bytes = 0.0
        self._half_sent = False  # a ControlNet, by a run that was cancelled

    @property
    def is_lost(self) -> bool:
        return self._pool.closed

    def serves(self, job: Job) -> bool:
        shape = (job.source, _proportions(job), len(job.devices))
        return shape == (self._source, self._heads, len(self._ranks))

    def held_bytes(self, device: str) -> int:
        devices = self._pool.devices
        return sum(used["held"] for rank, used in self.memory.items() if devices[rank] == device)

    def spare_bytes(self) -> float:
        """What the fullest device has beside its weights. CPU workers are not limited."""
        used = map(WeightSizes.on_device, self._weights, self._counts)
        rooms = (room - self._control_bytes for room in self._rooms)
        return min((room - held for room, held in zip(rooms, used, strict=False)), default=0)

    def load(self, job: Job, need: MemoryNeed | None, rivals: Sequence["WeightPlacement"]) -> None:
        """Without a `need` it follows a run in progress: a release, or a hook LoRA's turn.

        `rivals` are the workers' other models. They give way in their order, as far as they must.
        """
        numbers = {control.number for control in job.controls}
        self._trimmed, request = False, (job.patches_id, job.plan, job.resident_percent, numbers)
        if need is None and self._placed and self._loaded == request:
            return
        mid_run, need, self._loaded = need is None, need or self._last[1], None
        advance = (lambda: None) if self._placed else self._host.progress(2 * len(self._ranks))
        if self._surveyed != job.plan:  # a cache decides which blocks may stream
            self._survey(job, advance)
        self._make_room(job, need, rivals)
        if self._idle_controls_must_go(job, need):
            self._keep_controls(job, [c for c in job.controls if c.number in self._controls])
        counts = [self._count(job, rank, need.for_rank(job.plan, rank)) for rank in self._ranks]
        contents = (job.patches_id, len(self._weights[0].blocks) if any(counts) else 0)
        if self._placed != contents or counts != self._counts:
            # Stale state and caches can stay while only resident weights change.
            if not (mid_run and self._placed) or any((*counts, *self._counts)):
                self._ask("trim")
            self._place(job, counts, contents, advance, rivals)
        elif self._evicted:
            self._restore(job, rivals)
        if numbers - self._controls.keys():
            self._keep_controls(job, job.controls)
        self._loaded = request
        self.memory = self._ask("memory")

    def trim(self) -> None:
        if self._occupies and not self._trimmed:
            self._trimmed = True
            self.memory = self._ask("trim", cancellable=False)

    def give_way(self, device: str, nbytes: float) -> None:
        """Free `nbytes` on `device`: graphs and buffers first, and then weights of its ranks."""
        target = self.held_bytes(device) - nbytes
        self.trim()
        for rank in (rank for rank in self.memory if self._pool.devices[rank] == device):
            # In rounds, since the allocator keeps memory that a remaining weight has a part of.
            while self._occupies and (lacking := self.held_bytes(device) - target) > 0:
                self._pool.send(range(rank, rank + 1), "evict", model=self.model_id, nbytes=lacking)
                keys, self.memory[rank] = self._pool.collect()[rank]
                if not keys:
                    break
                self._evicted.setdefault(rank, set()).update(keys)
                self._loaded = None
        if self._controls and self.held_bytes(device) > target:
            self._controls, self._control_bytes, self._loaded = {}, 0, None
            self._ask("keep_controls", cancellable=False, configs={})
            self.memory = self._ask("memory", cancellable=False)

    def release(self) -> None:
        """Free the devices. Streamed weights stay in RAM, as ComfyUI's unloaded ones do."""
        self._placed, self.memory, self._controls = None, {}, {}
        self._control_bytes = 0
        if self._occupies:
            self._occupies = False
            self._ask("release", cancellable=False)

    def close(self) -> None:
        """It waits for no answer."""
        self._close_stores()
        if not self._pool.closed:
            self._pool.send(self._ranks, "close", model=self.model_id)

    def _close_stores(self) -> None:
        self._stored = None
        self._stores.close()

    def _drop_streamed(self) -> None:
        self._placed = None
        try:
            self._ask("drop_streamed")
        finally:  # after a cancel too, as other machines have dropped theirs
            self._close_stores()

    def _ask(self, method: str, cancellable: bool = True, **arguments: Any) -> dict[int, Any]:
        self._pool.send(self._ranks, method, model=self.model_id, **arguments)
        check_cancel = self._host.check_cancel if cancellable else lambda: None
        return dict(sorted(self._pool.collect(check_cancel).items()))

    def _survey(self, job: Job, advance: Callable[[], None]) -> None:
        opens, plan = not self._weights, asdict(job.team)
        if opens:
            self._open(job, advance)
        self._surveyed = None
        self._weights = [WeightSizes(*sizes) for sizes in self._ask("survey", plan=plan).values()]
        self._surveyed = job.plan
        if opens:
            name, size = Path(job.source.path).name, max(w.total for w in self._weights) / 1e6
            log.info("Distri: opened %s, up to %.0f MB of weights for each worker", name, size)

    def _open(self, job: Job, advance: Callable[[], None]) -> None:
        sources = {False: asdict(job.source)}
        if any(map(machine_of, job.devices)):  # those find their own copy, by its name and bytes
            path = Path(job.source.path)
            digest = model_digest(path, self._host.check_cancel)
            sources[True] = sources[False] | {"path": (path.name, digest)}
        for rank, device in enumerate(job.devices):
            arguments = {"source": sources[bool(machine_of(device))], "plan": asdict(job.team)}
            self._pool.send(range(rank, rank + 1), "open", model=self.model_id, **arguments)
        self._pool.collect(self._host.check_cancel, advance)

    def _make_room(self, job: Job, need: MemoryNeed, rivals: Sequence["WeightPlacement"]) -> None:
        percent, wanted, lacking = job.resident_percent, [], defaultdict(list)
        changed, self._last = self._last != (job.plan, need), (job.plan, need)
        needs = [need.for_rank(job.plan, rank) for rank in self._ranks]
        for rank, weights in enumerate(self._weights):
            count = 0 if percent is None else weights.count_for(percent)
            wanted.append(weights.on_device(count) + needs[rank].preferred_bytes)
            usable = weights.on_device(self._counts[rank]) if self._placed else 0
            # What a rank holds beyond its weights serves only runs like the one that it came from.
            if self._placed and (not changed or rank in self._evicted):
                usable = self.memory.get(rank, {"held": 0})["held"]
            lacking[job.devices[rank]].append(int(max(wanted[rank] - usable, 0)))
        for device, sizes in lacking.items():
            self._host.make_room([device] * len(sizes), max(sizes))
        memory = self._measure(job)
        for rival in (rival for rival in rivals if rival._occupies):
            ram = available_ram() / len(self._ranks) if is_cpu(job.devices[0]) else math.inf
            if all(min(self._rooms[r], memory[r]["held"] + ram) >= wanted[r] for r in self._ranks):
                break
            log.info("Distri: unloading %s to make room", Path(rival._source.path).name)
            rival.release()
            memory = self._measure(job)
        # Graphs and buffers count as room, but another kind of run cannot use their memory.
        short = (self._rooms[r] - used["held"] < needs[r].min_bytes for r, used in memory.items())
        if changed and any(short):
            self._ask("trim")

    def _measure(self, job: Job) -> dict[int, dict[str, int]]:
        """Find the room that this model has on each device."""
        limit = memory_limit()
        memory = self._ask("cap", nbytes=limit)
        for rank, used in memory.items():
            device = job.devices[rank]
            free = used.get("free", math.inf) - self._host.reserved_bytes(device)
            room = used["held"] + free / job.devices.count(device)
            self._rooms[rank] = min(room, limit - used["others"])
        return memory

    def _count(self, job: Job, rank: int, need: MemoryNeed) -> int:
        weights, room, percent = self._weights[rank], self._rooms[rank], job.resident_percent
        if percent is not None:
            count, remedy = weights.count_for(percent), "Lower resident_percent, or use"
        else:
            count, remedy = weights.count_to_fit(room - need.min_bytes), "Use"
            now, most = self._counts[rank], len(weights.blocks)
            if count:  # one to spare, and then a block either way is no reason to place again
                count = now if count <= now <= min(count + 2, most) else min(count + 1, most)
        # Activations are only estimated, so a run that might fit is given its try.
        if weights.on_device(count) > room:
            raise torch.cuda.OutOfMemoryError(
                f"With {count} of its {len(weights.blocks)} blocks streamed, this model still "
                f"needs {gigabytes(weights.on_device(count))} on {job.devices[rank]}, which has "
                f"{gigabytes(max(room, 0))}. {remedy} an fp8 weight_dtype, tensor parallel or a "
                "device with more free memory."
            )
        return count

    def _place(
        self,
        job: Job,
        counts: list[int],
        contents: Hashable,
        advance: Callable[[], None],
        rivals: Sequence["WeightPlacement"],
    ) -> None:
        self._placed, self._counts, self._occupies, self._evicted = None, counts, True, {}
        sizes = list(map(WeightSizes.streamed, self._weights, counts))
        fillers = self._stores.fillers(sizes)
        fill = self._stored != contents or not self._stores.hold(sizes) or not any(counts)
        if fill and (any(counts) or self._stores):
            self._drop_streamed()
            nbytes = self._stores.local_need(sizes)
            for rival in rivals:
                if rival._stores and nbytes and not fits_in_ram(nbytes):
                    rival.release()
                    rival._drop_streamed()
            self._stores.make(sizes, fits_in_ram(nbytes), self._pool.folder)
        for rank in self._ranks:
            self._send_place(job, rank, rivals, fill=fill and rank in fillers)
        self._pool.collect(self._host.check_cancel, advance)
        for batch in in_batches(portable(job.patches)):
            self._ask("patch", patches=batch)
        self._stored = self._placed = contents
        if any(counts):
            self._log_offload(job, sizes)

    def _restore(self, job: Job, rivals: Sequence["WeightPlacement"]) -> None:
        """Place and patch the evicted weights, and no others. After a cancel, all is placed."""
        placed, self._placed = self._placed, None
        evicted, self._evicted = self._evicted, {}
        for rank, keys in evicted.items():
            log.info("Distri: placing %d weights on worker %d again", len(keys), rank)
            self._send_place(job, rank, rivals, fill=False)
            self._pool.collect(self._host.check_cancel)
            patches = {key: row for key, row in job.patches.items() if key in keys}
            for batch in in_batches(portable(patches)):
                self._pool.send(range(rank, rank + 1), "patch", model=self.model_id, patches=batch)
                self._pool.collect(self._host.check_cancel)
        self._placed = placed

    def _send_place(
        self, job: Job, rank: int, rivals: Sequence["WeightPlacement"], fill: bool
    ) -> None:
        self._pool.send(
            range(rank, rank + 1),
            "place",
            model=self.model_id,
            patched_keys=list(job.patches),
            store=self._stores.of(rank) if self._counts[rank] else None,
            pinned=sum(rival._stores.local_bytes for rival in rivals),
            count=self._counts[rank],
            fill=fill,
        )

    def _idle_controls_must_go(self, job: Job, need: MemoryNeed) -> bool:
        """They stay while there is room, as a workflow's next pass may use them again."""
        used = {control.number for control in job.controls}
        idle = sum(c.share_of(job.plan) for n, c in self._controls.items() if n not in used)
        pairs = zip(self._rooms, self._weights, strict=True)
        is_tight = any(
            room - weights.total - need.preferred_bytes < idle for room, weights in pairs
        )
        return self._half_sent or (idle > 0 and (is_tight or not used <= self._controls.keys()))

    def _keep_controls(self, job: Job, controls: Sequence[ControlNetSpec]) -> None:
        new = [control for control in controls if control.number not in self._controls]
        self._controls = {c.number: self._controls[c.number] for c in controls if c not in new}
        self._control_bytes = sum(control.share_of(job.plan) for control in controls)
        self._half_sent = True
        self._ask("keep_controls", configs={c.number: c.config for c in controls})
        for control in new:
            for batch in in_batches(control.weights.items()):
                self._ask("fill_control", number=control.number, weights=batch)
            self._controls[control.number] = replace(control, weights={})
        self._half_sent = False

    def _log_offload(self, job: Job, sizes: list[int]) -> None:
        rank = sizes.index(max(sizes))
        log.info(
            "Distri: %s, so up to %d of %d blocks (%s) stream to each worker at every step",
            "the model does not fit" if job.resident_percent is None else "Set Offload is on",
            *(self._counts[rank], len(self._weights[rank].blocks), gigabytes(sizes[rank])),
        )
        if self._stores.on_disk:
            log.warning("Distri: they do not fit in RAM, so they come from disk, which is slow")


def _proportions(job: Job) -> list[float]:
    """In which the weights are cut."""
    weights = tp_ratios(job.plan)
    return [weight / sum(weights) for weight in weights]
