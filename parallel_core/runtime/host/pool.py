"""The worker processes together: sending them requests, and noticing when one fails or hangs."""

import json
import logging
import math
import os
import queue
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ... import torch_flags
from ...comm.rendezvous import Rendezvous, check_rendezvous, serve_rendezvous
from ...comm.transport import Transport, require_distributed
from ...env import hang_timeout
from ...hardware.devices import RemoteDevice
from ..heartbeat import Watchdog
from ..messages import Frames
from ..network.hub import RemoteProcess
from ..payloads import Failure, ReplyKind
from ..process import Process
from ..protocol import Request, Requests, request

_POLL_SECONDS = 0.05
_AFTERWARDS = "The next run starts new workers."

_Result = TypeVar("_Result")

log = logging.getLogger("distri")


class WorkerError(RuntimeError):
    """A worker raised, died or hung."""

    summary: str | None = None  # If it has raised, this is its exception's class and message.


class CaptureError(WorkerError):
    """A capture failed in a way that has left its worker unfit to go on."""


class WorkerHung(WorkerError):
    """No worker has advanced for as long as the hang timeout."""


class WorkerInfo(NamedTuple):
    device: str
    pid: int
    is_alive: bool


class FailedWorker(NamedTuple):
    """A worker that has raised `failure`, or else has died with `exit_code`."""

    rank: int
    device: str
    failure: Failure | None = None
    exit_code: int | None = None


def _do_nothing() -> None:
    pass


class Pool:
    """The host's worker processes, which share one transport and end together.

    A pool lasts over many runs. It is closed when a worker fails, since the others may be inside a
    collective, and the next run makes a new one. One thread at a time may use it.
    """

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.devices: list[str] = []  # There is one for each rank.
        self.closed = False
        self.stopped = False  # The user has ended the workers, so their deaths are no fault.
        self.failed: FailedWorker | None = None  # This is the last worker that raised or died.
        self.grace_seconds = 0.0  # A request may go this much beyond the hang timeout.
        self._processes: list[Process | RemoteProcess] = []
        self._folder: Path | None = None
        self._store_server: dist.TCPStore | None = None  # Only other machines need it.
        self._replies: queue.SimpleQueue[tuple[int, ReplyKind, Any]] = queue.SimpleQueue()
        self._unanswered: Counter[int] = Counter()  # This counts each rank's open requests.
        self._votes: dict[int, bool] = {}
        self._torch_flags: dict[int, torch_flags.TorchFlags] = {}  # Each rank was last sent these.
        # Each set has the ranks that share one batch in the present call, and so vote together.
        self.voting_groups: list[set[int]] = []
        self._watchdog = Watchdog()
        self._timeout = math.inf  # This is the shortest that was given for the open requests.
        reaper = [Path(__file__).with_name("reaper.py"), os.getpid()]
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", *map(str, reaper)], stdin=subprocess.PIPE, bufsize=0
        )

    @property
    def folder(self) -> Path:
        """A private folder for the rendezvous. It is made anew if a disk cleaner has removed it."""
        if self._folder is None or not self._folder.is_dir():
            self._folder = Path(tempfile.mkdtemp(prefix="distri-"))
            self._tell_reaper(str(self._folder))
        return self._folder

    @property
    def workers(self) -> list[WorkerInfo]:
        """Any thread may read this, also while a worker is being added."""
        pairs = zip(self.devices, self._processes, strict=False)
        return [WorkerInfo(device, process.pid, process.alive) for device, process in pairs]

    @property
    def busy(self) -> bool:
        """Whether a request is still unanswered, as after a cancel or an early start."""
        return self._unanswered.total() > 0

    @property
    def healthy(self) -> bool:
        return not (self.closed or self.stopped) and all(p.alive for p in self._processes)

    def add_worker(self, device: str) -> None:
        rank = len(self._processes)
        receive = partial(self._receive, rank)
        self.devices.append(device)
        if isinstance(device, RemoteDevice):
            self._processes.append(RemoteProcess(device, self.transport, rank, receive))
            return
        process = Process(device, self.transport.environment(rank), receive)
        self._processes.append(process)
        self._tell_reaper(process.pid)

    def new_rendezvous(self, devices: Sequence[str]) -> Rendezvous:
        """Where the workers on `devices` can find each other, to form one process group."""
        require_distributed()
        name, address = uuid.uuid4().hex, self.transport.address
        if not any(isinstance(device, RemoteDevice) for device in devices):
            return str(self.folder / name)
        check_rendezvous(devices, address)
        self._store_server = self._store_server or serve_rendezvous(address)
        return (address, self._store_server.port, name)

    def share_torch_flags(self, check_cancel: Callable[[], None]) -> None:
        """Have each worker use this thread's flags. Unless one has changed, nothing is sent."""
        flags, ranks = torch_flags.current(), range(len(self._processes))
        if outdated := [rank for rank in ranks if self._torch_flags.get(rank) != flags]:
            self._torch_flags |= dict.fromkeys(outdated, flags)
            message = request(Requests.use_torch_flags, flags=flags)
            self.ask(dict.fromkeys(outdated, message), check_cancel)

    def ask(
        self,
        requests: Mapping[int, Request[_Result]],
        check_cancel: Callable[[], None] = _do_nothing,
        on_answer: Callable[[], None] = _do_nothing,
        timeout: float = math.inf,
    ) -> dict[int, _Result]:
        """Send each rank its request, and wait for the results as `collect` does."""
        self.send(requests)
        results = self.collect(check_cancel, on_answer, timeout)
        return {rank: results[rank] for rank in requests}

    def send(self, requests: Mapping[int, Request[_Result]]) -> None:
        """Send each rank its request, and do not wait. If one cannot be encoded, none is sent."""
        # Local ranks that get the same request share its frames, so its tensors are copied once.
        encoded: dict[tuple[Request[_Result], RemoteProcess | None], Frames] = {}
        frames_by_rank = {}
        for rank, message in requests.items():
            process = self._processes[rank]
            key = (message, process if isinstance(process, RemoteProcess) else None)
            if key not in encoded:
                encoded[key] = process.encode(message.name, message.arguments)
            frames_by_rank[rank] = encoded[key]
        for rank, frames in frames_by_rank.items():
            self._unanswered[rank] += 1
            self._processes[rank].send(frames)

    def collect(
        self,
        check_cancel: Callable[[], None] = _do_nothing,
        on_answer: Callable[[], None] = _do_nothing,
        timeout: float = math.inf,
    ) -> dict[int, Any]:
        """Wait until all requests are answered, and return each rank's last result.

        If a rank dies or hangs, or raises where others may be waiting for it, the pool is closed.
        `timeout` shortens the time without progress that counts as a hang. If `check_cancel`
        raises, the workers carry on, and the next `collect` waits for them.
        """
        results = {}
        refusal = None
        self._timeout = min(self._timeout, timeout)
        limit = min(hang_timeout() + self.grace_seconds, self._timeout)
        self._watchdog.reset()
        while self.busy:
            self._count_votes()
            check_cancel()
            try:
                rank, kind, value = self._replies.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                self.check_alive()  # A dead worker's pipe may stay open in a child of its own.
                if self._watchdog.quiet_seconds() > limit:
                    raise self._close_with(self._hang_error(limit)) from None
                continue
            self._watchdog.reset()
            if kind == "exit":
                raise self._close_with(self._death_error(rank))
            if kind == "error" and value["fatal"]:
                raise self._close_with(self._death_error() or self._raised_error(rank, value))
            if kind == "vote":
                self._votes[rank] = value
                continue
            self._unanswered[rank] -= 1
            if kind == "error":
                refusal = refusal or self._raised_error(rank, value)
            else:
                results[rank] = value
                on_answer()
        self._timeout = math.inf
        if refusal:
            raise refusal
        return results

    def check_alive(self) -> None:
        if not self.healthy:
            raise self._close_with(self._death_error()) from None

    def stop(self) -> None:
        """Kill the workers, from any thread. Whoever is waiting for them gets an error."""
        self.stopped = True
        for process in self._processes:
            process.kill()

    def close(self) -> None:
        self.closed, self._unanswered, self._store_server = True, Counter(), None
        for process in self._processes:
            process.kill()
        # The reaper goes before the workers' ids are given back to the system, since it would
        # otherwise kill whichever processes get those ids next.
        self._reaper.kill()
        self._reaper.communicate()
        for process in self._processes:
            process.wait()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _tell_reaper(self, pid_or_folder: int | str) -> None:
        assert self._reaper.stdin
        # If someone has killed the reaper, healthy workers still end when their input does.
        with suppress(OSError):
            self._reaper.stdin.write(json.dumps(pid_or_folder).encode() + b"\n")

    def _receive(self, rank: int, kind: ReplyKind, value: Any) -> None:
        """Take one reply. This runs on the thread that reads that worker's pipe."""
        if kind == "log":
            level, text = value
            log.log(level, "Distri worker %d: %s", rank, text)
        elif kind == "heartbeat":
            self._watchdog.note(rank, value)
        else:
            self._replies.put((rank, kind, value))

    def _count_votes(self) -> None:
        """Replicas share no process group, so the host counts what they decide together."""
        for ranks in self.voting_groups:
            voters = ranks & self._busy_ranks()
            if voters <= self._votes.keys():
                verdict = all(self._votes[rank] for rank in voters)
                for rank in voters:
                    del self._votes[rank]
                    self._processes[rank].vote(verdict)

    def _busy_ranks(self) -> set[int]:
        return {rank for rank, count in self._unanswered.items() if count > 0}

    def _close_with(self, error: Exception | None) -> Exception:
        """Close the pool, and return the error to raise for that."""
        self.close()
        if error is None or self.stopped:
            return WorkerError(f"The workers were stopped. {_AFTERWARDS}")
        return error

    def _name(self, rank: int) -> str:
        return f"Distri worker {rank} ({self.devices[rank]})"

    def _death_error(self, rank_with_closed_pipe: int | None = None) -> Exception | None:
        """The error for a dead worker, if any. Its peers' broken links are only the symptom."""
        time.sleep(4 * _POLL_SECONDS)  # A process closes its links before it counts as dead.
        for rank, process in enumerate(self._processes):
            if not process.alive or rank == rank_with_closed_pipe:
                process.wait()
                code = process.exit_code if isinstance(process, Process) else None
                self.failed = FailedWorker(rank, self.devices[rank], exit_code=code)
                return WorkerError(f"{self._name(rank)} {process.exit_message()}. {_AFTERWARDS}")
        return None

    def _hang_error(self, seconds: float) -> Exception:
        (rank, doing), *others = sorted(self._watchdog.suspects(self._busy_ranks()).items())
        doubts = "".join(f"It may be waiting for worker {n}, which {text}. " for n, text in others)
        return WorkerHung(
            f"{self._name(rank)} hangs: it {doing}, and nothing has advanced for {seconds:.0f} s. "
            f"{doubts}{_AFTERWARDS} If it was only slow, raise DISTRI_HANG_SECONDS."
        )

    def _raised_error(self, rank: int, failure: Failure) -> Exception:
        text = f"{self._name(rank)}: {failure['summary']}"
        error: Exception
        if failure["broke_capture"]:
            error = CaptureError(text)
        elif failure["out_of_memory"]:
            error = torch.cuda.OutOfMemoryError(text)  # ComfyUI unloads models for this class.
        else:
            error = WorkerError(text)
            error.summary = failure["summary"]
        error.__cause__ = WorkerError(failure["traceback"])
        self.failed = FailedWorker(rank, self.devices[rank], failure)
        return error
