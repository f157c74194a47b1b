"""The one launcher: it starts workers, and joins them over the best transport that works."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

from ...comm.transport import SHARED_MEMORY, Transport, transports_for
from ...hardware.devices import RemoteDevice, machine_of, need_other_workers
from ...hardware.gpus import worker_view
from ...layout import RankLayout
from ...plan import Plan, layout_of, replica_plan
from ..process import threads_for
from ..protocol import Requests, request
from .interface import Host
from .pool import Pool, WorkerError
from .status import Status

LINK_TEST_SECONDS = 90
_CONTEXT_BYTES = 1 << 29  # This is roughly what a CUDA context and its communicators take.

log = logging.getLogger("distri")


class LinkError(WorkerError):
    """The workers have started, and no transport can join them."""


class GroupsKey(NamedTuple):
    """Plans that have the same key can share their process groups."""

    devices: tuple[str, ...]
    layout: RankLayout


def groups_key(plan: Plan, devices: tuple[str, ...]) -> GroupsKey:
    return GroupsKey(devices, layout_of(plan))


class WorkerGroup:
    """Owns the host's `Pool` and its process groups, and replaces either when it has to.

    It lives as long as its session, so it remembers which transports have failed.
    """

    def __init__(self, host: Host, status: Status) -> None:
        self.pool: Pool | None = None
        self.ranks = range(0)  # These are in the plan's groups. The pool may have idle ones beyond.
        self.failed_device: str | None = None  # This device's worker failed in the last pool.
        self.has_joined = False  # True once any two workers have formed a plan's group.
        self._host, self._status = host, status
        self._groups: GroupsKey | None = None
        self._aux_size = 0  # So many ranks are in the auxiliary group.
        # A transport that fails between two machines may still work within one. By the machines,
        # this has the name of each failed transport, and the cause if that is to be told.
        self._failed_transports: dict[frozenset[str], dict[str, str | None]] = {}

    def usable_transports(self, devices: Sequence[str]) -> list[Transport]:
        """The transports that have not been given up for these devices. Workers get the first."""
        return [each for each in transports_for(devices) if not self.has_failed(each, devices)]

    def has_failed(self, transport: Transport, devices: Sequence[str]) -> bool:
        return transport.name in self._failed_transports.get(_machines(devices), ())

    def give_up(
        self, transport: Transport, devices: Sequence[str], cause: str | None = None
    ) -> None:
        """Keep later pools on the machines of these devices from using that transport."""
        self._failed_transports.setdefault(_machines(devices), {})[transport.name] = cause

    def warn_of_failed_transports(self, devices: Sequence[str]) -> None:
        for name, cause in self._failed_transports.get(_machines(devices), {}).items():
            if cause:
                log.warning(
                    "Distri: the cards use a slower way to exchange data until ComfyUI restarts, "
                    "as %s has failed: %s",
                    name,
                    cause,
                )

    def has_groups_for(self, plan: Plan, devices: tuple[str, ...]) -> bool:
        return self._groups == groups_key(plan, devices)

    def ensure_groups(self, plan: Plan, devices: tuple[str, ...]) -> Pool:
        """Return a pool with the plan's groups: a new one, if devices or transport must change."""
        if self.pool and _has_remote(self.pool.devices[len(devices) :]):
            self.close()  # Otherwise a machine that this run does not use could end it by leaving.
        if self.pool and self.has_groups_for(plan, devices):
            return self.pool
        pool = self._connect(devices, partial(self._join, plan, devices))
        self.has_joined |= layout_of(plan).replica_size > 1
        self._groups = groups_key(plan, devices)
        return pool

    def ensure_aux_group(self, devices: tuple[str, ...], joined: bool) -> Pool:
        """Return a pool for auxiliary tasks. The last plan's groups, and so its graphs, stay."""
        return self._connect(devices, partial(self._join_aux, len(devices) if joined else 1))

    def ensure_world(self, devices: tuple[str, ...]) -> Pool:
        """Return a pool whose workers form torch's default group, as under `torchrun`."""
        return self._connect(devices, self._join_world)

    def start_early(self, devices: tuple[str, ...]) -> None:
        """Start workers if there are none, and do not wait for them. The next `collect` does."""
        if self.pool is None and not _has_remote(devices):
            self._add_workers(devices, self.usable_transports(devices)[0])

    def close(self) -> None:
        if self.pool:
            self.pool.close()
            self.failed_device = self.pool.failed.device if self.pool.failed else None
        self.pool, self._groups, self.ranks, self._aux_size = None, None, range(0), 0

    def _connect(self, devices: tuple[str, ...], join: Callable[[Pool], None]) -> Pool:
        """Start workers and `join` them. After a failure, new workers try the next transport."""
        failures = []
        while True:
            usable = self.usable_transports(devices)
            with self._status.doing("starting", len(devices)):
                pool = self._start(devices, usable[0])
                try:
                    join(pool)
                    return pool
                except WorkerError as error:
                    remote = (device for device in devices if isinstance(device, RemoteDevice))
                    if pool.stopped or any(device.peer.lost for device in remote):
                        raise
                    name, reason = pool.transport.name, pool.transport.explain(str(error))
                    failures.append(f"Over {name}: {reason}")
                    if name == usable[-1].name:
                        # Shared memory gets another try next time. The user may have freed the
                        # RAM that it lacked, and it fails at once if not.
                        failed = self._failed_transports.get(_machines(devices), {})
                        failed.pop(SHARED_MEMORY.name, None)
                        lines = ["The workers cannot reach each other.", *failures]
                        raise LinkError("\n".join(lines)) from error
                    self.give_up(pool.transport, devices, reason)
                    self.warn_of_failed_transports(devices)
                    self.close()

    def _start(self, devices: tuple[str, ...], transport: Transport) -> Pool:
        """Return a pool whose first workers are on `devices`, and have finished starting."""
        if self.pool and not _can_serve(self.pool, devices, transport):
            self.close()
        added = self._add_workers(devices, transport)
        assert self.pool
        if added:
            self.pool.collect(self._host.check_cancel, self._host.progress(added))
        return self.pool

    def _add_workers(self, devices: tuple[str, ...], transport: Transport) -> int:
        """Start the workers that the pool lacks, all at once, and return how many those are."""
        pool = self.pool = self.pool or Pool(transport)
        ranks = range(len(pool.devices), len(devices))
        if not ranks:
            return 0
        new_devices = devices[ranks.start :]
        names = ", ".join(new_devices)
        log.info("Distri: starting workers on %s, joined by %s", names, pool.transport.name)
        self._host.free_memory(new_devices, _CONTEXT_BYTES)
        host = self._host.describe()
        for rank in ranks:
            pool.add_worker(devices[rank])
            device = worker_view(devices[rank])[0]
            pool.send({rank: request(Requests.start, device=device, host=host)})
        return len(ranks)

    def _join(self, plan: Plan, devices: tuple[str, ...], pool: Pool) -> None:
        """Each replica is a world of its own, so that none can wait for an idle one."""
        layout, joins = layout_of(plan), {}
        for replica in range(layout.replicas):
            ranks = layout.replica_ranks(replica)
            members = [devices[rank] for rank in ranks]
            rendezvous = pool.new_rendezvous(members) if len(members) > 1 else None
            for rank_in_group, rank in enumerate(ranks):
                joins[rank] = request(
                    Requests.join,
                    plan=asdict(replica_plan(plan)),
                    rank=rank_in_group,
                    rendezvous=rendezvous,
                    backend=pool.transport.backend,
                    cpu_backend=pool.transport.cpu_backend,
                    threads=local_threads(devices),
                )
        former, self.ranks, self._groups = self.ranks, range(len(devices)), None
        pool.send(dict.fromkeys(former, request(Requests.leave)))
        pool.ask(joins, self._host.check_cancel, timeout=LINK_TEST_SECONDS)

    def _join_aux(self, size: int, pool: Pool) -> None:
        if size in (1, self._aux_size):
            return
        rendezvous, backend = pool.new_rendezvous(pool.devices[:size]), pool.transport.backend
        joins = {
            rank: request(
                Requests.join_aux, rendezvous=rendezvous, backend=backend, rank=rank, size=size
            )
            for rank in range(size)
        }
        former, self._aux_size = range(self._aux_size), size
        pool.send(dict.fromkeys(former, request(Requests.leave_aux)))
        pool.ask(joins, self._host.check_cancel, timeout=LINK_TEST_SECONDS)

    def _join_world(self, pool: Pool) -> None:
        size, rendezvous = len(pool.devices), pool.new_rendezvous(pool.devices)
        joins = {
            rank: request(
                Requests.join_world,
                rendezvous=rendezvous,
                backend=pool.transport.backend,
                rank=rank,
                size=size,
                threads=local_threads(pool.devices),
            )
            for rank in range(size)
        }
        pool.ask(joins, self._host.check_cancel, timeout=LINK_TEST_SECONDS)


def local_threads(devices: Sequence[str]) -> int:
    """The CPU threads of each worker on this machine. Another machine's agent counts its own."""
    return threads_for(sum(not machine_of(device) for device in devices))


def _can_serve(pool: Pool, devices: tuple[str, ...], transport: Transport) -> bool:
    if need_other_workers(pool.devices, devices):
        return False
    if pool.transport == transport:
        return True
    # A lone worker uses no transport, and one that reaches other machines works within this one.
    return not _has_remote(devices) and (len(devices) == 1 or _has_remote(pool.devices))


def _machines(devices: Sequence[str]) -> frozenset[str]:
    return frozenset(map(machine_of, devices))


def _has_remote(devices: Sequence[str]) -> bool:
    return any(map(machine_of, devices))
