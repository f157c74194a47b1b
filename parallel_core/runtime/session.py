"""The host's view of its workers. It brings them to the state that a call needs, and no further."""

import logging
import threading
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import torch

from .. import nested
from ..comm.transport import Transport, transports_for
from ..layers.branches import Place
from ..memory import available_ram
from ..nested import Inputs
from ..plan import Plan, describe, token_shares
from ..weights.patches import Patches, in_batches
from ..weights.source import Source
from .pool import Pool, WorkerError

_LINK_TEST_SECONDS = 90
_DRAIN_SECONDS = 10  # that a request for memory waits for a cancelled call
_CONTEXT_BYTES = 1 << 29  # roughly a process's CUDA context and communicators
_INPUT_SLOTS = 8

log = logging.getLogger("distri")


class Host(Protocol):
    """What the workers need from the program that they serve."""

    def describe(self) -> dict[str, Any]:
        """The arguments of `imitate_host`."""

    def check_cancel(self) -> None:
        """Raise if the user has cancelled."""

    def progress(self, total: int) -> Callable[[], None]:
        """Show a bar, and return the function that advances it."""

    def make_room(self, devices: Sequence[str], nbytes: int) -> None:
        """Free `nbytes` for each of `devices` that is the host's own."""


@dataclass(frozen=True)
class Job:
    model_id: Hashable
    source: Source
    patches_id: Hashable
    patches: Patches
    plan: Plan
    devices: tuple[str, ...]

    @property
    def team(self) -> Plan:
        """The plan of the ranks that share a half of the batch."""
        return replace(self.plan, cfg=1)


@dataclass
class _State:
    """What the running workers have been told. It goes when they do."""

    layout: Hashable = None
    ranks: range = range(0)
    model_id: Hashable = None
    patches_id: Hashable = None  # None while the weights are not on the devices
    last_need: Hashable = None
    tp: int = 1  # that the model was opened for
    weight_bytes: int = 0  # of the largest share


class Session:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._lock = threading.RLock()
        self._pool: Pool | None = None
        self._state = _State()
        self._broken: set[str] = set()  # transports that failed their test on this machine
        self._short_of_memory: set[Hashable] = set()  # jobs to run without graphs from now on
        self._sent: dict[tuple[int, int], list[torch.Tensor]] = {}  # by team and slot
        self._slots: dict[Hashable, int] = {}
        self._job: Job | None = None  # of the run in progress
        self.memory: dict[int, dict[str, int]] = {}  # by rank, as last reported
        self.reports: list[dict[str, Any]] = []  # by rank, of the last run
        self.worker_seconds = 0.0  # that the slowest rank spent on the last call
        self.rounds = 0  # of calls since `prepare`; two teams that work at once take one

    @property
    def pids(self) -> list[int]:
        return self._pool.pids if self._pool else []

    def held_bytes(self, model_id: Hashable, device: str) -> int:
        """What workers hold on `device` for this model."""
        if not self._holds(model_id):
            return 0
        assert self._pool
        devices = self._pool.devices
        return sum(used["held"] for rank, used in self.memory.items() if devices[rank] == device)

    def spare_bytes(self) -> float:
        """What the fullest GPU has for activations. CPU workers are not limited."""
        weights = self._state.weight_bytes
        spare = [used["free"] + used["held"] for used in self.memory.values() if "free" in used]
        return min(spare, default=float("inf")) - weights

    def room_to_keep(self) -> float:
        """What each worker has for buffers that last through a run."""
        on_cpu = self._pool and self._pool.devices[0] == "cpu"
        return available_ram() / len(self._state.ranks) if on_cpu else self.spare_bytes()

    def prepare(self, job: Job, working_bytes: int = 0) -> None:
        """Start, join and load as far as needed. A rank's calls will take `working_bytes`."""
        with self._lock:
            self._settle(self._host.check_cancel)
            self._arrange(job)
            self._load(job, working_bytes)
            self._job, self.rounds = job, 0

    def call(self, job: Job, parts: Mapping[int, tuple[Inputs, Place]]) -> dict[int, Any]:
        """Give each team its part, and return its result. A team without one is not disturbed."""
        with self._lock:
            rounds = self.rounds
            self.prepare(job)
            self.rounds = rounds + 1
            assert self._pool
            size, plan = job.team.world_size, asdict(job.team)
            for team, (inputs, place) in parts.items():
                slot = self._slots.setdefault(place.branch, len(self._slots) % _INPUT_SLOTS)
                self._pool.send(
                    range(team * size, (team + 1) * size),
                    "call",
                    plan=plan,
                    short_of_memory=(job.model_id, job.plan) in self._short_of_memory,
                    place=tuple(place),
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
            self.memory = dict(enumerate(report["memory"] for report in self.reports))
            _log_run(job, self.reports)

    def trim(self, model_id: Hashable) -> None:
        """Free graphs, stale buffers and caches, and keep the weights."""
        with self._lock, suppress(WorkerError):
            if self._holds(model_id):
                self._settle()
                self.memory = self._ask("trim")

    def release(self, model_id: Hashable) -> None:
        """Free the devices. The next call places the weights again."""
        with self._lock, suppress(WorkerError):
            if self._holds(model_id):
                self._settle()
                self._state.patches_id, self.memory = None, {}
                self._ask("release")

    def discard(self, model_id: Hashable) -> None:
        """For the finalizer of a model, which may run on any thread, at any moment."""
        if self._holds(model_id):
            threading.Thread(target=self._discard, args=(model_id,), daemon=True).start()

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool, self._state, self.memory = None, _State(), {}
        self._sent.clear()

    def _discard(self, model_id: Hashable) -> None:
        with self._lock, suppress(WorkerError):
            if self._holds(model_id):
                assert self._pool
                self._forget_model()
                self._pool.send(self._state.ranks, "close")

    def _forget_model(self) -> None:
        self._state.model_id, self._state.patches_id, self.memory = None, None, {}

    def _holds(self, model_id: Hashable) -> bool:
        return self._pool is not None and not self._pool.closed and self._state.model_id == model_id

    def _ask(self, method: str, **arguments: Any) -> dict[int, Any]:
        if self._pool is None:
            return {}
        self._pool.send(self._state.ranks, method, **arguments)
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
        while self._state.layout != layout:
            usable = [way for way in transports_for(job.devices) if way.name not in self._broken]
            pool = self._start(job.devices, usable[0])
            try:
                self._join(pool, job)
                self._state.layout = layout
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
        ranks, size, state = range(len(job.devices)), job.team.world_size, self._state
        former, state.ranks, state.layout = state.ranks, ranks, None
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

    def _load(self, job: Job, working_bytes: int) -> None:
        state, pool, host = self._state, self._pool, self._host
        assert pool
        opened = (state.model_id, state.tp) == (job.model_id, job.plan.tp)
        placed = opened and state.patches_id == job.patches_id
        if placed and not working_bytes:
            return
        advance = (lambda: None) if placed else host.progress(2 * len(state.ranks))
        if not opened:
            self._forget_model()
            pool.send(state.ranks, "open", source=asdict(job.source), plan=asdict(job.team))
            state.weight_bytes = max(pool.collect(host.check_cancel, advance).values())
            state.model_id, state.tp = job.model_id, job.plan.tp
            name, size = Path(job.source.path).name, state.weight_bytes / 1e6
            log.info("Distri: opened %s, up to %.0f MB of weights for each worker", name, size)
        # What a rank holds beyond its weights serves only runs like the one that it came from.
        usable = state.weight_bytes if self.memory else 0
        if placed and state.last_need == (job.plan, working_bytes):
            usable = min((used["held"] for used in self.memory.values()), default=0)
        host.make_room(job.devices, max(state.weight_bytes + working_bytes - usable, 0))
        state.last_need = (job.plan, working_bytes)
        if not placed:
            state.patches_id = None
            pool.send(state.ranks, "place", patched_keys=list(job.patches))
            pool.collect(host.check_cancel, advance)
            for batch in in_batches(job.patches):
                pool.send(state.ranks, "patch", patches=batch)
                pool.collect(host.check_cancel)
            state.patches_id = job.patches_id
        self.memory = self._ask("memory")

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


def _log_run(job: Job, reports: list[dict[str, Any]]) -> None:
    first = reports[0]
    if "exact" not in first:
        return
    path = f"{first['replayed']} replayed as CUDA graphs"
    if first["eager_because"]:
        path = f"eager, because {first['eager_because']}"
    idle = sum(report.get("exact", 0) + report.get("stale", 0) == 0 for report in reports)
    log.info(
        "Distri: %s on %s: %d exact and %d stale calls; %s%s",
        describe(job.plan),
        ", ".join(job.devices),
        first["exact"],
        first["stale"],
        path,
        f"; {idle} of the workers idled, as there was only one prompt" if idle else "",
    )
