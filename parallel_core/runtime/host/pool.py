"""The workers together: asking them, and noticing when one fails."""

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
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...comm.rendezvous import Rendezvous, check_rendezvous, serve_rendezvous
from ...comm.transport import Transport, require_distributed
from ...env import hang_timeout
from ...hardware.devices import RemoteDevice
from ..heartbeat import Watchdog
from ..network.hub import RemoteProcess
from ..process import Process

_POLL_SECONDS = 0.05
_AFTERWARDS = "The next run starts new workers."

log = logging.getLogger("distri")


class WorkerError(RuntimeError):
    """A worker raised, died or hung."""


class CaptureError(WorkerError):
    """A capture failed in a way that has left its worker unfit to go on."""


class Pool:
    """Processes that answer requests in order. One thread at a time may use it."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.devices: list[str] = []
        self._folder: Path | None = None
        self.closed = self.stopped = False
        self.failed_device: str | None = None  # the device of the last worker that raised or died
        self.grace = 0.0  # seconds that a request may go without progress, beyond the setting
        self._processes: list[Process | RemoteProcess] = []
        self._meetings: Any = None  # the server, if there are workers on other machines
        self._inbox: queue.SimpleQueue[tuple[int, str, Any]] = queue.SimpleQueue()
        self._owing: Counter[int] = Counter()  # answers, by rank
        self._votes: dict[int, bool] = {}
        self._watch, self._at_most = Watchdog(), math.inf
        reaper = [Path(__file__).with_name("reaper.py"), os.getpid()]
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", *map(str, reaper)], stdin=subprocess.PIPE, bufsize=0
        )

    @property
    def folder(self) -> Path:
        """A private one, for the rendezvous. A disk cleaner may have removed the last."""
        if self._folder is None or not self._folder.is_dir():
            self._folder = Path(tempfile.mkdtemp(prefix="distri-"))
            self._leave_to_reaper(str(self._folder))
        return self._folder

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    @property
    def workers(self) -> list[tuple[str, int, bool]]:
        """Each worker's device and process id, and whether it lives."""
        return [(d, p.pid, p.alive) for d, p in zip(self.devices, self._processes, strict=False)]

    @property
    def busy(self) -> bool:
        """Whether workers still owe answers to a request that was cancelled."""
        return self._owing.total() > 0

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
        self._processes.append(
            process := Process(device, self.transport.environment(rank), receive)
        )
        self._leave_to_reaper(process.pid)

    def send(self, ranks: range, method: str, **arguments: Any) -> None:
        """Have each of `ranks` run a method of `Worker`. `collect` gets the results."""
        processes, encoded = [self._processes[rank] for rank in ranks], {}
        keys = [process if isinstance(process, RemoteProcess) else None for process in processes]
        for key, process in zip(keys, processes, strict=True):  # once for all local ones
            if key not in encoded:
                try:
                    encoded[key] = process.encode(method, arguments)
                except ValueError:
                    if self.busy:  # others have their part, and would wait for these
                        self.close()
                    raise
        for rank, key in zip(ranks, keys, strict=True):
            self._owing[rank] += 1
            self._processes[rank].send(encoded[key])

    def meeting(self, devices: Sequence[str]) -> Rendezvous:
        """A new one, for the workers on `devices`."""
        if len(devices) == 1:
            return ""
        require_distributed()
        name = uuid.uuid4().hex
        if not any(isinstance(device, RemoteDevice) for device in devices):
            return str(self.folder / name)
        check_rendezvous(devices, self.transport.address)
        self._meetings = self._meetings or serve_rendezvous(self.transport.address)
        return (self.transport.address, self._meetings.port, name)

    def collect(
        self,
        check_cancel: Callable[[], None] = lambda: None,
        on_answer: Callable[[], None] = lambda: None,
        at_most: float = math.inf,
    ) -> dict[int, Any]:
        """The results of all that was sent, by rank. `at_most` shortens the wait for progress.

        If a rank fails where others may be waiting for it, the pool is closed. On cancel the
        workers carry on, and the next `collect` waits for them.
        """
        results, refusal = {}, None
        self._at_most = min(self._at_most, at_most)  # it holds on after a cancel
        limit = min(hang_timeout() + self.grace, self._at_most)
        self._watch.reset()
        while self.busy:
            self._count_votes()
            check_cancel()
            try:
                rank, kind, value = self._inbox.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                self.check_alive()  # a pipe may live on in a worker's child
                if self._watch.quiet_seconds() > limit:
                    raise self._ended_by(self._hang(limit)) from None
                continue
            self._watch.reset()
            if kind == "exit" or (kind == "error" and value["fatal"]):
                death = self._death(rank if kind == "exit" else None)
                raise self._ended_by(death or self._error(rank, value))
            if kind == "vote":
                self._votes[rank] = value
                continue
            self._owing[rank] -= 1
            if kind == "error":
                refusal = refusal or self._error(rank, value)
            else:
                results[rank] = value
                on_answer()
        self._at_most = math.inf
        if refusal:
            raise refusal
        return results

    def check_alive(self) -> None:
        if not self.healthy:
            raise self._ended_by(self._death(None)) from None

    def stop(self) -> None:
        """From any thread. Whoever waits for the workers gets an error."""
        self.stopped = True
        for process in self._processes:
            process.kill()

    def close(self) -> None:
        self.closed, self._owing, self._meetings = True, Counter(), None
        for process in self._processes:
            process.kill()
        # Before the workers' ids are given back to the system, for it would end whoever has them.
        self._reaper.kill()
        self._reaper.communicate()
        for process in self._processes:
            process.wait()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _leave_to_reaper(self, pid_or_folder: int | str) -> None:
        assert self._reaper.stdin
        with suppress(OSError):  # someone has ended it, and workers still follow their input
            self._reaper.stdin.write(json.dumps(pid_or_folder).encode() + b"\n")

    def _receive(self, rank: int, kind: str, value: Any) -> None:
        if kind == "log":
            log.log(value[0], "Distri worker %d: %s", rank, value[1])
        elif kind == "pulse":
            self._watch.note(rank, value)
        else:
            self._inbox.put((rank, kind, value))

    def _count_votes(self) -> None:
        """The halves share no process group, so what they decide together goes through here."""
        if self._votes.keys() == (+self._owing).keys():
            verdict = all(self._votes.values())
            while self._votes:
                self._processes[self._votes.popitem()[0]].vote(verdict)

    def _ended_by(self, error: Exception | None) -> Exception:
        self.close()
        if error is None or self.stopped:
            return WorkerError(f"The workers were stopped. {_AFTERWARDS}")
        return error

    def _name(self, rank: int) -> str:
        return f"Distri worker {rank} ({self.devices[rank]})"

    def _death(self, silent_rank: int | None) -> Exception | None:
        """The error for a dead worker. Its peers' broken connections are only the symptom."""
        time.sleep(4 * _POLL_SECONDS)
        for rank, process in enumerate(self._processes):
            if not process.alive or rank == silent_rank:
                process.wait()
                self.failed_device = self.devices[rank]
                return WorkerError(f"{self._name(rank)} {process.exit_message()}. {_AFTERWARDS}")
        return None

    def _hang(self, seconds: float) -> Exception:
        (rank, doing), *others = sorted(self._watch.suspects(+self._owing).items())
        doubts = "".join(f"It may be waiting for worker {n}, which {text}. " for n, text in others)
        return WorkerError(
            f"{self._name(rank)} hangs: it {doing}, and nothing has advanced for {seconds:.0f} s. "
            f"{doubts}{_AFTERWARDS} If it was only slow, raise DISTRI_HANG_SECONDS."
        )

    def _error(self, rank: int, failure: dict[str, Any]) -> Exception:
        text = f"{self._name(rank)}: {failure['summary']}"
        # ComfyUI answers its own kind of out-of-memory error by unloading models.
        error: Exception = WorkerError(text)
        if failure.get("broke_capture"):
            error = CaptureError(text)
        elif failure["out_of_memory"]:
            error = torch.cuda.OutOfMemoryError(text)
        error.__cause__, self.failed_device = WorkerError(failure["traceback"]), self.devices[rank]
        return error
