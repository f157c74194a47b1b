"""Starts workers on a job's devices, and has them meet over the best transport that works."""

import logging
import uuid
from collections.abc import Hashable
from dataclasses import asdict

import torch

from ..comm.transport import Transport, transports_for
from ..plan import token_shares
from .job import Host, Job
from .pool import Pool, WorkerError

_LINK_TEST_SECONDS = 90
_CONTEXT_BYTES = 1 << 29  # roughly a process's CUDA context and communicators

log = logging.getLogger("distri")


class Crew:
    def __init__(self, host: Host) -> None:
        self.pool: Pool | None = None
        self.ranks = range(0)  # that have met. The pool keeps idle workers beyond them
        self._host = host
        self._layout: Hashable = None
        self._broken: set[str] = set()  # transports that failed their test on this machine

    def has_met_for(self, job: Job) -> bool:
        return self._layout == _layout_of(job)

    def arrange(self, job: Job) -> Pool:
        """The pool is another one than before if its devices or its transport had to change."""
        while not (self.pool and self.has_met_for(job)):
            usable = [way for way in transports_for(job.devices) if way.name not in self._broken]
            pool = self._start(job.devices, usable[0])
            try:
                self._join(pool, job)
                self._layout = _layout_of(job)
            except WorkerError as error:
                if len(usable) == 1:
                    raise
                log.warning("Distri: %s failed, so trying the next: %s", usable[0].name, error)
                self._broken.add(usable[0].name)
                self.close()
        return self.pool

    def close(self) -> None:
        if self.pool:
            self.pool.close()
        self.pool, self._layout, self.ranks = None, None, range(0)

    def _start(self, devices: tuple[str, ...], transport: Transport) -> Pool:
        """A pool whose first workers are on `devices`."""
        if self.pool and (
            self.pool.transport != transport or any(map(str.__ne__, self.pool.devices, devices))
        ):
            self.close()
        pool = self.pool = self.pool or Pool(transport)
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
        former, self.ranks, self._layout = self.ranks, ranks, None
        pool.send(former, "leave")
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
        pool.collect(self._host.check_cancel, at_most=_LINK_TEST_SECONDS)


def _layout_of(job: Job) -> Hashable:
    return (job.devices, token_shares(job.plan), job.plan.tp)
