"""The host's view of its workers. It brings them to the state that a call needs, and no further."""

import logging
import math
import threading
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

import torch

from .. import nested
from ..comm.transport import Transport, transports_for
from ..layers.branches import Place
from ..memory import available_ram
from ..nested import Inputs
from ..plan import token_shares
from .job import Host, Job, Need
from .placement import Placement
from .pool import Pool, WorkerError
from .summary import log_run

_LINK_TEST_SECONDS = 90
_DRAIN_SECONDS = 10  # that a request for memory waits for a cancelled call
_CONTEXT_BYTES = 1 << 29  # roughly a process's CUDA context and communicators
_INPUT_SLOTS = 8

log = logging.getLogger("distri")


class Session:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._lock = threading.RLock()
        self._pool: Pool | None = None
        self._layout: Hashable = None  # that the workers have met for
        self._ranks = range(0)
        self._placement: Placement | None = None
        self._broken: set[str] = set()  # transports that failed their test on this machine
        self._short_of_memory: set[Hashable] = set()  # jobs to give more room from now on
        self._sent: dict[tuple[int, int], list[torch.Tensor]] = {}  # by team and slot
        self._slots: dict[Hashable, int] = {}
        self._job: Job | None = None  # of the run in progress
        self.reports: list[dict[str, Any]] = []  # by rank, of the last run
        self.worker_seconds = 0.0  # that the slowest rank spent on the last call
        self.rounds = 0  # of calls since `prepare`; two teams that work at once take one

    @property
    def pids(self) -> list[int]:
        return self._pool.pids if self._pool else []

    @property
    def memory(self) -> dict[int, dict[str, int]]:
        """By rank, as last reported."""
        return self._placement.memory if self._placement else {}

    def held_bytes(self, model_id: Hashable, device: str) -> int:
        """What workers hold on `device` for this model."""
        if not self._holds(model_id):
            return 0
        assert self._pool
        devices = self._pool.devices
        return sum(used["held"] for rank, used in self.memory.items() if devices[rank] == device)

    def spare_bytes(self) -> float:
        return self._placement.spare_bytes() if self._placement else math.inf

    def room_to_keep(self) -> float:
        """What each worker has for buffers that last through a run."""
        on_cpu = self._pool and self._pool.devices[0] == "cpu"
        return min(self.spare_bytes(), available_ram() / len(self._ranks) if on_cpu else math.inf)

    def prepare(self, job: Job, need: Need) -> None:
        """Begin a run: start, join and load as far as needed."""
        if (job.model_id, job.plan) in self._short_of_memory:
            need = replace(need, least=2 * need.least)  # the estimate was too low
        with self._asking():
            self._bring_up(job, need)
            self.rounds = 0

    def call(self, job: Job, parts: Mapping[int, tuple[Inputs, Place]]) -> dict[int, Any]:
        """Give each team its part, and return its result. A team without one is not disturbed."""
        with self._asking():
            self._bring_up(job, None)
            self.rounds += 1
            assert self._pool
            size, plan = job.team.world_size, asdict(job.team)
            # Halves of one batch skip together or not at all, as they would on one device.
            one_batch = len(parts) == 2 and parts[0][1] == parts[1][1]
            for team, (inputs, place) in parts.items():
                slot = self._slots.setdefault(place.branch, len(self._slots) % _INPUT_SLOTS)
                self._pool.send(
                    range(team * size, (team + 1) * size),
                    "call",
                    plan=plan,
                    short_of_memory=(job.model_id, job.plan) in self._short_of_memory,
                    place=tuple(place),
                    one_batch=one_batch,
                    skeleton=nested.hollow(inputs),
                    slot=slot,
                    changed=self._changed((team, slot), nested.tensors(inputs)),
                )
            try:
                answers = self._pool.collect(self._host.check_cancel)
            except torch.cuda.OutOfMemoryError:
                self._short_of_memory.add((job.model_id, job.plan))
                raise
            self.worker_seconds = max(seconds for _, seconds in answers.values())
            return {team: answers[team * size][0] for team in parts}

    def finish(self) -> None:
        """End a run. It waits for nothing after a failure or a cancel."""
        with self._lock:
            job, self._job, self.reports = self._job, None, []
            self._sent.clear()
            self._slots.clear()
            if job is None or not self._pool or not self._pool.healthy or self._pool.busy:
                return
            self.reports = list(self._ask("finish").values())
            self.memory.update(enumerate(report["memory"] for report in self.reports))
            log_run(job, self.reports)

    def trim(self, model_id: Hashable) -> None:
        """Free graphs, stale buffers and caches, and keep the weights."""
        with self._lock, suppress(WorkerError):
            if self._holds(model_id):
                self._settle()
                self.memory.update(self._ask("trim") if self.memory else {})

    def release(self, model_id: Hashable) -> None:
        """Free the devices. The next call places the weights again."""
        with self._lock, suppress(WorkerError):
            if self._holds(model_id):
                self._settle()
                if self._placement:
                    self._placement.released()
                self._ask("release")

    def discard(self, model_id: Hashable) -> None:
        """For the finalizer of a model, which may run on any thread, at any moment."""
        if self._holds(model_id):
            threading.Thread(target=self._discard, args=(model_id,), daemon=True).start()

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._forget_model()
        self._pool, self._layout, self._ranks = None, None, range(0)
        self._sent.clear()

    @contextmanager
    def _asking(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            finally:
                if self._pool and self._pool.closed:  # it failed; the streamed weights go with it
                    self.close()

    def _discard(self, model_id: Hashable) -> None:
        with self._lock, suppress(WorkerError):
            if self._holds(model_id):
                assert self._pool
                self._forget_model()
                self._pool.send(self._ranks, "close")

    def _forget_model(self) -> None:
        if self._placement:
            self._placement.close()
        self._placement = None

    def _holds(self, model_id: Hashable) -> bool:
        pool, placement = self._pool, self._placement
        return bool(pool and not pool.closed and placement and placement.model_id == model_id)

    def _bring_up(self, job: Job, need: Need | None) -> None:
        self._settle(self._host.check_cancel)
        self._arrange(job)
        assert self._pool
        if self._placement is None or not self._placement.serves(job):
            self._forget_model()
            self._placement = Placement(self._host, self._pool, job)
        self._placement.load(job, need)
        self._job = job

    def _ask(self, method: str, **arguments: Any) -> dict[int, Any]:
        if self._pool is None:
            return {}
        self._pool.send(self._ranks, method, **arguments)
        return dict(sorted(self._pool.collect().items()))

    def _settle(self, check_cancel: Callable[[], None] | None = None) -> None:
        """Wait out what a cancelled run left behind. Whatever went wrong there is not our error.

        The workers may be stuck, so the wait ends them on a second cancel, or else soon.
        """
        if self._pool and self._pool.busy:
            try:
                if check_cancel:
                    self._pool.collect(check_cancel)
                else:
                    self._pool.collect(timeout=_DRAIN_SECONDS)
            except (WorkerError, torch.cuda.OutOfMemoryError):
                self.close()
            except BaseException:
                self.close()
                raise
        if self._pool and not self._pool.healthy:
            self.close()

    def _arrange(self, job: Job) -> None:
        layout = (job.devices, token_shares(job.plan), job.team.tp)
        while self._layout != layout:
            usable = [way for way in transports_for(job.devices) if way.name not in self._broken]
            pool = self._start(job.devices, usable[0])
            try:
                self._join(pool, job)
                self._layout = layout
            except WorkerError as error:
                if len(usable) == 1:
                    raise
                log.warning("Distri: %s failed, so trying the next: %s", usable[0].name, error)
                self._broken.add(usable[0].name)
                self.close()

    def _start(self, devices: tuple[str, ...], transport: Transport) -> Pool:
        """A pool whose first workers are on `devices`. It grows, and keeps idle workers."""
        if self._pool and (
            self._pool.transport != transport or any(map(str.__ne__, self._pool.devices, devices))
        ):
            self.close()
        pool = self._pool = self._pool or Pool(transport)
        if added := range(len(pool.devices), len(devices)):
            names = ", ".join(devices[added.start :])
            log.info("Distri: starting workers on %s, joined by %s", names, transport.name)
            advance = self._host.progress(len(added))
            self._host.make_room(devices[added.start :], _CONTEXT_BYTES)
            host = self._host.describe()
            for rank in added:
                pool.add_worker(devices[rank])
                pool.send(range(rank, rank + 1), "start", device=devices[rank], host=host)
            pool.collect(self._host.check_cancel, advance)
        return pool

    def _join(self, pool: Pool, job: Job) -> None:
        ranks, size = range(len(job.devices)), job.team.world_size
        former, self._ranks, self._layout = self._ranks, ranks, None
        if ranks != former:
            self._forget_model()
            pool.send(former, "close")
        pool.send(former, "leave")
        self._sent.clear()
        meeting = uuid.uuid4().hex
        for rank in ranks:
            pool.send(
                range(rank, rank + 1),
                "join",
                plan=asdict(job.team),
                rank=rank % size,
                store=str(pool.folder / f"{meeting}-{rank // size}"),
                backend=pool.transport.backend,
                threads=max(torch.get_num_threads() // len(ranks), 1),
            )
        pool.collect(timeout=_LINK_TEST_SECONDS)

    def _changed(self, key: tuple[int, int], tensors: list[torch.Tensor]) -> list[Any]:
        """`tensors`, with None for each that the workers have. So conditioning goes once a run."""
        known = self._sent.get(key, [])
        changed = [
            None if index < len(known) and _same(known[index], tensor) else tensor
            for index, tensor in enumerate(tensors)
        ]
        self._sent[key] = [
            known[index] if tensor is None else tensor.clone()
            for index, tensor in enumerate(changed)
        ]
        return changed


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and a.device == b.device and torch.equal(a, b)
