"""The worker processes: starting them, asking them, and noticing when one fails."""

import logging
import os
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..comm.transport import Transport
from . import messages

_LAUNCH = Path(__file__).with_name("launch.py")
_POLL_SECONDS = 0.05
_PIPE_BYTES = 1 << 20  # a latent fits, so sending it does not wait for the worker to read

log = logging.getLogger("distri")


class WorkerError(RuntimeError):
    """A worker raised or died."""


class Pool:
    """Processes that answer requests in order. One thread at a time may use it."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.devices: list[str] = []
        self.folder = Path(tempfile.mkdtemp(prefix="distri-"))  # private; for the rendezvous
        self.closed = False
        self._processes: list[subprocess.Popen[bytes]] = []
        self._inbox: queue.SimpleQueue[tuple[int, str, Any]] = queue.SimpleQueue()
        self._owing: Counter[int] = Counter()  # answers, by rank
        self._votes: dict[int, bool] = {}

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    @property
    def busy(self) -> bool:
        """Whether workers still owe answers to a request that was cancelled."""
        return self._owing.total() > 0

    @property
    def healthy(self) -> bool:
        return not self.closed and all(process.poll() is None for process in self._processes)

    def add_worker(self, device: str) -> None:
        rank = len(self._processes)
        process = subprocess.Popen(
            [sys.executable, *["-s"] * sys.flags.no_user_site, _LAUNCH, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=worker_environment(os.environ, device) | self.transport.environment(rank),
        )
        _widen(process)
        self._processes.append(process)
        self.devices.append(device)
        threading.Thread(target=self._listen, args=(rank, process), daemon=True).start()

    def send(self, ranks: range, method: str, **arguments: Any) -> None:
        """Have each of `ranks` run a method of `Worker`. `collect` gets the results."""
        frames = messages.encode((method, arguments))
        for rank in ranks:
            self._owing[rank] += 1
            self._write(rank, frames)

    def collect(
        self,
        check_cancel: Callable[[], None] = lambda: None,
        on_answer: Callable[[], None] = lambda: None,
        timeout: float = float("inf"),
    ) -> dict[int, Any]:
        """The results of all that was sent, by rank.

        If a rank fails where others may be waiting for it, the pool is closed. On cancel the
        workers carry on, and the next `collect` waits for them.
        """
        results, refusal, deadline = {}, None, time.monotonic() + timeout
        while self.busy:
            self._count_votes()
            check_cancel()
            try:
                rank, kind, value = self._inbox.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if time.monotonic() < deadline:
                    continue
                self.close()
                raise WorkerError(f"The workers did not answer in {timeout:.0f} s.") from None
            if kind == "exit" or (kind == "error" and value["fatal"]):
                error = self._death(rank if kind == "exit" else None) or self._error(rank, value)
                self.close()
                raise error
            if kind == "vote":
                self._votes[rank] = value
                continue
            self._owing[rank] -= 1
            if kind == "error":
                refusal = refusal or self._error(rank, value)
            else:
                results[rank] = value
                on_answer()
        if refusal:
            raise refusal
        return results

    def close(self) -> None:
        self.closed, self._owing = True, Counter()
        for process in self._processes:
            assert process.stdin
            process.kill()  # it may be stuck in a collective, and holds nothing to save
            with suppress(OSError):
                process.stdin.close()
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _write(self, rank: int, frames: list[Any]) -> None:
        pipe = self._processes[rank].stdin
        assert pipe
        with suppress(OSError):  # it has died, which `collect` reports
            messages.write(pipe, frames)

    def _count_votes(self) -> None:
        """The halves share no process group, so what they decide together goes through here."""
        if self._votes.keys() == (+self._owing).keys():
            verdict = messages.VERDICTS[all(self._votes.values())]
            while self._votes:
                self._write(self._votes.popitem()[0], verdict)

    def _listen(self, rank: int, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout
        try:
            with process.stdout as pipe, suppress(EOFError):
                while (line := pipe.readline()) and not line.endswith(messages.GREETING):
                    pass
                while True:
                    kind, value = messages.decode(messages.read(pipe))
                    if kind == "log":
                        log.log(value[0], "Distri worker %d: %s", rank, value[1])
                    else:
                        self._inbox.put((rank, kind, value))
        finally:
            self._inbox.put((rank, "exit", None))

    def _death(self, silent_rank: int | None) -> Exception | None:
        """The error for a dead worker. Its peers' broken connections are only the symptom."""
        time.sleep(4 * _POLL_SECONDS)
        for rank, process in enumerate(self._processes):
            if process.poll() is not None or rank == silent_rank:
                return WorkerError(
                    f"Distri worker {rank} ({self.devices[rank]}) died with exit code "
                    f"{process.poll()}. ComfyUI's console has its last words; -9 usually means "
                    "that the machine ran out of RAM. The next run starts new workers."
                )
        return None

    def _error(self, rank: int, failure: dict[str, Any]) -> Exception:
        text = f"Distri worker {rank} ({self.devices[rank]}): {failure['summary']}"
        # ComfyUI answers its own kind of out-of-memory error by unloading models.
        error = (torch.cuda.OutOfMemoryError if failure["out_of_memory"] else WorkerError)(text)
        error.__cause__ = WorkerError(failure["traceback"])
        return error


def worker_environment(host: Mapping[str, str], device: str) -> dict[str, str]:
    """The host's variables, less its `cudaMallocAsync` allocator, which NCCL and graphs dislike."""
    variables = dict(host)
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        options = variables.pop(name, "").split(",")
        if kept := [option for option in options if option and "cudaMallocAsync" not in option]:
            variables[name] = ",".join(kept)
    if device == "cpu":
        # glibc would hand each freed activation back to the system, and fault it in again.
        heap = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 30))
        variables = heap | variables
    variables.setdefault("OMP_WAIT_POLICY", "passive")  # ranks that share cores must not spin
    return variables


def _widen(process: "subprocess.Popen[bytes]") -> None:
    # Not Popen's `pipesize`, which raises where the system's limit is lower.
    if sys.platform == "linux":
        import fcntl

        for pipe in filter(None, (process.stdin, process.stdout)):
            with suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
