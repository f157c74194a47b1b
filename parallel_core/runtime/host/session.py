"""The host's view of its workers. It brings them to the state that a call needs, and no further."""

import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from ...env import hang_timeout
from ...hardware.devices import is_cpu
from ...hardware.memory import available_ram
from ...layers.model_patches import PatchRejected
from ...planning.memory import MemoryNeed
from ..input_cache import InputCache, residual_key
from ..job import Call, Host, Job
from ..process import threads_for
from .placement import WeightPlacement
from .pool import CaptureError, Pool, WorkerError
from .status import Status
from .summary import log_run
from .worker_group import WorkerGroup, local_count

log = logging.getLogger("distri")


class Session:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._lock = threading.RLock()
        self.status = Status()
        self.worker_group = WorkerGroup(host, self.status)
        self._placements: dict[Hashable, WeightPlacement] = {}  # by model, the latest last
        # By model and plan: the bytes that the last run wanted, and the least that have failed.
        self._wanted: dict[Hashable, float] = {}
        self._too_much: dict[Hashable, float] = {}
        self._capture_broke = False  # in any worker so far, so that no later one tries again
        self._image_tokens: dict[Hashable, int] = {}  # as workers have counted, by `residual_key`
        self._outbox = InputCache()
        self.job: Job | None = None  # of the run in progress
        self._in_call = False  # after a cancel too, until its answers are in
        self.was_stopped = False  # by the user, since the last run or errand began
        self.reports: list[dict[str, Any]] = []  # by rank, of the last run
        self.worker_seconds = 0.0  # that the slowest rank spent on the last call
        self.rounds = 0  # of calls since `prepare`; two teams that work at once take one

    @property
    def pids(self) -> list[int]:
        return self._pool.pids if self._pool else []

    @property
    def devices(self) -> tuple[str, ...]:
        """Of the workers that there are."""
        return tuple(self._pool.devices) if self._pool and self._pool.healthy else ()

    @property
    def memory(self) -> dict[int, dict[str, int]]:
        """By rank, as last reported."""
        return self._placement.memory if self._placement else {}

    @property
    def _pool(self) -> Pool | None:
        return self.worker_group.pool

    @property
    def _placement(self) -> WeightPlacement | None:
        return next(reversed([*self._placements.values()]), None)

    def held_bytes(self, model_id: Hashable, device: str) -> int:
        """What workers hold on `device` for this model."""
        placement = self._placements.get(model_id)
        return placement.held_bytes(device) if placement else 0

    def held_on(self, device: str) -> int:
        """What workers hold on `device` for all models. Any thread may ask."""
        return sum(placement.held_bytes(device) for placement in list(self._placements.values()))

    def lies_beyond(self, model_id: Hashable, device: str) -> bool:
        """Whether workers hold some of this model on another device."""
        return any(self.held_bytes(model_id, other) for other in self.devices if other != device)

    def spare_bytes(self) -> float:
        return self._placement.spare_bytes() if self._placement else math.inf

    def room_to_keep(self) -> float:
        """What each worker has for buffers that last through a run."""
        on_cpu = self._pool and is_cpu(self._pool.devices[0])
        return min(
            self.spare_bytes(),
            available_ram() / len(self.worker_group.ranks) if on_cpu else math.inf,
        )

    def start_early(self, devices: tuple[str, ...]) -> None:
        """Have workers start in the background, if there are none."""
        with self._asking():
            self.worker_group.start_early(devices)

    def prepare(self, job: Job, need: MemoryNeed) -> None:
        """Begin a run: start, join and load as far as needed."""
        hang_timeout()  # a bad setting is refused before any worker is asked
        self._wanted[job.model_id, job.plan] = need.preferred_bytes
        if self._is_short_of_memory(job):
            need = replace(need, min_bytes=2 * need.min_bytes)  # the estimate was too low
        with self._asking(), self.status.doing("loading", len(job.devices)):
            self.was_stopped = False
            self._bring_up(job, need)
            self.rounds, self._outbox = 0, InputCache()

    def call(self, parts: Mapping[int, Call]) -> dict[int, Any]:
        """Give each team its part of one job. Returns each one's result, or its `PatchRejected`."""
        first, *others = parts.values()
        job, size = first.job, first.job.team.world_size
        with self._asking():
            if self.job and self._pool:
                self._pool.check_alive()  # or a run would go on with new workers, and no word
            self._bring_up(job, None)
            self.rounds += 1
            assert self._pool
            common = {
                "eager_because": self._eager_because(job),
                # Halves of one batch skip together or not at all, as they would on one device.
                "one_batch": any(other.step_info == first.step_info for other in others),
            }
            for team, call in parts.items():
                tokens = self._image_tokens.get(residual_key(call))
                for ranks, arguments in self._outbox.requests(team, call, tokens):
                    self._pool.send(ranks, "call", **arguments, **common)
            try:
                self._in_call = True
                answers = self._pool.collect(self._host.check_cancel)
                self._in_call = False
            except CaptureError:
                self._capture_broke = True
                raise
            except torch.cuda.OutOfMemoryError:
                kind = (job.model_id, job.plan)
                self._too_much[kind] = min(
                    self._wanted.get(kind, 0), self._too_much.get(kind, math.inf)
                )
                raise
            self._time(answers)
            for team, call in parts.items():
                counted = answers[team * size][2]["image_tokens"]
                if counted and (key := residual_key(call)):
                    self._image_tokens[key] = counted
            paces = [pace for *_, pace in answers.values()]
            self.status.note_call(first.step_info.step, paces, self._pool.transport.backend)
        results = {team: answers[team * size][0] for team in parts}
        return results | {
            r // size: PatchRejected(why) for r, (_, why, _) in answers.items() if why
        }

    def finish(self) -> None:
        """End a run. It waits for nothing after a failure or a cancel."""
        with self._asking():
            self.status.end()
            if self.job is None:
                return
            job, self.job, self.reports, self._outbox = self.job, None, [], InputCache()
            if not self._pool or not self._pool.healthy or self._pool.busy:
                return
            self._pool.send(self.worker_group.ranks, "finish", model=job.model_id)
            self.reports = [report for _, report in sorted(self._pool.collect().items())]
            self.memory.update(enumerate(report["memory"] for report in self.reports))
            log_run(job, self.reports)

    @contextmanager
    def apart(
        self,
        devices: Sequence[str],
        activity: str,
        joined: bool = True,
        needs: Sequence[float] = (),
    ) -> Iterator[Callable[..., list[Any]]]:
        """For an errand between runs, with each rank's `needs` in bytes, if they can be had.

        It gives a function that has each worker run a method of `AuxTasks`.
        """
        ranks = range(len(devices))

        def ask(method: str, /, **arguments: Any) -> list[Any]:
            setting = {"joined": has_met, "threads": threads_for(local_count(devices))}
            pool.send(ranks, "errand", name=method, arguments=arguments, **setting)
            return [answer for _, answer in sorted(pool.collect(self._host.check_cancel).items())]

        with self._asking(), self.status.doing(activity, len(devices)):
            self.was_stopped = False
            self._settle(self._host.check_cancel)
            pool, has_met = self.worker_group.arrange_apart(tuple(devices), joined=False), False
            self._forget_the_dead()
            if needs and not is_cpu(devices[0]):  # first, as a communicator takes memory too
                self._make_room(devices, needs, lambda: [free for free, _ in ask("room")])
            if joined and len(ranks) > 1:
                pool, has_met = self.worker_group.arrange_apart(tuple(devices), joined=True), True
            yield ask

    def _make_room(
        self, devices: Sequence[str], needs: Sequence[float], free: Callable[[], list[int]]
    ) -> None:
        wanted: Counter[str] = Counter()
        for device, nbytes in zip(devices, needs, strict=True):
            wanted[device] += int(nbytes)
        for device, nbytes in wanted.items():
            self._host.make_room([device], nbytes)
        for placement in self._placements.values():  # all graphs go before any weights do
            if any(room < wanted[d] for d, room in zip(devices, free(), strict=True)):
                placement.trim()
        for placement in self._placements.values():
            for device, room in dict(zip(devices, free(), strict=True)).items():
                if room < wanted[device]:
                    placement.give_way(device, wanted[device] - room)

    def snapshot(self) -> dict[str, Any]:
        """From any thread."""
        held: Counter[int] = Counter()
        for placement in list(self._placements.values()):
            held.update({rank: used["held"] for rank, used in list(placement.memory.items())})
        return self.status.snapshot(self._pool, held)

    def stop(self) -> None:
        """From any thread. A run in progress fails, and the next starts new workers."""
        if pool := self._pool:
            self.was_stopped = True
            pool.stop()
            with self._lock:
                if self._pool is pool and self.job is None:  # a run must find them gone
                    self.close()

    def give_way(self, model_id: Hashable, device: str, nbytes: float) -> None:
        """Free `nbytes` on one device. The next run places again only what had to go."""
        self._tell(model_id, lambda placement: placement.give_way(device, nbytes))

    def release(self, model_id: Hashable) -> None:
        """Free the devices. The next call places the weights again."""
        self._tell(model_id, WeightPlacement.release)

    def discard(self, model_id: Hashable) -> None:
        """For the finalizer of a model, which may run on any thread, at any moment."""
        if model_id in self._placements:
            threading.Thread(target=self._discard, args=(model_id,), daemon=True).start()

    def close(self) -> None:
        self.worker_group.close()
        self._forget_the_dead()

    @contextmanager
    def _asking(self) -> Iterator[None]:
        with self._lock, self.status.noting_errors():
            try:
                yield
            finally:
                if self._pool and self._pool.closed:
                    self.worker_group.close()
                self._forget_the_dead()

    def _forget_the_dead(self) -> None:
        """Streamed weights go with the workers that they were for."""
        for model_id, placement in list(self._placements.items()):
            if placement.is_lost:
                self._placements.pop(model_id).close()
                self._outbox = InputCache()

    def _tell(self, model_id: Hashable, request: Callable[[WeightPlacement], None]) -> None:
        """For requests from outside a run, which have no node to show an error in."""
        with suppress(WorkerError), self._asking():
            if model_id in self._placements:
                self._settle(self._give_up_on_cancel)
            if model_id in self._placements:
                request(self._placements[model_id])

    def _give_up_on_cancel(self) -> None:
        """The host waits for memory here, and ending the workers frees it too."""
        if self._pool and self._host.is_cancelled():
            self._pool.close()
            raise WorkerError("the workers were stopped, as their memory was needed")

    def _time(self, answers: Mapping[int, Any]) -> None:
        self.worker_seconds = max(pace["seconds"] for *_, pace in answers.values())
        if self._pool and not is_cpu(self._pool.devices[0]):
            # A graph shows no progress, but it has run eagerly before.
            self._pool.grace = max(self._pool.grace, 2 * self.worker_seconds)

    def _discard(self, model_id: Hashable) -> None:
        with self._lock:
            if placement := self._placements.pop(model_id, None):
                placement.close()

    def _bring_up(self, job: Job, need: MemoryNeed | None) -> None:
        self._settle(self._host.check_cancel)
        if need is None and self.job and not self.worker_group.has_met_for(job):
            raise ValueError(
                "Two models take turns in this run, and their workers differ. Give both the same "
                "Set nodes, or the second one none."
            )
        pool = self.worker_group.arrange(job)
        self._forget_the_dead()
        # Within a run each model keeps its graphs and state, as a guider may alternate them.
        for other in self._placements.values():
            if need and other.model_id != job.model_id:
                other.trim()
        placement = self._placements.pop(job.model_id, None)
        if placement and not placement.serves(job):
            placement.close()
            placement = None
        rivals = list(self._placements.values())
        placement = placement or WeightPlacement(self._host, pool, job)
        self._placements[job.model_id] = placement
        pool.collect(self._host.check_cancel)  # a placement does not wait as it closes
        placement.load(job, need, rivals)
        self.job = job

    def _eager_because(self, job: Job) -> str | None:
        if self._capture_broke:
            return "a capture failed in an earlier run"
        return "an earlier run was short of memory" if self._is_short_of_memory(job) else None

    def _is_short_of_memory(self, job: Job) -> bool:
        """Whether a run as large has run out of it."""
        kind = (job.model_id, job.plan)
        return self._wanted.get(kind, 0) >= self._too_much.get(kind, math.inf)

    def _settle(self, check_cancel: Callable[[], None] = lambda: None) -> None:
        """Wait out a cancelled run or an early start. What went wrong there is not our error."""
        if self._pool and self._pool.busy:
            try:
                answers = self._pool.collect(check_cancel)
                if self._in_call and (timed := {r: a for r, a in answers.items() if a}):
                    self._time(timed)
            except (WorkerError, torch.cuda.OutOfMemoryError) as error:
                log.warning("Distri: before this run: %s", error)
        self._in_call = False
        if self._pool and not self._pool.healthy:
            self.close()
