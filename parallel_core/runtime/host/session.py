"""The host's interface to its workers: `prepare`, a `call` for each forward, then `finish`."""

import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import TypeVar

import torch

from ...comfyui.on_demand import ON_DEMAND_BYTES
from ...env import hang_timeout
from ...hardware.devices import is_cpu
from ...hardware.memory import available_ram
from ...layers.branch_state import StepInfo
from ...layers.model_patches import PatchRejected
from ...plan import layout_of, splits_image
from ...planning.memory import MIN_ACTIVATIONS_ON_A_GPU, MemoryNeed
from ..input_cache import InputEncoder, residual_key
from ..job import Call, Job
from ..payloads import CallResult, MemoryUse, MethodCall, ModelId, RunReport
from ..protocol import Request, Requests, request
from .auxiliary import AuxWorkers
from .interface import Host
from .past_failures import PastFailures
from .placement import WeightPlacement
from .pool import CaptureError, Pool, WorkerError
from .run_record import RunRecord
from .status import Status
from .status_keys import PromptStatus, Snapshot
from .summary import log_run
from .unplaced_model import UnplacedModel
from .worker_group import WorkerGroup

_Result = TypeVar("_Result")

log = logging.getLogger("distri")


@dataclass
class _RunInWorkers:
    """The session's mirror of what the workers hold for the run in progress. `finish` drops it."""

    job: Job  # If a guider alternates two models, this is the job of the last call.
    record: RunRecord | None
    inputs: InputEncoder = field(default_factory=InputEncoder)


class Session:
    """Keeps the workers in the state that the next call needs, and sends only what differs.

    A host has one session for as long as it runs, which all its models share. The workers, their
    process groups and the placed weights outlast a run. Unless a method says that any thread may
    call it, it is for the thread that executes prompts.
    """

    def __init__(self, host: Host) -> None:
        self.status = Status()
        self.worker_group = WorkerGroup(host, self.status)
        self.was_stopped = False  # The user has stopped the workers since the last work began.
        # The next three describe the last run, for benchmarks and tests.
        self.reports: list[RunReport] = []  # There is one for each rank.
        self.worker_seconds = 0.0  # The slowest rank spent this on the last call.
        self.rounds = 0  # This counts the round trips since `prepare`.
        self._host = host
        self._lock = threading.RLock()
        self._placements: dict[ModelId, WeightPlacement] = {}  # The most recently used is last.
        self._failures = PastFailures()
        self._image_tokens: dict[Hashable, int] = {}  # The keys are those of `residual_key`.
        self._run: _RunInWorkers | None = None
        self._unplaced: UnplacedModel | None = None
        self._has_open_call = False  # After a cancel, this holds until the answers are in.

    # What the workers hold.

    @property
    def job(self) -> Job | None:
        """The job of the run in progress. A node that never cleans up leaves an earlier run's."""
        return self._run.job if self._run and self._run.record is self.status.open_run else None

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._pool.workers] if self._pool else []

    @property
    def devices(self) -> tuple[str, ...]:
        """The devices of the workers that are running, by rank."""
        return tuple(self._pool.devices) if self._pool and self._pool.healthy else ()

    @property
    def memory(self) -> dict[int, MemoryUse]:
        """What each rank last reported for the most recently used model."""
        return self._placement.memory if self._placement else {}

    def held_bytes(self, model_id: ModelId, device: str) -> int:
        """What workers hold on `device` for this model."""
        placement = self._placements.get(model_id)
        return placement.held_bytes(device) if placement else 0

    def held_on(self, device: str) -> int:
        """What workers hold on `device` for all models. Any thread may ask."""
        return sum(placement.held_bytes(device) for placement in list(self._placements.values()))

    def holds_on_other_devices(self, model_id: ModelId, device: str) -> bool:
        return any(self.held_bytes(model_id, other) for other in self.devices if other != device)

    def is_loaded_for(self, job: Job) -> bool:
        """Whether the workers could run `job` without joining anew or moving a weight."""
        placement = self._placements.get(job.model_id)
        if not (placement and self.worker_group.has_groups_for(job.plan, job.devices)):
            return False
        return placement.serves(job) and placement.is_loaded_for(job)

    def spare_bytes(self) -> float:
        """What the fullest device has beside the weights of the most recently used model."""
        return self._placement.spare_bytes() if self._placement else math.inf

    def free_bytes_for_state(self) -> float:
        """What each worker has for the stale buffers and caches that last through a run."""
        if self._pool and is_cpu(self._pool.devices[0]):
            return min(self.spare_bytes(), available_ram() / len(self.worker_group.ranks))
        return self.spare_bytes()

    def snapshot(self, last_prompt: PromptStatus | None = None) -> Snapshot:
        """The body of the status route. Any thread may ask, and none waits for a worker."""
        held: Counter[int] = Counter()
        for placement in list(self._placements.values()):
            held.update({rank: used["held"] for rank, used in list(placement.memory.items())})
        return self.status.snapshot(self._pool, held, last_prompt)

    # A run.

    def start_early(self, devices: tuple[str, ...]) -> None:
        """Have workers start in the background, if there are none."""
        with self._using_workers():
            self.worker_group.start_early(devices)

    def prepare(self, job: Job, need: MemoryNeed) -> None:
        """Begin a run, or give it more memory: start, join and load, as far as needed."""
        hang_timeout()  # A bad setting is refused before any worker is asked.
        self._failures.note_run(job, need.preferred_bytes)
        if self._failures.ran_out_of_memory(job):
            need = replace(need, min_bytes=2 * need.min_bytes)  # The estimate was too low.
        with self._using_workers(), self.status.doing("loading", len(job.devices)):
            self.was_stopped = False
            self._close_unplaced()
            self._wait_until_idle(self._host.check_cancel)
            placement, other_models = self._placement_for(job)
            # This is done only here, so two models that take turns in a run keep their graphs.
            for other in other_models:
                other.trim()
            placement.load(job, need, other_models)
            self._run, self.rounds = _RunInWorkers(job, self.status.open_run), 0
            self._failures.warn_if_eager(job)
            if splits_image(job.plan):
                self.worker_group.warn_of_failed_transports(job.devices)

    def call(self, parts: Mapping[int, Call]) -> dict[int, object]:
        """Run a call of one job on each of these replicas, all at once.

        Returns each replica's output, or the `PatchRejected` that stopped it.
        """
        first = next(iter(parts.values()))
        self.status.note_sending(first.step_info)
        with self._using_workers():
            pool, run = self._ensure_loaded(first.job)
            self.rounds += 1
            pool.voting_groups = _voting_groups(parts)
            requests = self._call_requests(run, parts, set().union(*pool.voting_groups))
            results = self._ask_for_call(pool, first, requests)
            self._note_seconds(results)
            self.status.note_call(first.step_info.step, results, pool.transport.backend)
            outputs: dict[int, object] = {}
            for replica, call in parts.items():
                own = [results[rank] for rank in layout_of(call.job.plan).replica_ranks(replica)]
                if (tokens := own[0]["stats"]["image_tokens"]) and (key := residual_key(call)):
                    self._image_tokens[key] = tokens
                reasons = [result["rejection"] for result in own if result["rejection"]]
                output = own[0]["output"]
                outputs[replica] = PatchRejected(reasons[-1], output) if reasons else output
            return outputs

    def ask_for_proof(
        self, job: Job, requests: Mapping[int, Request[_Result]]
    ) -> dict[int, _Result]:
        """Have the workers hold `job`, and run a pass of a proof. The caller handles any error."""
        with self._using_workers(notes_errors=False), self.status.doing("proving", len(requests)):
            pool, _ = self._ensure_loaded(job)
            return pool.ask(requests, self._host.check_cancel)

    def call_method(self, job: Job, call: MethodCall) -> object:
        """Run a method of the denoiser on the job's first replica. This begins no run."""
        with self._using_workers():
            pool = self._keep_loaded(job)
            asked = request(
                Requests.call_method,
                model=job.model_id,
                plan=asdict(job.group_plan),
                call=call,
                eager_because=self._failures.eager_because(job),
            )
            ranks = layout_of(job.plan).replica_ranks(0)
            return pool.ask(dict.fromkeys(ranks, asked), self._host.check_cancel)[0]

    def call_method_unplaced(self, job: Job, devices: Sequence[str], call: MethodCall) -> object:
        """Run such a method before the job has its plan, on a worker on one of `devices`."""
        if self.devices and self.devices[0] in devices:
            devices = self.devices[:1]
        needs = [MIN_ACTIVATIONS_ON_A_GPU + 2 * ON_DEMAND_BYTES, *[0] * (len(devices) - 1)]
        with self.auxiliary(devices, "loading", joined=False, needs=needs) as workers:
            if not (self._unplaced and self._unplaced.serves(workers.pool, job)):
                self._close_unplaced()
                self._unplaced = UnplacedModel(workers.pool, job, self._host.check_cancel)
            return self._unplaced.call_method(job, call)

    def take_peak_memory(self, ranks: int) -> dict[int, int | None]:
        """Ask the first `ranks` workers for their peak on a GPU, between two calls."""
        with self._using_workers():
            if not (ranks and self._pool):
                return {}
            asked = dict.fromkeys(range(ranks), request(Requests.take_peak_memory))
            return self._pool.ask(asked, self._host.check_cancel)

    def finish(self) -> None:
        """End a run. After a failure or a cancel, this waits for no worker."""
        with self._using_workers():
            self._close_unplaced()
            if self._run is None:
                return
            job, self._run, self.reports = self._run.job, None, []
            if not self._pool or not self._pool.healthy or self._pool.busy:
                return
            finish = request(Requests.finish, model=job.model_id)
            reports = self._pool.ask(dict.fromkeys(self.worker_group.ranks, finish))
            self.reports = list(reports.values())
            self.memory.update({rank: report["memory"] for rank, report in reports.items()})
            if job.replacements and (placement := self._placements.get(job.model_id)):
                # Their tensors take memory on the devices.
                placement.replacements.update(None, cancellable=False)
            log_run(job, self.reports)

    # Between runs.

    @contextmanager
    def auxiliary(
        self,
        devices: Sequence[str],
        activity: str,
        joined: bool = True,
        needs: Sequence[float] = (),
    ) -> Iterator[AuxWorkers]:
        """Have workers on `devices` for a task, with each one's `needs` in bytes free if possible.

        The panel shows `activity` as their state.
        """
        with self._using_workers(), self.status.doing(activity, len(devices)):
            self.was_stopped = False
            self._wait_until_idle(self._host.check_cancel)
            pool = self.worker_group.ensure_aux_group(tuple(devices), joined=False)
            self._forget_lost_placements()
            workers = AuxWorkers(pool, devices, False, self._host.check_cancel)
            # Memory is freed before the ranks join, since a communicator takes some too.
            if needs and not is_cpu(devices[0]):
                self._free_for_task(workers, needs)
            if joined and len(devices) > 1:
                pool = self.worker_group.ensure_aux_group(tuple(devices), joined=True)
                workers = replace(workers, pool=pool, joined=True)
                self.worker_group.warn_of_failed_transports(devices)
            pool.share_torch_flags(self._host.check_cancel)
            yield workers

    def evict(self, model_id: ModelId, device: str, nbytes: float) -> None:
        """Free `nbytes` on one device. The next run places again only what had to go."""
        self._free_for_host(model_id, lambda placement: placement.evict(device, nbytes))

    def release(self, model_id: ModelId) -> None:
        """Free all devices of this model. Its next call places the weights again."""
        self._free_for_host(model_id, WeightPlacement.release)

    def discard(self, model_id: ModelId) -> None:
        """Forget a model. Its finalizer calls this, on any thread and at any moment."""

        def close_when_unlocked() -> None:
            with self._lock:
                if placement := self._placements.pop(model_id, None):
                    placement.close()

        if model_id in self._placements:
            threading.Thread(target=close_when_unlocked, daemon=True).start()

    def stop(self) -> None:
        """End the workers, from any thread. A run in progress fails; the next starts new ones."""
        if pool := self._pool:
            self.was_stopped = True
            pool.stop()
            with self._lock:
                # A run in progress must find the stopped pool, or it would go on with a new one.
                if self._pool is pool and self._run is None:
                    self.close()

    def close(self) -> None:
        self.worker_group.close()
        self._forget_lost_placements()

    @property
    def _pool(self) -> Pool | None:
        return self.worker_group.pool

    @property
    def _placement(self) -> WeightPlacement | None:
        """The placement of the most recently used model."""
        return next(reversed([*self._placements.values()]), None)

    @contextmanager
    def _using_workers(self, notes_errors: bool = True) -> Iterator[None]:
        """Take the lock, show any error in the status, and clean up if the pool has ended."""
        with self._lock, self.status.noting_errors() if notes_errors else nullcontext():
            try:
                yield
            finally:
                if self._pool and self._pool.closed:
                    self.worker_group.close()
                self._forget_lost_placements()

    def _forget_lost_placements(self) -> None:
        """Free the offload buffers of workers that are gone, and forget what those had cached."""
        for model_id, placement in list(self._placements.items()):
            if placement.is_lost:
                self._placements.pop(model_id).close()
                if self._run:
                    self._run.inputs = InputEncoder()

    def _wait_until_idle(self, check_cancel: Callable[[], None] = lambda: None) -> None:
        """Wait out a cancelled run or an early start. What went wrong there is only logged."""
        if self._pool and self._pool.busy:
            try:
                results = self._pool.collect(check_cancel)
                # A `close` that was sent after the call leaves None as that rank's last result.
                if self._has_open_call and (timed := {n: r for n, r in results.items() if r}):
                    self._note_seconds(timed)
            except (WorkerError, torch.cuda.OutOfMemoryError) as error:
                log.warning("Distri: the workers had failed after the last run. %s", error)
        self._has_open_call = False
        if self._pool and not self._pool.healthy:
            self.close()

    def _placement_for(self, job: Job) -> tuple[WeightPlacement, list[WeightPlacement]]:
        """Join the job's workers. Returns its placement, and those of the other models."""
        pool = self.worker_group.ensure_groups(job.plan, job.devices)
        self._forget_lost_placements()
        placement = self._placements.pop(job.model_id, None)
        if placement and not placement.serves(job):
            placement.close()
            placement = None
        other_models = list(self._placements.values())
        placement = self._placements[job.model_id] = placement or WeightPlacement(
            self._host, pool, job
        )
        if pool.busy:
            pool.collect(self._host.check_cancel)  # A placement does not wait as it closes.
        pool.share_torch_flags(self._host.check_cancel)
        return placement, other_models

    def _close_unplaced(self) -> None:
        if self._unplaced:
            self._unplaced.close()
        self._unplaced = None

    def _ensure_loaded(self, job: Job) -> tuple[Pool, _RunInWorkers]:
        """Make the workers ready for a call, which belongs to the open run or begins one."""
        pool = self._keep_loaded(job)
        self._run = self._run or _RunInWorkers(job, self.status.open_run)
        self._run.job = job
        return pool, self._run

    def _keep_loaded(self, job: Job) -> Pool:
        """Have the workers hold the job. At an ordinary step, this sends nothing.

        It has work to do if a guider turns to its other model, a hook LoRA changes the weights,
        ComfyUI has evicted some, or a node calls the model outside any sampler.
        """
        if self._run and self._pool:
            self._pool.check_alive()  # Otherwise a run would silently go on with new workers.
        self._wait_until_idle(self._host.check_cancel)
        if self._run and not self.worker_group.has_groups_for(job.plan, job.devices):
            raise ValueError(
                "Two models take turns in this run, and their workers differ. Give both the same "
                "Set nodes, or the second one none."
            )
        placement, other_models = self._placement_for(job)
        placement.keep_loaded(job, other_models)
        assert self._pool
        return self._pool

    def _call_requests(
        self, run: _RunInWorkers, parts: Mapping[int, Call], voters: set[int]
    ) -> dict[int, Request[CallResult]]:
        first = next(iter(parts.values()))
        plan, eager_because = asdict(first.job.group_plan), self._failures.eager_because(first.job)
        requests = {}
        for replica, call in parts.items():
            image_tokens = self._image_tokens.get(residual_key(call))
            for ranks, inputs in run.inputs.encode(replica, call, image_tokens):
                message = request(
                    Requests.call,
                    model=call.job.model_id,
                    plan=plan,
                    step_info=call.step_info._asdict(),
                    inputs=inputs,
                    unsplit=call.unsplit,
                    batch_slice=call.batch_slice,
                    shares_batch=ranks[0] in voters,
                    eager_because=eager_because,
                )
                requests.update(dict.fromkeys(ranks, message))
        return requests

    def _ask_for_call(
        self, pool: Pool, call: Call, requests: Mapping[int, Request[CallResult]]
    ) -> dict[int, CallResult]:
        self._has_open_call = True
        try:
            pool.send(requests)
            try:
                call.late_checks()
            finally:
                results = pool.collect(self._host.check_cancel)
                self._has_open_call = False
        except CaptureError:
            self._failures.note_broken_capture()
            raise
        except torch.cuda.OutOfMemoryError:
            self._failures.note_out_of_memory(call.job)
            raise
        return {rank: results[rank] for rank in requests}

    def _note_seconds(self, results: Mapping[int, CallResult]) -> None:
        self.worker_seconds = max(result["seconds"] for result in results.values())
        if self._pool and not is_cpu(self._pool.devices[0]):
            # A replayed graph shows the watchdog no progress, so it gets twice its eager time.
            self._pool.grace_seconds = max(self._pool.grace_seconds, 2 * self.worker_seconds)

    def _free_for_task(self, workers: AuxWorkers, needs: Sequence[float]) -> None:
        """Unload ComfyUI's models first, then all our graphs and buffers, and only then weights."""
        wanted: Counter[str] = Counter()
        for device, nbytes in zip(workers.devices, needs, strict=True):
            wanted[device] += int(nbytes)

        def lacking() -> dict[str, int]:
            reports = zip(workers.devices, workers.gpu_memory(), strict=True)
            return {d: wanted[d] - gpu["free"] for d, gpu in reports if gpu["free"] < wanted[d]}

        for device, nbytes in wanted.items():
            self._host.free_memory([device], nbytes)
        for placement in self._placements.values():
            if lacking():
                placement.trim()
        for placement in self._placements.values():
            for device, nbytes in lacking().items():
                placement.evict(device, nbytes)

    def _free_for_host(self, model_id: ModelId, free: Callable[[WeightPlacement], None]) -> None:
        """Serve ComfyUI's memory manager, which has no node to show a worker's error in."""

        def end_workers_on_cancel() -> None:
            # The host is waiting for memory here, and ending the workers frees it too.
            if self._pool and self._host.is_cancelled():
                self._pool.close()
                raise WorkerError("the workers were stopped, as their memory was needed")

        with suppress(WorkerError), self._using_workers():
            if model_id in self._placements:
                self._wait_until_idle(end_workers_on_cancel)
            if model_id in self._placements:  # The wait may have ended the pool.
                free(self._placements[model_id])


def _voting_groups(parts: Mapping[int, Call]) -> list[set[int]]:
    """The parts of one batch skip a call together or not at all, as they would on one device."""
    layout = layout_of(next(iter(parts.values())).job.plan)
    batches: dict[StepInfo, set[int]] = {}
    for replica, call in parts.items():
        batches.setdefault(call.step_info, set()).update(layout.replica_ranks(replica))
    return [ranks for ranks in batches.values() if len(ranks) > layout.replica_size]
