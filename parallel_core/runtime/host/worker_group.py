"""Starts workers on a job's devices, and has them meet over the best transport that works."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict
from functools import partial

from ...comm.transport import SHARED_MEMORY, Transport, transports_for
from ...hardware.devices import RemoteDevice, machine_of, need_other_workers
from ...hardware.gpus import worker_view
from ...plan import Plan, token_shares
from ..job import Host, Job
from ..process import threads_for
from .pool import Pool, WorkerError
from .status import Status

LINK_TEST_SECONDS = 90
_CONTEXT_BYTES = 1 << 29  # roughly a process's CUDA context and communicators

log = logging.getLogger("distri")


class WorkerGroup:
    def __init__(self, host: Host, status: Status) -> None:
        self.pool: Pool | None = None
        self.ranks = range(0)  # that have met. The pool keeps idle workers beyond them
        self._host, self._status = host, status
        self.failed_device: str | None = None  # the device whose worker ended the last pool
        self.has_joined = False  # any two workers so far
        self._apart = 0  # ranks that have also met outside any plan
        self._layout: Hashable = None
        # The transports that have failed, each with the machines concerned.
        self.broken: set[tuple[str, frozenset[str]]] = set()

    def has_met_for(self, job: Job) -> bool:
        return self._layout == groups_key(job.plan, job.devices)

    def arrange(self, job: Job) -> Pool:
        """The pool is another one than before if its devices or its transport had to change."""
        if self.pool and _is_far(self.pool.devices[len(job.devices) :]):
            self.close()  # or a machine that this run does not use could end it by leaving
        if self.pool and self.has_met_for(job):
            return self.pool
        pool = self._meet(job.devices, partial(self._join, job))
        self.has_joined |= job.team.world_size > 1
        self._layout = groups_key(job.plan, job.devices)
        return pool

    def arrange_apart(self, devices: tuple[str, ...], joined: bool) -> Pool:
        """For work between runs. The groups of the last plan, and so its graphs, stay."""
        return self._meet(devices, partial(self._join_apart, len(devices) if joined else 1))

    def start_early(self, devices: tuple[str, ...]) -> None:
        """It waits for nothing. The next `collect` does."""
        if self.pool is None and not _is_far(devices):
            self._launch(devices, self._usable(devices))

    def give_up(self, transport: Transport, devices: tuple[str, ...]) -> None:
        """No later pool for the machines of these devices uses it."""
        self.broken.add((transport.name, frozenset(map(machine_of, devices))))

    def close(self) -> None:
        if self.pool:
            self.pool.close()
            self.failed_device = self.pool.failed_device
        self.pool, self._layout, self.ranks, self._apart = None, None, range(0), 0

    def _meet(self, devices: tuple[str, ...], join: Callable[[Pool], None]) -> Pool:
        machines, failures = frozenset(map(machine_of, devices)), []
        while True:
            usable = self._usable(devices)
            with self._status.doing("starting", len(devices)):
                pool = self._start(devices, usable)
                try:
                    join(pool)
                    return pool
                except WorkerError as error:
                    if pool.stopped or any(
                        d.peer.lost for d in devices if isinstance(d, RemoteDevice)
                    ):
                        raise
                    name, reason = pool.transport.name, pool.transport.explain(str(error))
                    failures.append(f"Over {name}: {reason}")
                    if name == usable[-1].name:
                        # The user may free the memory that it lacked, and it fails in no time.
                        self.broken.discard((SHARED_MEMORY.name, machines))
                        lines = ["The workers cannot reach each other.", *failures]
                        raise WorkerError("\n".join(lines)) from error
                    log.warning("Distri: %s failed, so trying the next: %s", name, reason)
                    self.give_up(pool.transport, devices)
                    self.close()

    def _start(self, devices: tuple[str, ...], usable: list[Transport]) -> Pool:
        """A pool whose first workers are on `devices`."""
        if pool := self.pool:
            # One that also reaches other machines serves this machine's errands as well.
            is_local, reaches_others = not _is_far(devices), _is_far(pool.devices)
            serves = pool.transport == usable[0] or (
                is_local and (reaches_others or len(devices) == 1)
            )
            if not serves or need_other_workers(pool.devices, devices):
                self.close()
        added = self._launch(devices, usable)
        assert self.pool
        if added:
            self.pool.collect(self._host.check_cancel, self._host.progress(added))
        return self.pool

    def _launch(self, devices: tuple[str, ...], usable: list[Transport]) -> int:
        """Returns how many workers it has added. They all start at once."""
        pool = self.pool = self.pool or Pool(usable[0])
        if added := range(len(pool.devices), len(devices)):
            names = ", ".join(devices[added.start :])
            log.info("Distri: starting workers on %s, joined by %s", names, pool.transport.name)
            self._host.make_room(devices[added.start :], _CONTEXT_BYTES)
            host = self._host.describe()
            for rank in added:
                pool.add_worker(devices[rank])
                device = worker_view(devices[rank])[0]
                pool.send(range(rank, rank + 1), "start", device=device, host=host)
        return len(added)

    def _usable(self, devices: tuple[str, ...]) -> list[Transport]:
        machines = frozenset(map(machine_of, devices))
        return [way for way in transports_for(devices) if (way.name, machines) not in self.broken]

    def _join(self, job: Job, pool: Pool) -> None:
        ranks, size = range(len(job.devices)), job.team.world_size
        meetings = [pool.meeting(job.devices[start : start + size]) for start in ranks[::size]]
        former, self.ranks, self._layout = self.ranks, ranks, None
        pool.send(former, "leave")
        for rank in ranks:
            pool.send(
                range(rank, rank + 1),
                "join",
                plan=asdict(job.team),
                rank=rank % size,
                store=meetings[rank // size],
                backend=pool.transport.backend,
                cpu_backend=pool.transport.cpu_backend,
                threads=threads_for(local_count(job.devices)),
            )
        pool.collect(self._host.check_cancel, at_most=LINK_TEST_SECONDS)

    def _join_apart(self, size: int, pool: Pool) -> None:
        if size in (1, self._apart):
            return
        store, backend = pool.meeting(pool.devices[:size]), pool.transport.backend
        former, self._apart = range(self._apart), 0
        pool.send(former, "leave_apart")
        for rank in range(size):
            where = {"store": store, "backend": backend, "rank": rank, "size": size}
            pool.send(range(rank, rank + 1), "join_apart", **where)
        self._apart = size
        pool.collect(self._host.check_cancel, at_most=LINK_TEST_SECONDS)


def _is_far(devices: Sequence[str]) -> bool:
    return any(map(machine_of, devices))


def local_count(devices: Sequence[str]) -> int:
    return sum(not machine_of(device) for device in devices)


def groups_key(plan: Plan, devices: tuple[str, ...]) -> Hashable:
    """Plans with the same one share their process groups."""
    return (devices, token_shares(plan), plan.tp)
